"""Files of tagged sections: tensorkiln's own `.kiln`, and mruby's RITE, which it follows."""
