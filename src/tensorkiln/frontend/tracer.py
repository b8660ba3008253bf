"""The tracer, which a traced function sees in place of an array, and the operations on it.

Operations register themselves by name. A tracer's operators and methods, and NumPy's own functions
when they are given a tracer, all dispatch through that registry.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial, wraps
from typing import Any, NoReturn, ParamSpec, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from tensorkiln.errors import TracingError
from tensorkiln.frontend.pytrees import PyTree, flatten, tree_map
from tensorkiln.frontend.scopes import ACTIVE, Scope
from tensorkiln.graph import Graph, Operator, Size, Value
from tensorkiln.graph.ir import Traced
from tensorkiln.operators import Term
from tensorkiln.operators.evaluator import Evaluator
from tensorkiln.tensor.dtypes import Array, DType

Arguments = ParamSpec("Arguments")
Method: TypeAlias = Callable[..., Any]

OPERATIONS: dict[str, Method] = {}

_NUMPY_ALIASES = {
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
_SIZE_DIVISIONS = {"floor_divide": operator.floordiv, "remainder": operator.mod}
_BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor", "invert")
_STATIC = "make the argument static"


# Operations


def operation(function: Callable[Arguments, PyTree]) -> Callable[Arguments, Any]:
    """Register a function that builds terms, and wrap it for users: see `run_operation`."""
    signature = inspect.signature(function)

    @wraps(function)
    def call(*arguments: Arguments.args, **named: Arguments.kwargs) -> Any:
        def build() -> PyTree:
            try:
                signature.bind(*arguments, **named)
            except TypeError as error:  # NumPy's functions have options that ours lack
                raise TracingError(f"{error}; it takes {', '.join(signature.parameters)}") from None
            return function(*arguments, **named)

        return run_operation(function.__name__, build)

    OPERATIONS[function.__name__] = call
    return call


def run_operation(name: str, build: Callable[[], PyTree]) -> PyTree:
    """Return the terms that `build` makes as tracers or, outside a trace, evaluated to arrays."""
    if (scope := ACTIVE.get()) is not None:
        with scope.labelled(name):
            return tree_map(lambda x: Tracer(x.value, scope) if isinstance(x, Term) else x, build())
    with Scope(name).entered() as eager:
        tracers, treedef = flatten(run_operation(name, build))
    eager.graph.set_outputs(tracer.value for tracer in tracers)
    arrays = Evaluator().run(eager.graph, [], {})
    eager.graph.dismantle()
    return treedef.unflatten(map(np.array, arrays))


# Python's operators


def is_number(x: object) -> bool:
    """Whether this is a Python scalar, or a tracer that stands for one."""
    return x.weak if isinstance(x, Tracer) else type(x) in (bool, int, float)


def _python_operator(name: str, *operands: Any) -> Any:
    """Python scalars follow Python's rules and give a scalar; anything else follows NumPy's."""
    if not all(map(is_number, operands)):
        return OPERATIONS[name](*operands)
    if name not in _BITWISE:
        operands = tuple(map(_bool_as_int, operands))  # True + True is 2
    if name in _SIZE_DIVISIONS:
        dividend, divisor = map(_known_size, operands)
        if dividend is not None and divisor not in (None, 0):
            return Tracer.of_size(_SIZE_DIVISIONS[name](dividend, divisor))
    if name == "power" and type(operands[1]) is int and operands[1] < 0:
        operands = (operands[0], float(operands[1]))
    result = OPERATIONS[name](*operands)
    result.weak = True
    return result


def _bool_as_int(number: Any) -> Any:
    if not isinstance(number, Tracer):
        return int(number) if type(number) is bool else number
    if number.value.dtype is DType.bool:
        number = number.astype(int)
        number.weak = True
    return number


def _known_size(x: Any) -> Size | None:
    if not isinstance(x, Tracer):
        return x if type(x) is int else None
    if x.value.dtype.is_float:
        return None
    scope = Scope.active()
    return scope.assumed_size(scope.term(x.value, x.scope), is_divided=True)


def _method(name: str) -> Method:
    def method(self: Tracer, *others: Any) -> Any:
        if any(other is None or isinstance(other, str) for other in others):
            return NotImplemented
        return _python_operator(name, self, *others)

    return method


def _with_reflected(name: str) -> tuple[Method, Method]:
    return _method(name), lambda self, other: _python_operator(name, other, self)


class Tracer(Traced):
    """A value of the graph that is being traced. It behaves like a NumPy array.

    A `weak` one stands for a Python scalar, which adopts the element type of the other operand.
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

    # Arithmetic

    __add__, __radd__ = _with_reflected("add")
    __sub__, __rsub__ = _with_reflected("subtract")
    __mul__, __rmul__ = _with_reflected("multiply")
    __truediv__, __rtruediv__ = _with_reflected("divide")
    __floordiv__, __rfloordiv__ = _with_reflected("floor_divide")
    __mod__, __rmod__ = _with_reflected("remainder")
    __pow__, __rpow__ = _with_reflected("power")
    __matmul__, __rmatmul__ = _with_reflected("matmul")
    __and__, __rand__ = _with_reflected("bitwise_and")
    __or__, __ror__ = _with_reflected("bitwise_or")
    __xor__, __rxor__ = _with_reflected("bitwise_xor")
    __lshift__, __rlshift__ = _with_reflected("left_shift")
    __rshift__, __rrshift__ = _with_reflected("right_shift")

    __eq__ = _method("equal")
    __ne__ = _method("not_equal")
    __lt__ = _method("less")
    __le__ = _method("less_equal")
    __gt__ = _method("greater")
    __ge__ = _method("greater_equal")

    __neg__ = _method("negative")
    __pos__ = _method("positive")
    __abs__ = _method("absolute")
    __invert__ = _method("invert")

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __round__(self, decimals: int | None = None) -> Any:
        rounded = self.round(decimals or 0)
        if decimals is None:
            rounded = rounded.astype(int)
        rounded.weak = decimals is None or self.weak
        return rounded

    # Conversions that need a concrete value

    def _concrete(self, wanted: str, advice: str) -> Array:
        if self.value.array is None or self.value.dtype.is_float:
            self._refuse(wanted, f"a traced value is not known until the run; {advice}")
        return self.value.array

    def _refuse(self, operation: str, reason: str) -> NoReturn:
        with Scope.active().labelled(operation):
            raise TracingError(reason)

    def __bool__(self) -> bool:
        advice = "use tk.switch or tk.ops.where for `if`, tk.while_loop for `while`, and & | ~"
        advice += f" for `and`, `or` and `not`; or {_STATIC}"
        return bool(self._concrete("a truth test", advice))

    def __index__(self) -> int:
        advice = (
            "use tk.while_loop to repeat, tk.ops.take to look up, tk.ops.zeros to make an array"
        )
        return self._concrete("a Python integer", f"{advice}; or {_STATIC}").__index__()

    def __float__(self) -> float:
        advice = f"return it, use the functions in tk.ops, or {_STATIC}"
        return float(self._concrete("a Python float", advice))

    def __format__(self, spec: str) -> str:
        return format(self._concrete("formatting", "return it"), spec) if spec else repr(self)

    def item(self) -> Any:
        return self._concrete("item", "return it").item()

    def tolist(self) -> Any:
        return self._concrete("tolist", "return it").tolist()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        advice = "use the functions in tk.ops, and tk.ops.asarray on an array that it indexes"
        return np.array(self._concrete("a NumPy array", advice), dtype)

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
        return OPERATIONS["index"](self, key)

    def __setitem__(self, key: Any, values: Any) -> None:
        self._refuse("an assignment", "a traced value cannot change; use x = x.at[i].set(y)")

    @property
    def at(self) -> _IndexUpdate:
        return _IndexUpdate(self)

    # NumPy's methods

    def astype(self, dtype: DTypeLike, copy: bool = True) -> Any:
        return OPERATIONS["asarray"](self, dtype)

    def copy(self) -> Tracer:
        return self

    def __deepcopy__(self, memo: object) -> Tracer:
        return self

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return OPERATIONS["reshape"](self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> Any:
        return OPERATIONS["transpose"](self, axes[0] if len(axes) == 1 else axes or None)

    @property
    def T(self) -> Any:
        return self.transpose()

    @property
    def mT(self) -> Any:
        return self.swapaxes(-1, -2)

    def flatten(self, order: str = "C") -> Any:
        return self.ravel(order)

    def __getattr__(self, name: str) -> Any:
        """Other methods are the operations of the same name, except NumPy's in-place `sort`."""
        if name not in OPERATIONS or not hasattr(np.ndarray, name) or name == "sort":
            raise AttributeError(f"a traced value has no attribute {name!r}")
        return partial(OPERATIONS[name], self)

    # Dispatch from NumPy's functions, and from graphs and operators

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
        name = _NUMPY_ALIASES.get(function.__name__, function.__name__)
        if name not in OPERATIONS or function in _NAMESAKES:
            self._refuse(name, "this function of NumPy cannot be traced; see tk.ops")
        return OPERATIONS[name](*arguments, **named)

    def call_graph(self, graph: Graph, arguments: Sequence[Any], named: Mapping[str, Any]) -> Any:
        return OPERATIONS["call"](graph, arguments, named)

    def call_operator(self, op: Operator, operands: Sequence[Any]) -> Any:
        return OPERATIONS["call_operator"](op, operands)


class _IndexUpdate:
    """`x.at[key].set(values)` is a copy of `x` after `x[key] = values`."""

    def __init__(self, x: Tracer, key: Any = ...) -> None:
        self._x, self._update = x, partial(OPERATIONS["update"], x, key)

    def __getitem__(self, key: Any) -> _IndexUpdate:
        return _IndexUpdate(self._x, key)

    def set(self, values: Any) -> Any:
        return self._update(values, "replace")

    def add(self, values: Any) -> Any:
        return self._update(values, "add")

    def multiply(self, values: Any) -> Any:
        return self._update(values, "mul")

    def min(self, values: Any) -> Any:
        return self._update(values, "min")

    def max(self, values: Any) -> Any:
        return self._update(values, "max")
