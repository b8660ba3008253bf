"""Fails if source files import each other in a cycle, even from inside functions."""

import sys
from graphlib import CycleError, TopologicalSorter

import grimp

graph = grimp.build_graph("tensorkiln", cache_dir=None)
imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
try:
    TopologicalSorter(imports).prepare()
except CycleError as error:
    sys.exit("an import cycle: " + " <- ".join(error.args[1]))
