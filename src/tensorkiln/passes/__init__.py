"""The pass engine, and the passes that check, simplify and lower graphs."""

from tensorkiln.passes.analysis import analysis
from tensorkiln.passes.engine import Engine
from tensorkiln.passes.pipeline import standard_engine

__all__ = ["Engine", "analysis", "standard_engine"]
