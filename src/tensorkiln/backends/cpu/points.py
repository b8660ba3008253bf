"""A point of a kernel's iteration space, and code for its indices, loads and stores."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, reduce

from tensorkiln.backends.cpu import casts
from tensorkiln.backends.cpu.llvm import F64, I8, I32, I64, Function, Operand, Val, Variable
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.graph import Size, Symbol, sizes
from tensorkiln.graph.sizes import Application, Atom
from tensorkiln.schedule.buffers import Buffer
from tensorkiln.schedule.formulas import Access, Formula
from tensorkiln.schedule.indexing import stride_along
from tensorkiln.tensor.dtypes import DType

_MAX_LITERAL_DIVISOR = 4
_SHORT_RUN = 32  # elements


@dataclass(slots=True)
class Point:
    """Values for the loop symbols. The lanes are consecutive iterations of `vector_loop`.

    Memory is accessed only if the scalar `condition` holds, and only by the lanes in `mask`. A
    mask includes lane 0 unless `arbitrary_mask` is set. `values` caches evaluated formulas.
    """

    routine: Routine
    symbols: Mapping[Symbol, Val] = field(default_factory=dict)
    vector_loop: Symbol | None = None
    lanes: int = 1
    mask: Val | None = None
    arbitrary_mask: bool = False
    condition: Val | None = None
    values: dict[Formula, Val] = field(default_factory=dict)

    @property
    def f(self) -> Function:
        return self.routine.f

    def at(self, symbols: Mapping[Symbol, Val]) -> Point:
        vector = (self.vector_loop, self.lanes, self.mask, self.arbitrary_mask)
        symbols = {**self.symbols, **symbols}
        return type(self)(self.routine, symbols, *vector, self.condition, self.values.copy())

    def predicated(self, condition: Val) -> Point:
        """This point, with its memory accesses made conditional."""
        point = self.at({})
        if condition.lanes == 1:
            point.condition = condition if self.condition is None else self.condition & condition
        else:
            point.mask = condition if self.mask is None else self.mask & condition
            point.arbitrary_mask = True
        return point

    def vector(self, loop: Symbol, first: Val, lanes: int) -> Point:
        point = self.at({loop: first})
        point.vector_loop, point.lanes = loop, lanes
        return point

    def lanes_before(self, stop: Operand) -> Val:
        """The mask of the lanes whose iteration of `vector_loop` is before `stop`."""
        assert self.vector_loop is not None
        count = (stop - self.symbols[self.vector_loop]).min(self.lanes).resized(I32)
        return self.f.numbers(I32, range(self.lanes)) < count

    def masked_to(self, stop: Operand) -> Point:
        """This point with only the lanes before `stop`, which must include lane 0."""
        point = self.at({})
        point.mask = self.lanes_before(stop)
        return point

    def iterate(
        self, loop: Symbol, start: Operand, stop: Operand, lanes: int, interleave: int = 1
    ) -> Iterator[Point]:
        """Open a loop over `interleave` vectors at a time, and then a loop for the remainder.

        The caller's body is emitted once for each. Both ends of the range must be multiples of
        that step, or the end of the loop.
        """
        first = self.f.integer(start)
        last = self.f.integer(stop)
        step = lanes * interleave
        if lanes == 1:
            with self.f.loop(first, last) as index:
                yield self.at({loop: index})
            return
        is_whole = loop.limit % step == 0
        whole = last if is_whole else last - (last - first) % step
        if not sizes.at_most(loop.limit, step - 1):
            with self.f.loop(first, whole, step) as index:
                yield self.vector(loop, index, step)
        if not is_whole:
            with self.f.loop(whole, last, lanes) as index:
                rest = self.vector(loop, index, lanes)
                yield rest if loop.limit % lanes == 0 else rest.masked_to(last)

    # Indices

    def index(self, size: Size, into: Buffer | None = None) -> Val:
        """A size's value at this point. It is a vector only if it differs between the lanes."""
        if isinstance(size, int) or self.symbols.keys().isdisjoint(size.symbols):
            return self.routine.stride(size, into)
        terms = [self._term(monomial, scale, into) for monomial, scale in _terms(size)]
        return reduce(Val.__add__, sorted(terms, key=lambda term: (term.lanes, term.depth)))

    def _term(self, monomial: tuple[Atom, ...], scale: int, into: Buffer | None) -> Val:
        varying = [atom for atom in monomial if not self.symbols.keys().isdisjoint(atom.symbols)]
        invariant = sizes.product(atom for atom in monomial if atom not in varying) * scale
        factors = [self._atom(atom) for atom in varying]
        if invariant != 1 or not varying:
            factors.append(self.routine.stride(invariant, into))
        return reduce(Val.__mul__, sorted(factors, key=lambda factor: factor.depth))

    def _atom(self, atom: Atom) -> Val:
        if isinstance(atom, Symbol):
            first = self.symbols[atom]
            is_vector = atom == self.vector_loop
            return first + self.f.numbers(I64, range(self.lanes)) if is_vector else first
        assert isinstance(atom, Application)
        if atom.function != "floordiv":
            operands = map(self.index, atom.operands)
            return reduce(Val.min if atom.function == "min" else Val.max, operands)
        dividend, divisor = atom.operands
        if isinstance(divisor, int) and divisor <= _MAX_LITERAL_DIVISOR:
            by = self.f.integer(divisor)  # these come in inner loops, where dividing would be slow
        else:
            by = self.index(divisor).max(1)  # it is 0 only where the result is not used
        return _floor_divide(self.index(dividend), by, sizes.bounds(dividend)[0] < 0)

    def _stride(self, offset: Size) -> Size | None:
        """The stride of an offset from lane to lane, or None if it is not constant."""
        operands = [self.symbols.get(symbol) for symbol in sizes.symbols_in([offset])]
        if any(value is not None and value.lanes > 1 for value in operands):
            return None
        return 0 if self.vector_loop is None else stride_along(offset, self.vector_loop)

    # Memory

    def address(self, access: Access) -> Val:
        """Lane 0's address. Terms are added outermost first, so that partial sums are hoisted."""
        point = Point(self.routine, self.symbols)
        terms = [point._term(*term, access.buffer) for term in _terms(access.offset)]
        address = self.routine.address(access.buffer)
        element = casts.memory_type(access.dtype)
        for term in sorted(terms, key=lambda term: term.depth):
            address = address.offset(element, term)
        return address

    def load(self, access: Access) -> Val:
        stride = self._stride(access.offset)
        if stride == 0:
            value = self._load_broadcast(access)
        elif stride == 1:
            value = self._load_contiguous(access)
        elif stride is not None and sizes.bounds(stride) == (0, 1) and not self.arbitrary_mask:
            moves = self.index(stride).equals(1)
            value = moves.select(
                self.predicated(moves)._load_contiguous(access), self._load_broadcast(access)
            )
        elif (
            stride is None and self.vector_loop and _has_long_runs(access.offset, self.vector_loop)
        ):
            value = self._load_run(access)
        else:
            value = self._gather(access)
        return value.compare("ne", 0) if access.dtype is DType.bool else value

    def store(self, access: Access, value: Val) -> None:
        value = value.resized(I8, signed=False) if access.dtype is DType.bool else value
        if self.lanes > 1:
            is_contiguous = self._stride(access.offset) == 1
            address = self.address(access) if is_contiguous else self._addresses(access)
            self.f.store(value.splat(self.lanes), address, self._lane_mask())
        elif self.condition is None:
            self.f.store(value, self.address(access))
        else:
            with self.f.when(self.condition):
                self.f.store(value, self.address(access))

    def _load_contiguous(self, access: Access) -> Val:
        return self._load(access, self._safe(self.address(access)), self.lanes, self.mask)

    def _gather(self, access: Access) -> Val:
        return self._load(access, self._addresses(access), self.lanes, self._lane_mask())

    def _load_run(self, access: Access) -> Val:
        """The lanes' elements are gathered only if they turn out not to be contiguous."""
        f, element = self.f, casts.memory_type(access.dtype)
        offsets = self.index(access.offset, access.buffer)
        is_apart = (
            (offsets - f.numbers(I64, range(self.lanes))).compare("ne", offsets.lane(0)).any()
        )
        value = Variable(f.constant(element.times(self.lanes), 0))
        with f.when(is_apart):
            value.set(self._gather(access))
        with f.when(~is_apart):
            address = self.routine.address(access.buffer).offset(element, offsets.lane(0))
            value.set(self._load(access, address, self.lanes, self._lane_mask()))
        return value.get()

    def _load_broadcast(self, access: Access) -> Val:
        point = (
            self.predicated(self.mask.any())
            if self.arbitrary_mask and self.mask is not None
            else self
        )
        return self._load(access, point._safe(self.address(access)), 1, None)

    def _load(self, access: Access, address: Val, lanes: int, mask: Val | None) -> Val:
        type = casts.memory_type(access.dtype).times(lanes)
        return self.f.load(type, address, mask, fixed=access.buffer not in self.routine.mutable)

    def _safe(self, address: Val) -> Val:
        if self.condition is None:
            return address
        return self.condition.select(address, self.routine.zeros)

    def _addresses(self, access: Access) -> Val:
        offsets = self.index(access.offset, access.buffer).splat(self.lanes)
        return self.routine.address(access.buffer).offset(casts.memory_type(access.dtype), offsets)

    def _lane_mask(self) -> Val | None:
        if self.condition is None:
            return self.mask
        spread = self.condition.splat(self.lanes)
        return spread if self.mask is None else self.mask & spread


@lru_cache(maxsize=1024)
def _terms(size: Size) -> list[tuple[tuple[Atom, ...], int]]:
    """In an order that similar layers share. The canonical one goes by hashes of their sizes."""

    def place(atom: Atom) -> tuple[list[str], int]:
        return sorted(it.name for it in atom.symbols), atom.high

    return sorted(sizes.terms_of(size), key=lambda term: sorted(map(place, term[0])))


def _has_long_runs(offset: Size, loop: Symbol) -> bool:
    """Whether it grows by 1 but for rare jumps, as when reshapes skew relative positions."""

    def is_steady(atom: Atom) -> bool:
        if not isinstance(atom, Application) or atom.function != "floordiv":
            return False
        dividend, divisor = atom.operands
        return stride_along(dividend, loop) == 1 and not sizes.at_most(divisor, _SHORT_RUN)

    terms = [it for it in sizes.terms_of(offset) if not any(map(is_steady, it[0]))]
    return stride_along(sizes.from_terms(terms), loop) == 1


def _floor_divide(dividend: Val, divisor: Val, may_be_negative: bool) -> Val:
    if dividend.lanes > 1:  # exact for all offsets, and no processor divides integer vectors
        quotient = dividend.convert("sitofp", F64) / divisor.convert("sitofp", F64)
        return quotient.intrinsic("floor").convert("fptosi", I64)
    if not may_be_negative:
        return dividend // divisor
    sign = dividend.binary("ashr", 63)
    return ((dividend ^ sign) // divisor) ^ sign
