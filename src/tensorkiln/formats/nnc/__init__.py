"""SQLite files in the schema of NNC, ccv's neural-network library: graphs and checkpoints."""
