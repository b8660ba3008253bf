"""What stands behind the public names. Import them from `tensorkiln` itself."""
