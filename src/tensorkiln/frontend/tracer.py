"""What a traced function sees in place of an array."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from tensorkiln.errors import TracingError
from tensorkiln.frontend import graph_calls
from tensorkiln.frontend.numpy import creation, indexing, manipulation
from tensorkiln.frontend.numpy.python_operators import Arithmetic
from tensorkiln.frontend.operands import Operand
from tensorkiln.frontend.operations import OPERATIONS
from tensorkiln.frontend.scopes import Scope
from tensorkiln.graph import Graph, Size, Value
from tensorkiln.graph.traced import Traced
from tensorkiln.operators import Op
from tensorkiln.tensor.dtypes import Array

_SYNONYMS = {
    "amax": "max",
    "amin": "min",
    "around": "round",
    "degrees": "rad2deg",
    "radians": "deg2rad",
}
# These share their names with functions of tk.ops, but not their meanings.
_NAMESAKES = {
    np.linalg.diagonal,
    np.linalg.trace,
    *(getattr(np.emath, it) for it in np.emath.__all__),
}

_STATIC = "make the argument static"


class Tracer(Arithmetic, Traced):
    """A value of the graph that is being traced, with the manners of a NumPy array.

    A `weak` one stands for a Python number.
    """

    __slots__ = ("scope", "value", "weak")

    def __init__(self, value: Value, scope: Scope, weak: bool = False) -> None:
        self.value, self.scope, self.weak = value, scope, weak

    @staticmethod
    def of_size(size: Size) -> Any:
        """A free size is a traced integer, so that comparing it cannot quietly give False."""
        if isinstance(size, int):
            return size
        scope = Scope.active()
        return Tracer(scope.writer.sizes([size], ()).value, scope, weak=True)

    def __repr__(self) -> str:
        return f"<traced {self.value.type}>"

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.value.dtype.numpy

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(self.of_size, self.value.shape))

    @property
    def ndim(self) -> int:
        return self.value.type.rank

    @property
    def size(self) -> Any:
        return self.of_size(self.value.type.size)

    # What Python wants to know at once

    def _elements(self, wanted: str, advice: str) -> Array:
        if self.value.array is None or self.value.dtype.is_float:
            self._refuse(wanted, f"a traced value is not known until the run; {advice}")
        return self.value.array

    def _refuse(self, operation: str, reason: str) -> NoReturn:
        with Scope.active().doing(operation):
            raise TracingError(reason)

    def __bool__(self) -> bool:
        advice = "use tk.switch or tk.ops.where for `if`, tk.while_loop for `while`, and & | ~"
        advice += f" for `and`, `or` and `not`; or {_STATIC}"
        return bool(self._elements("a truth test", advice))

    def __index__(self) -> int:
        advice = (
            "use tk.while_loop to repeat, tk.ops.take to look up, tk.ops.zeros to make an array"
        )
        return self._elements("a Python integer", f"{advice}; or {_STATIC}").__index__()

    def __float__(self) -> float:
        advice = f"return it, use the functions in tk.ops, or {_STATIC}"
        return float(self._elements("a Python float", advice))

    def __format__(self, spec: str) -> str:
        return format(self._elements("formatting", "return it"), spec) if spec else repr(self)

    def item(self) -> Any:
        return self._elements("item", "return it").item()

    def tolist(self) -> Any:
        return self._elements("tolist", "return it").tolist()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        advice = "use the functions in tk.ops, and tk.ops.asarray on an array that it indexes"
        return np.array(self._elements("a NumPy array", advice), dtype)

    def __len__(self) -> int:
        if self.ndim == 0:
            self._refuse("len", "a scalar has no length")
        if not isinstance(length := self.value.shape[0], int):
            self._refuse("len", f"the size {length} is free; use shape[0], or tk.while_loop")
        return length

    def __iter__(self) -> Iterator[Tracer]:
        return map(self.__getitem__, range(len(self)))

    # Indexing

    def __getitem__(self, key: Any) -> Any:
        return indexing.index(self, key)

    def __setitem__(self, key: Any, values: Operand) -> None:
        self._refuse("an assignment", "a traced value cannot change; use x = x.at[i].set(y)")

    @property
    def at(self) -> _Places:
        return _Places(self)

    # NumPy's methods

    def astype(self, dtype: DTypeLike, copy: bool = True) -> Any:
        return creation.asarray(self, dtype)

    def copy(self) -> Tracer:
        return self

    def __deepcopy__(self, memo: object) -> Tracer:
        return self

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return manipulation.reshape(self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> Any:
        return manipulation.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    @property
    def T(self) -> Any:
        return manipulation.transpose(self)

    @property
    def mT(self) -> Any:
        return manipulation.swapaxes(self, -1, -2)

    def flatten(self, order: str = "C") -> Any:
        return manipulation.ravel(self, order)

    def __getattr__(self, name: str) -> Any:
        """NumPy's other methods are the functions of the same name. Its `sort` works in place."""
        if name not in OPERATIONS or not hasattr(np.ndarray, name) or name == "sort":
            raise AttributeError(f"a traced value has no attribute {name!r}")
        return partial(OPERATIONS[name], self)

    # Calls that are handed over

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if "out" in options:
            self._refuse(ufunc.__name__, "an array cannot take a traced value; use a = a + b")
        if method != "__call__" or options:
            self._refuse(ufunc.__name__, "this use of NumPy cannot be traced; see tk.ops")
        return self.__array_function__(ufunc, (), operands, {})

    def __array_function__(
        self, function: Any, types: Any, arguments: Sequence[Any], named: Mapping[str, Any]
    ) -> Any:
        if function in (np.shape, np.ndim, np.size) and len(arguments) == 1 and not named:
            return getattr(self, function.__name__)
        name = _SYNONYMS.get(function.__name__, function.__name__)
        if name not in OPERATIONS or function in _NAMESAKES:
            self._refuse(name, "this function of NumPy cannot be traced; see tk.ops")
        return OPERATIONS[name](*arguments, **named)

    def call_graph(self, graph: Graph, arguments: Sequence[Any], named: Mapping[str, Any]) -> Any:
        return graph_calls.call(graph, arguments, named)

    def call_operator(self, op: Op, operands: Sequence[Any]) -> list[Any]:
        return graph_calls.results_of(op, operands)


class _Places:
    """`x.at[key].set(values)` is a copy of `x` after `x[key] = values`."""

    def __init__(self, x: Tracer, key: Any = ...) -> None:
        self._x, self._key = x, key

    def __getitem__(self, key: Any) -> _Places:
        return _Places(self._x, key)

    def set(self, values: Operand) -> Any:
        return indexing.update(self._x, self._key, values, "replace")

    def add(self, values: Operand) -> Any:
        return indexing.update(self._x, self._key, values, "add")

    def multiply(self, values: Operand) -> Any:
        return indexing.update(self._x, self._key, values, "mul")

    def min(self, values: Operand) -> Any:
        return indexing.update(self._x, self._key, values, "min")

    def max(self, values: Operand) -> Any:
        return indexing.update(self._x, self._key, values, "max")
