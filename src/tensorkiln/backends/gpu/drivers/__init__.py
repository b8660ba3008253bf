"""Finding devices by name: "opencl", "cuda:1". A name without a number means device 0."""

from __future__ import annotations

import re

from tensorkiln.backends.gpu.drivers.base import Gpu
from tensorkiln.errors import OptionError, UnsupportedError

KINDS = ("opencl", "cuda")

_NAME = re.compile(f"({'|'.join(KINDS)})(?::([0-9]{{1,6}}))?")
_opened: dict[str, Gpu] = {}  # one context for a device, which all its tensors share


def find_gpu(name: str) -> Gpu:
    if isinstance(name, str) and name in _opened:
        return _opened[name]
    match = _NAME.fullmatch(name) if isinstance(name, str) else None
    if match is None:
        raise OptionError(f"device cannot be {name!r}; it may be cpu, opencl, cuda, or as opencl:1")
    kind, number = match[1], int(match[2] or 0)
    driver = _driver(kind)
    if number >= (count := driver.count()):
        raise UnsupportedError(
            f"there is no device {name}: the last is {kind}:{count - 1}; "
            "`tensorkiln devices` lists them"
        )
    full_name = f"{kind}:{number}"  # if threads race to open it, the first wins
    _opened[name] = _opened.get(full_name) or _opened.setdefault(full_name, driver(number))
    return _opened[name]


def gpu_names(kind: str) -> list[str]:
    """Raises UnsupportedError, which says what to do, if there are none."""
    return [f"{kind}:{number}" for number in range(_driver(kind).count())]


def _driver(kind: str) -> type[Gpu]:
    try:
        if kind == "cuda":
            from tensorkiln.backends.gpu.drivers.cuda import CudaGpu

            return CudaGpu
        from tensorkiln.backends.gpu.drivers.opencl import OpenClGpu

        return OpenClGpu
    except ImportError as error:
        raise UnsupportedError(
            f"{kind} needs a package that cannot be imported ({error}); "
            f"install it with: pip install 'tensorkiln[{kind}]'"
        ) from None
