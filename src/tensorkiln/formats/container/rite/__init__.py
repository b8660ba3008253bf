"""mruby's bytecode files. Code is read as opaque bytes, and never run."""

from tensorkiln.formats.container.rite.reader import Bytecode, load_rite

__all__ = ["Bytecode", "load_rite"]
