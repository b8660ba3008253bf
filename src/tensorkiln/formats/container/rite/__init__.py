"""mruby's bytecode files. Code is read as opaque bytes, and never run."""

from tensorkiln.formats.container.rite.reader import Bytecode, load_rite
from tensorkiln.formats.container.rite.versions import MAGICS

__all__ = ["MAGICS", "Bytecode", "load_rite"]
