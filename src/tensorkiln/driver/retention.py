"""How a program keeps its model without a second copy of the weights in memory."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tensorkiln.driver.options import CompileOptions
from tensorkiln.driver.sources import Source, StoredModel
from tensorkiln.driver.variants import Variant
from tensorkiln.formats.container.content import WORTH_MAPPING
from tensorkiln.formats.container.kiln import layout
from tensorkiln.formats.container.kiln.programs import Portable, StoredVariant, weights_of
from tensorkiln.formats.container.kiln.shared_weights import with_references
from tensorkiln.formats.readers import map_file
from tensorkiln.runtime.storage import is_mapped
from tensorkiln.tensor.dtypes import Array


def deduplicated(model: Source, compiled: StoredVariant | None) -> Source:
    """Each constant that can be rebuilt from a packed weight becomes a reference to that weight."""
    portable = model.portable()
    if portable is None or compiled is None:
        return model
    document = with_references(portable.document, weights_of(compiled))
    return StoredModel(Portable(portable.tag, document))


def spilled(model: Source, compiled: StoredVariant | None, options: CompileOptions) -> Source:
    """The other constants move to an unnamed temporary file, and take no memory until read.

    An example is a filter as it was before a normalisation was folded into it. If the disk has no
    room, they stay in memory. So they do for the reference back end, which runs on them.
    """
    portable = model.portable()
    if portable is None or options.backend == "reference":
        return model
    tag, document = portable
    held = [it for it in document.arrays if isinstance(it, np.ndarray)]
    if sum(it.nbytes for it in held) < WORTH_MAPPING or any(map(is_mapped, held)):
        return model
    import tempfile  # a warm start does not need it

    try:
        with tempfile.TemporaryFile() as file:
            layout.write_file(file, {tag: document})
            file.flush()
            section = layout.sections_of(memoryview(map_file(file)))[tag]
    except OSError:
        return model
    return StoredModel(Portable(tag, layout.read_document(section, weights_of(compiled))))


def detached(
    variant: Variant, is_borrowed: Callable[[Array], bool], options: CompileOptions
) -> Variant:
    """With a copy of each weight that is still a view of a file that the user may overwrite."""
    compiled = variant.compiled
    if compiled is None or not any(map(is_borrowed, weights_of(compiled))):
        return variant
    code = compiled.code.with_copied_weights(is_borrowed)
    return Variant.linked(compiled._replace(code=code), options)
