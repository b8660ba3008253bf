"""What `inspect` says of each kind of file: `summarise` gives plain data, and `show` prints."""
