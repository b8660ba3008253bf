"""Files of tagged sections: tensorkiln's own `.kiln`, and mruby's RITE, which it follows."""

KILN_MAGIC = b"KILN"
RITE_MAGICS = (b"RITE", b"ETIR")


def is_named_as_program(path: object) -> bool:
    return str(path).lower().endswith(".kiln")
