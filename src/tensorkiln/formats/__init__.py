"""Bytes to objects and back, in a package for each format."""
