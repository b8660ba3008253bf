"""The cpu compiler: it schedules a graph, writes its kernels, and has LLVM compile them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial

from tensorkiln.backends.cpu.convolution.bands import write_bands
from tensorkiln.backends.cpu.convolution.depthwise import write_depthwise
from tensorkiln.backends.cpu.convolution.planar import write_planar
from tensorkiln.backends.cpu.convolution.rewrites import choose_convolutions
from tensorkiln.backends.cpu.gemm.instructions import activation_type
from tensorkiln.backends.cpu.gemm.macrokernel import microkernel_for
from tensorkiln.backends.cpu.gemm.packing import WeightPacker
from tensorkiln.backends.cpu.gemm.pipeline import write_pipeline
from tensorkiln.backends.cpu.gemm.rewrites import (
    avoid_subnormals,
    long_rows,
    operand_types,
    quantize_weights,
)
from tensorkiln.backends.cpu.gemm.tasks import write_gemm
from tensorkiln.backends.cpu.gemm.winograd import best_transform, write_winograd
from tensorkiln.backends.cpu.interpreter import interpreter_code
from tensorkiln.backends.cpu.llvm import Module
from tensorkiln.backends.cpu.maps import write_map
from tensorkiln.backends.cpu.rounds import write_rounds
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.backends.cpu.runner import NativeRunner
from tensorkiln.backends.cpu.system.toolchain import object_code
from tensorkiln.backends.cpu.target import chosen_target, with_cpu_name
from tensorkiln.backends.cpu.templates import Signature, Template
from tensorkiln.errors import UnsupportedError
from tensorkiln.graph import Graph
from tensorkiln.operators import OPERATORS, Op
from tensorkiln.operators.quantization import Dequantize, Quantize
from tensorkiln.operators.random_numbers import Threefry
from tensorkiln.operators.strings import IndexOf, Strings
from tensorkiln.operators.trees import TreeEnsemble
from tensorkiln.passes import Engine
from tensorkiln.passes.pipeline import add_lowering, add_optimisation
from tensorkiln.passes.quantization import choose_signs
from tensorkiln.passes.redundancy import remove_dead_code
from tensorkiln.runtime.assembler import Launch, assemble
from tensorkiln.runtime.background import Background
from tensorkiln.runtime.executable import MachineCode
from tensorkiln.runtime.protocol import Options, Progress
from tensorkiln.runtime.target import Target
from tensorkiln.schedule import Schedule, schedule
from tensorkiln.schedule.attention import fuse_attention
from tensorkiln.schedule.encodings import narrow_products
from tensorkiln.schedule.formulas import Load, Lookup, postorder
from tensorkiln.schedule.heads import Attend, MergeSplits
from tensorkiln.schedule.kernels import (
    Bands,
    Contraction,
    Ensemble,
    Kernel,
    Map,
    OperatorKernel,
    Pipeline,
    PlanarStencil,
    Stencil,
    Weights,
)
from tensorkiln.schedule.layout import CONTROL_OPERATORS, KERNEL_OPERATORS
from tensorkiln.schedule.phases import split_phases
from tensorkiln.schedule.pooling import separate_pools
from tensorkiln.schedule.preparation import prepare
from tensorkiln.schedule.rounds import Rounds
from tensorkiln.schedule.short_rows import transpose_short_rows
from tensorkiln.schedule.softmax_products import softmax_products
from tensorkiln.schedule.standalone import own_kernels


class CpuBackend:
    def __init__(
        self, target: Target | None = None, earlier_code: Callable[[], Iterable[bytes]] = tuple
    ) -> None:
        """`earlier_code` gives other programs' object code, whose functions may be reused."""
        self._target, self._earlier_code = with_cpu_name(target or chosen_target()), earlier_code

    def add_stages(self, engine: Engine, options: Options) -> None:
        target = self._target
        if options.precision == "bf16" and not target.has_bf16:
            raise UnsupportedError(
                f'precision="bf16" needs AVX-512 BF16 instructions, which {target.cpu} lacks'
            )
        activations = activation_type(target)
        engine.add_stage("attention")
        engine.add_pass("attention", fuse_attention, "fuse_attention")
        engine.add_pass("attention", softmax_products, "softmax_products")
        engine.add_pass("attention", remove_dead_code)
        engine.add_stage("pools", repeats=True)
        engine.add_pass("pools", separate_pools, "separate_pools")
        engine.add_stage("phases")
        engine.add_pass("phases", split_phases)
        engine.add_pass("phases", remove_dead_code)
        add_lowering(engine, native=(Quantize, Dequantize, Threefry, *own_kernels.kinds))
        engine.add_pass("encode", partial(choose_signs, dtype=activations), "choose_signs")
        engine.add_pass("encode", narrow_products(activations), "narrow_products")
        engine.add_stage("prepare")
        choose = partial(choose_convolutions, target=target, precision=options.precision)
        engine.add_pass("prepare", choose, "choose_convolutions")
        engine.add_pass("prepare", long_rows, "long_rows")
        engine.add_pass("prepare", prepare, "prepare")
        engine.add_pass("prepare", own_kernels, "own_kernels")
        add_optimisation(engine, "fold weights", decode=True)
        engine.add_stage("fit target")
        if options.precision == "int8":
            engine.add_pass("fit target", quantize_weights(target), "quantize_weights")
        engine.add_pass("fit target", operand_types(target, options.precision), "operand_types")
        engine.add_pass("fit target", avoid_subnormals, "avoid_subnormals")
        engine.add_pass("fit target", transpose_short_rows, "transpose_short_rows")
        add_optimisation(engine, "finish", decode=True)

    def build(self, graph: Graph, options: Options, progress: Progress) -> NativeRunner:
        outputs = {name: number for number, name in enumerate(graph.output_names)}
        inputs = {value.name: number for number, value in enumerate(graph.inputs)}
        plan = schedule(graph, aliases={outputs[new]: inputs[old] for new, old in options.aliases})
        graph.dismantle()
        module, launches = self.write_kernels(plan, progress)
        progress("making machine code", 0, 1)
        return NativeRunner(machine_code(plan, module, launches, self._earlier_code()), options)

    def write_kernels(
        self, plan: Schedule, progress: Progress
    ) -> tuple[Module, dict[Kernel, Launch]]:
        with Background() as background:  # the packed weights are complete only after this
            return self._written(plan, WeightPacker(background), progress)

    def _written(
        self, plan: Schedule, packer: WeightPacker, progress: Progress
    ) -> tuple[Module, dict[Kernel, Launch]]:
        module, launches = Module(self._target), {}
        templates: dict[Hashable, Template | None] = {}
        kernels = [step for step in plan.steps if isinstance(step, Kernel)]
        # Lookups come last, since their tables may be among the weights that others pack.
        lookups = {kernel: _table_loads(kernel) for kernel in kernels}
        for number, kernel in enumerate(sorted(kernels, key=lambda it: bool(lookups[it]))):
            progress("writing kernels", number, len(kernels))
            for load in lookups[kernel]:
                packer.redirect(load)
            signature = Signature(kernel, self._choices)
            if template := templates.get(signature.key):
                launches[kernel] = template.launch_for(signature)
            else:
                routine = Routine(module)
                launches[kernel] = _write(routine, packer, kernel)
                templates[signature.key] = Template.of(launches[kernel], routine, signature)
            if isinstance(kernel, Contraction):
                kernel.release_blocks()
        return module, {kernel: launches[kernel] for kernel in kernels}

    def _choices(self, kernel: Contraction) -> Hashable:
        if kernel.blocks or not isinstance(kernel.right, Weights):
            return None
        return microkernel_for(self._target, kernel), best_transform(kernel, self._target)


def _table_loads(kernel: Kernel) -> list[Load]:
    """The loads of constants in a kernel that takes indices from data."""
    nodes = postorder([kernel.body]) if isinstance(kernel, Map) else []
    if not any(isinstance(it, Lookup) for it in nodes):
        return []
    return [it for it in nodes if isinstance(it, Load) and it.buffer.data is not None]


def machine_code(
    plan: Schedule, module: Module, launches: Mapping[Kernel, Launch], earlier: Iterable[bytes] = ()
) -> MachineCode:
    objects = object_code(module, earlier), interpreter_code(module.target)
    return MachineCode(assemble(plan, launches), *objects, module.target)


def numpy_operators() -> set[type[Op]]:
    """The primitives that have no kernel, and so run in NumPy."""
    native = (*KERNEL_OPERATORS, *CONTROL_OPERATORS, Strings, IndexOf)
    replaced = set(own_kernels.kinds) - {TreeEnsemble}  # which needs constant tables
    primitives = (kind for kind in OPERATORS.values() if kind.decompose is Op.decompose)
    return {kind for kind in primitives if not issubclass(kind, native)} - replaced


def _write(routine: Routine, packer: WeightPacker, kernel: Kernel) -> Launch:
    """The large packages that many models have no use for are imported only when needed."""
    match kernel:
        case Map():
            return write_map(routine, kernel)
        case Stencil():
            return write_depthwise(routine, kernel)
        case PlanarStencil():
            return write_planar(routine, kernel)
        case Bands():
            return write_bands(routine, packer, kernel)
        case Ensemble():
            from tensorkiln.backends.cpu.trees.tasks import write_ensemble

            return write_ensemble(routine, kernel)
        case OperatorKernel():
            from tensorkiln.backends.cpu.standalone.writers import write_operator

            return write_operator(routine, kernel)
        case Attend():
            from tensorkiln.backends.cpu.attention.tasks import write_attention

            return write_attention(routine, kernel)
        case MergeSplits():
            from tensorkiln.backends.cpu.attention.tasks import write_merge

            return write_merge(routine, kernel)
        case Rounds():
            return write_rounds(routine, kernel)
        case Pipeline():
            return write_pipeline(routine, packer, kernel)
    assert isinstance(kernel, Contraction)
    if transform := best_transform(kernel, routine.target):
        return write_winograd(routine, packer, kernel, transform)
    return write_gemm(routine, packer, kernel)
