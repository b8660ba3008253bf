"""From the rows of NNC's tables to a graph in single-assignment form."""
