"""From a graph to rows of NNC's tables, for ccv to run."""
