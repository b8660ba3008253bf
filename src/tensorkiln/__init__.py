"""tensorkiln."""
