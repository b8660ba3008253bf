"""Files of sparse tensors: SPLATT's binary format, text, and the factors that SPLATT writes."""
