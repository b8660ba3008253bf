"""The compiler's driver: from a source to a runner, through the cache."""
