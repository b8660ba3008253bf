"""How a program keeps its model, for variants and saves, with no second copy of the weights."""

from __future__ import annotations

import numpy as np

from tensorkiln.driver.options import Recipe
from tensorkiln.driver.sources import Model, model_of, portable_of
from tensorkiln.formats.container.content import WORTH_MAPPING
from tensorkiln.formats.container.kiln import layout
from tensorkiln.formats.container.kiln.programs import Compiled, weights_of
from tensorkiln.formats.container.kiln.shared_weights import borrowing
from tensorkiln.formats.readers import map_file
from tensorkiln.graph import Graph
from tensorkiln.runtime.storage import is_mapped


def sharing_weights(model: Model, compiled: Compiled | None) -> Model:
    """A constant that the compiled weights can give back is held only there."""
    if isinstance(model, Graph) or compiled is None:
        return model
    portable = portable_of(model)
    return model_of(portable._replace(document=borrowing(portable.document, weights_of(compiled))))


def spilled(model: Model, compiled: Compiled | None, recipe: Recipe) -> Model:
    """The other constants go to a nameless temporary file, and take no memory until they are read.

    Such are filters before a normalisation was folded into them. Without room for the file, they
    stay in memory. The reference back end runs on the constants themselves.
    """
    if isinstance(model, Graph) or recipe.backend == "reference":
        return model
    tag, document = portable = portable_of(model)
    held = [it for it in document.arrays if isinstance(it, np.ndarray)]
    if sum(it.nbytes for it in held) < WORTH_MAPPING or any(map(is_mapped, held)):
        return model
    import tempfile  # a warm start has no need of it

    try:
        with tempfile.TemporaryFile() as file:
            layout.write_file(file, {tag: document})
            file.flush()
            section = layout.sections_of(memoryview(map_file(file)))[tag]
    except OSError:
        return model
    return model_of(portable._replace(document=layout.read_document(section, weights_of(compiled))))
