"""From primitives to fused kernels, layouts and a memory plan. Knows no target's instructions."""

from tensorkiln.schedule.scheduler import schedule
from tensorkiln.schedule.steps import Schedule

__all__ = ["Schedule", "schedule"]
