"""The GPU compiler: it schedules a graph as the cpu back end does, and writes C-like kernels."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator

from tensorkiln.backends.gpu.commands import FAULT, SCRATCH, Plan
from tensorkiln.backends.gpu.drivers.base import Gpu
from tensorkiln.backends.gpu.kernels.contractions import Product, WeightBuffers, stencil_as_map
from tensorkiln.backends.gpu.kernels.gemm import plan_product
from tensorkiln.backends.gpu.kernels.maps import plan_map
from tensorkiln.backends.gpu.kernels.routine import Module, UnsupportedKernel
from tensorkiln.backends.gpu.preparation import cut_long_rows
from tensorkiln.backends.gpu.program import OFFSET_BITS, CommandLayout, DeviceCode
from tensorkiln.backends.gpu.runner import GpuRunner
from tensorkiln.errors import UnsupportedError
from tensorkiln.graph import Graph, Size
from tensorkiln.passes import Engine
from tensorkiln.passes.pipeline import add_lowering, add_optimisation
from tensorkiln.runtime import explanation
from tensorkiln.runtime.assembler import Launch, assemble
from tensorkiln.runtime.instructions import Register
from tensorkiln.runtime.protocol import Options, Progress
from tensorkiln.schedule import schedule
from tensorkiln.schedule.buffers import Buffer
from tensorkiln.schedule.encodings import integer_products
from tensorkiln.schedule.kernels import Contraction, Kernel, Map, Stencil
from tensorkiln.schedule.preparation import prepare
from tensorkiln.tensor.dtypes import DType

_FIXED_ADDRESSES = {SCRATCH: Register.SCRATCH << OFFSET_BITS, FAULT: Register.FAULT << OFFSET_BITS}


class GpuBackend:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def add_stages(self, engine: Engine, options: Options) -> None:
        if options.precision != "fp32":
            raise UnsupportedError(f'precision="{options.precision}" is only for the cpu back end')
        add_lowering(engine)
        engine.add_pass("encode", integer_products(DType.uint8), "integer_products")
        engine.add_stage("prepare")
        engine.add_pass("prepare", prepare, "prepare")
        engine.add_pass("prepare", cut_long_rows, "cut_long_rows")
        add_optimisation(engine, "fold weights", decode=True)

    def build(self, graph: Graph, options: Options, progress: Progress) -> GpuRunner:
        scheduled = schedule(graph, pipelines=False)
        if scheduled.vocabulary:
            raise UnsupportedError("a model with strings needs the cpu back end")
        module = Module(self._gpu.limits)
        weights = WeightBuffers()
        graph.dismantle()
        kernels = [step for step in scheduled.steps if isinstance(step, Kernel)]
        launches, layouts, on_cpu = {}, {}, set()
        for number, kernel in enumerate(kernels):
            progress("writing kernels", number, len(kernels))
            try:
                plan = _plan(module, weights, kernel)
            except UnsupportedKernel as missing:
                plan = _plan_on_cpu(weights, kernel, str(missing), options)
                on_cpu.add(plan.kind)
            launches[kernel] = _launch(str(number), plan)
            layouts[str(number)] = tuple(
                CommandLayout(it.action, len(it.buffers), len(it.sizes)) for it in plan.commands
            )
        progress("making machine code", 0, 1)
        executable = assemble(scheduled, launches)
        steps = tuple(_with_copies(executable.steps, on_cpu))
        code = DeviceCode(executable, layouts, module.source, tuple(module.lookups), steps)
        return GpuRunner(self._gpu, code, options)


def _plan(module: Module, weights: WeightBuffers, kernel: Kernel) -> Plan:
    match kernel:
        case Map():
            return plan_map(module, kernel)
        case Stencil():
            return plan_map(module, stencil_as_map(kernel))._replace(kind="depthwise")
    assert isinstance(kernel, Contraction)
    return plan_product(module, Product.of(kernel, weights))


def _plan_on_cpu(weights: WeightBuffers, kernel: Kernel, missing: str, options: Options) -> Plan:
    from tensorkiln.backends.gpu.fallback import plan_on_cpu  # LLVM is seldom needed

    if isinstance(kernel, Stencil):
        kernel = stencil_as_map(kernel)
    elif isinstance(kernel, Contraction) and not kernel.dtype.is_float:
        kernel = Product.of(kernel, weights).as_map()  # the cpu's GEMM needs packed bytes
    assert isinstance(kernel, Map | Contraction)
    return plan_on_cpu(kernel, missing, options)


def _launch(name: str, plan: Plan) -> Launch:
    arguments: list[Size | Buffer] = []
    for command in plan.commands:
        buffers = (_FIXED_ADDRESSES.get(buffer, buffer) for buffer in command.buffers)
        arguments += [command.groups, command.reach, *buffers, *command.sizes]
    return Launch(name, tuple(arguments), 1, plan.work, plan.scratch, (), plan.kind)


def _with_copies(steps: Iterable[explanation.Step], on_cpu: set[str]) -> Iterator[explanation.Step]:
    for step in steps:
        if step.native and step.kind not in on_cpu:
            yield step
            continue
        yield explanation.Step("copy to host", "the next step's inputs", (), depth=step.depth)
        yield dataclasses.replace(step, native=False)
        yield explanation.Step("copy to device", step.results, (), depth=step.depth)
