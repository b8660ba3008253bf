"""Program files. docs/program-files.md describes the format."""
