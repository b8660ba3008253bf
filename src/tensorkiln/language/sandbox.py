"""Running a chat template, which is a program from a stranger's file.

Jinja's sandbox keeps it from Python's internals, but not from running for ever or filling the
memory. So every loop, call and filter here checks the clock, and every value's size is checked.
An operation whose result can far outgrow its operands is checked before it runs, or is left out.
"""

from __future__ import annotations

import json
import re
import threading
import time
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Sized, ValuesView
from contextlib import contextmanager
from datetime import datetime
from functools import partial, wraps
from string import Formatter
from types import GeneratorType
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from tensorkiln.errors import Error, FormatError, InputError, LimitError, UnsupportedError

MAX_SOURCE = 2**18  # characters
# The limits are for short messages, and are as much again for each `_INPUT_STEP` characters.
MAX_SECONDS = 2.0  # of the processor's time
_MAX_SIZE = 2**20  # of one value
_MAX_TOTAL = 2**27  # of all values together
_INPUT_STEP = 2**16
_MAX_EFFORT = 8  # the time and the total grow only to this many times
_MAX_BITS = 256

_FILTERS = """
    abs attr capitalize count d default dictsort e escape first float format groupby indent int
    items join last length list lower map max min reject rejectattr replace reverse safe select
    selectattr sort string title trim truncate unique upper wordcount
"""
_BARRED_METHODS = {
    *("center", "ljust", "rjust", "zfill", "expandtabs", "translate"),
    *("encode", "to_bytes", "fromkeys"),
}
_JINJA_KEYWORDS = ("_loop_vars", "_block_vars")  # Jinja adds these to calls


class Template:
    """A template with the settings, filters and functions that transformers gives one."""

    def __init__(self, source: str) -> None:
        if len(source) > MAX_SOURCE:
            raise LimitError(f"the model's chat template has more than {MAX_SOURCE} characters")
        self._lock, self._budget = threading.Lock(), _Budget()
        sandbox = _Sandbox(self._budget)
        with _template_errors():
            tree = _Checks().visit(sandbox.parse(source))
            self._template = sandbox.from_string(tree.set_environment(sandbox))

    def render(self, variables: dict[str, Any]) -> str:
        with self._lock, _template_errors():
            self._budget.renew(1 + _size(variables, 2**62) / _INPUT_STEP)
            return self._template.render(variables)


@contextmanager
def _template_errors() -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except jinja2.TemplateAssertionError as error:
        raise UnsupportedError(
            f"the model's chat template cannot be run: {error.message}"
        ) from None
    except jinja2.TemplateSyntaxError as error:
        place = f"line {error.lineno} of the model's chat template"
        raise FormatError(f"{place} is malformed: {error.message}") from None
    except RecursionError:
        raise LimitError("the model's chat template nests or calls itself too deeply") from None
    except Exception as error:  # a template can provoke any of Python's
        raise FormatError(f"the model's chat template failed: {error}") from None


class _Budget:
    def __init__(self) -> None:
        self.renew(1)

    def renew(self, scale: float) -> None:
        self._size, effort = int(_MAX_SIZE * scale), min(scale, _MAX_EFFORT)
        self._total_left = _MAX_TOTAL * effort
        self._deadline = time.thread_time() + MAX_SECONDS * effort

    def require(self, size: int) -> None:
        if size > self._size or self._total_left < 0:
            raise LimitError("the model's chat template makes far more text than it is given")
        if time.thread_time() > self._deadline:
            raise LimitError("the model's chat template runs for too long")

    def value(self, value: Any) -> Any:
        if isinstance(value, GeneratorType):
            return self.items(value)
        self._total_left -= len(value) if isinstance(value, str | list) else 0
        self.require(_size(value, self._size))
        return value

    def items(self, items: Iterable[Any]) -> Iterator[Any]:
        total = 0
        for item in items:
            total += _size(item, self._size)
            self.require(total)
            yield item

    def tick(self, passed: Any = True) -> Any:
        self.require(0)
        return passed


def _size(value: object, limit: int) -> int:
    """About how many characters the value takes in print. Counting stops beyond `limit`."""
    size, pending = 0, [value]
    while pending and size <= limit:
        match pending.pop():
            case str(text):
                size += len(text)
            case int(number) if number.bit_length() > _MAX_BITS:
                raise LimitError("the model's chat template makes too large a number")
            case dict(entries):
                size += len(entries)
                pending += [*entries, *entries.values()]
            case list() | tuple() | ItemsView() | KeysView() | ValuesView() as items:
                size += len(items)
                pending += items
            case range() as numbers:
                size += len(numbers)
    return size


def _growth(name: str, subject: Any, /, *arguments: Any, **named: Any) -> int:
    """A bound on what this filter or method adds to `subject`, or on the work that it does."""
    given = [*arguments, *named.values()]
    if name == "replace":
        by_name = dict(zip(("old", "new"), arguments, strict=False)) | named
        return str(subject).count(str(by_name.get("old"))) * len(str(by_name.get("new")))
    if name in ("format", "divisibleby", "even", "odd"):  # they all apply %
        return _formatted_size(str(subject), given)
    if name in ("trim", "strip", "lstrip", "rstrip"):
        return max((len(it) ** 2 for it in given if isinstance(it, str)), default=0)
    if name in ("indent", "join"):
        places = len(subject) if name == "join" else len(str(subject).splitlines()) + 1
        return places * max((it if type(it) is int else len(str(it)) for it in given), default=0)
    return 0


def _formatted_size(form: str, values: object, has_braces: bool = False) -> int:
    if has_braces:
        fields = [it for _, _, it, _ in Formatter().parse(form) if it is not None]
    else:
        fields = re.findall(r"[%)][-+ #\d.*]*", form) if "%" in form else []
    if any("*" in field or "{" in field for field in fields):
        raise SecurityError("a format's widths must be written in it")
    widths = sum(int(digits) for it in fields for digits in re.findall(r"\d+", it))
    return widths + len(fields) * len(str(values))


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # its contents can grow after its size has been checked


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "*", "**", "%"])

    def __init__(self, budget: _Budget) -> None:
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", _Generation],
            optimized=False,  # it would fold the checks away
        )
        self._budget = budget
        self.filters = {name: self._filter(name, self.filters[name]) for name in _FILTERS.split()}
        self.filters |= {"tojson": self._tojson, "_value": budget.value, "_tick": budget.tick}
        self.tests = {name: self._filter(name, test) for name, test in self.tests.items()}
        self.globals = {name: self.globals[name] for name in ("range", "dict")}
        self.globals |= {"namespace": _Namespace, "raise_exception": _refuse, "strftime_now": _now}

    def _filter(self, name: str, function: Any) -> Callable[..., Any]:
        skipped = int(hasattr(function, "jinja_pass_arg"))  # a context comes first

        @wraps(function)
        def checked(*given: Any, **named: Any) -> Any:
            subject, *arguments = given[skipped:]
            if name == "join":
                subject = list(subject)
            self._budget.require(_growth(name, subject, *arguments, **named))
            return self._budget.value(function(*given[:skipped], subject, *arguments, **named))

        return checked

    def _tojson(
        self, value: object, ensure_ascii: bool = False, indent: Any = None, **named: Any
    ) -> str:
        """Unlike Jinja's, it keeps the order of keys and does not escape HTML."""
        self._budget.require(indent * 1000 if isinstance(indent, int) else 0)
        encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, **named)
        return self.concat(encoder.iterencode(value))

    def concat(self, pieces: Iterable[str]) -> str:
        return "".join(self._budget.items(pieces))

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        is_barred = callable(value) and attr in _BARRED_METHODS
        return not is_barred and super().is_safe_attribute(obj, attr, value)

    def call(self, context: Context, function: Any, /, *given: Any, **named: Any) -> Any:
        is_wrapped = not hasattr(function, "__self__")  # the sandbox wraps `str.format`
        method = getattr(function, "__wrapped__", function) if is_wrapped else function
        own = {key: it for key, it in named.items() if key not in _JINJA_KEYWORDS}
        self._budget.value([given, own])
        if isinstance(owner := getattr(method, "__self__", None), str):
            if method.__name__ == "join":
                given = (list(*given),)
                self._budget.require(_growth("join", given[0], owner))
            elif method.__name__ in ("format", "format_map"):
                self._budget.require(_formatted_size(owner, [given, own], has_braces=True))
            else:
                self._budget.require(_growth(method.__name__, owner, *given, **own))
        return self._budget.value(super().call(context, function, *given, **named))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        match operator, left, right:
            case ("*", int(count), Sized() as items) | ("*", Sized() as items, int(count)):
                self._budget.require(count * len(items))
            case "**", int(), int(power):
                self._budget.value(1 << min(max(power, 0), _MAX_BITS))
            case "%", str(), _:
                self._budget.require(_formatted_size(left, right))
        return self._budget.value(super().call_binop(context, operator, left, right))


def _refuse(message: object) -> NoReturn:
    raise InputError(f"the model's chat template refuses these messages: {message}")


def _now(form: str) -> str:
    return datetime.now().strftime(form[:256])


class _Generation(Extension):
    """`{% generation %}` marks the answers for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Checks(NodeTransformer):
    """Adds checks where the sandbox has no hook of its own."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        node = self.generic_visit(node)
        filtered = partial(_filtered, line=node.lineno)
        match node:
            case nodes.For():
                node.test = filtered("_tick", node.test or nodes.Const(True))
            case nodes.Concat():
                return filtered("join", filtered("_value", nodes.List(node.nodes)))
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load"):
                return filtered("_value", node)
            case nodes.Getitem(arg=nodes.Slice()):
                return filtered("_value", node)
            case nodes.Compare() | nodes.Sub():
                return filtered("_tick", node)
        return node


def _filtered(name: str, operand: nodes.Node, line: int) -> nodes.Filter:
    return nodes.Filter(operand, name, [], [], None, None, lineno=line)
