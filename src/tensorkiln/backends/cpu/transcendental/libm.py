"""Calling the C library, one lane at a time."""

from __future__ import annotations

from tensorkiln.backends.cpu.llvm import F32, Function, Val, Variable


def call_libm(name: str, *given: Val) -> Val:
    operands = given[0].alike(*given[1:])
    type, caller = operands[0].type, operands[0].function
    symbol = f"{name}f" if type.scalar == F32 else name

    def lane_by_lane() -> Function:
        f = Function(caller.module, [type] * len(operands), type)
        arrays = [f.stack(type) for _ in operands]  # the first takes the results
        for array, vector in zip(arrays, f.parameters, strict=True):
            f.store(vector, array)
        with f.loop(0, type.lanes) as lane:
            places = [array.offset(type.scalar, lane) for array in arrays]
            arguments = [f.load(type.scalar, place) for place in places]
            f.store(f.call(symbol, type.scalar, *arguments), places[0])
        f.ret(f.load(type, arrays[0]))
        return f

    helper = caller.module.helper(f"{name}_{type.suffix}", lane_by_lane)
    return caller.call(helper, type, *operands, pure=True)


def with_libm_fallback(result: Val, needs_libm: Val, name: str, *operands: Val) -> Val:
    """Replace the lanes that are outside a vectorised function's domain."""
    f = result.function
    with f.as_early_as(*operands):
        merged = Variable(result)
        with f.when(needs_libm.any()):
            merged.set(needs_libm.select(call_libm(name, *operands), result))
        return merged.get()
