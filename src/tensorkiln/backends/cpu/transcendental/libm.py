"""Calling the C library, one lane at a time."""

from __future__ import annotations

from tensorkiln.backends.cpu.llvm import F32, Function, Val, Variable


def call_libm(name: str, *given: Val) -> Val:
    operands = given[0].alike(*given[1:])
    type, caller = operands[0].type, operands[0].function
    symbol = f"{name}f" if type.scalar == F32 else name

    def lane_by_lane() -> Function:
        f = Function(caller.module, [type] * len(operands), type)
        results = Variable(f.parameters[0])
        with f.loop(0, type.lanes) as lane:
            result = f.call(symbol, type.scalar, *(it.lane(lane) for it in f.parameters))
            results.set(results.get().with_lane(lane, result))
        f.ret(results.get())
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
