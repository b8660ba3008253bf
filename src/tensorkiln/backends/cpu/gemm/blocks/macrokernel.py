"""The loops around the microkernels for block-quantised weights."""

from __future__ import annotations

from tensorkiln.backends.cpu.gemm.blocks.layout import Layout
from tensorkiln.backends.cpu.gemm.blocks.microkernel import BlockMicrokernelWriter
from tensorkiln.backends.cpu.gemm.blocks.packing import write_decoder, write_row_packer
from tensorkiln.backends.cpu.gemm.instructions import block_instruction_for, instruction_for
from tensorkiln.backends.cpu.gemm.macrokernel import Macrokernel
from tensorkiln.backends.cpu.gemm.microkernel import (
    MAX_VECTORS,
    KBlock,
    Microkernel,
    Prefetcher,
    Tile,
)
from tensorkiln.backends.cpu.gemm.packing import WeightPacker
from tensorkiln.backends.cpu.llvm import PTR, Val
from tensorkiln.backends.cpu.points import Point
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.graph import Size, sizes
from tensorkiln.operators.packed_codes import WORD
from tensorkiln.schedule.kernels import Contraction, Weights
from tensorkiln.tensor.dtypes import DType

_BYTES_PER_CYCLE = 4  # from memory: models are quantised because they are too large for the caches


class BlockMacrokernel(Macrokernel):
    def __init__(self, routine: Routine, packer: WeightPacker, kernel: Contraction) -> None:
        assert isinstance(kernel.right, Weights)
        assert kernel.blocks is not None
        (encoding, activation_block, parameters), target = kernel.blocks, routine.target
        if activation_block:
            instruction = block_instruction_for(target, encoding.highest, encoding.short_sums)
        else:
            instruction = instruction_for(target, DType.float32, DType.float32)
        columns = kernel.column.limit
        # Each vector's scale and minimum take registers too.
        widest = 2 if encoding.has_minimums else MAX_VECTORS
        micro = Microkernel.choose(
            target, instruction, columns, by_blocks=activation_block > 0, max_vectors=widest
        )
        types = tuple(DType.of(it.dtype) for it in parameters)
        self._layout = Layout(micro, encoding, activation_block, types)
        super().__init__(routine, packer, kernel, micro, self._layout.group // micro.kr)
        self.work = sizes.maximum(self.work, kernel.right.nbytes // _BYTES_PER_CYCLE)
        self.packs_a = activation_block > 0
        self._planes = [self.packed(kernel.right.array, WORD)]
        self._planes += [self.packed(it, 1) for it in parameters]

    def _indirection_buffer(self, point: Point, first: Val, end: Val, max_tiles: Size) -> Val:
        buffer = super()._indirection_buffer(point, first, end, max_tiles)
        f, layout, size = self._f, self._layout, self._routine.size
        if not layout.activation_block:
            return buffer
        depth = self._kernel.inner.limit
        row_bytes = depth // layout.group * layout.record_bytes
        rows = self._routine.scratch(max_tiles * self.micro.mr * row_bytes)
        name = f.module.helper("pack_row", lambda: write_row_packer(f.module, layout), layout)
        with f.loop(0, end - first) as row:
            pointer, packed = buffer.offset(PTR, row), rows + row * size(row_bytes)
            f.invoke(name, f.load(PTR, pointer), size(depth), packed)
            f.store(packed, pointer)
        return buffer

    def _panel_block(self, point: Point, panel: Val, block: KBlock) -> Val:
        f, layout = self._f, self._layout
        if layout.activation_block:
            return self._panel(panel)[0]
        floats = self._packing_buffer(self._block_steps)
        name = f.module.helper("decode_panel", lambda: write_decoder(f.module, layout), layout)
        with f.when(self._decodes_panels):
            f.invoke(name, block.first_step, block.steps, floats, *self._panel(panel))
        return floats

    def _multiply(self, tile: Tile, block: KBlock, panel: Val, b: Val) -> None:
        if self._layout.activation_block:
            self._multiply_packed(tile, block, panel)
            return
        with self._f.when(self._decodes_panels):
            super()._multiply(tile, block, panel, b)
        with self._f.when(~self._decodes_panels):
            self._multiply_packed(tile, block, panel)

    @property
    def _decodes_panels(self) -> Val:
        """The rows are the whole product's, so results do not depend on its division into tasks.

        Minimums would need the sums of A, which only rounding it provides.
        """
        few = 0 if self._layout.encoding.has_minimums else self.micro.mr
        return self._routine.size(self._kernel.row.limit) > few

    def _panel(self, panel: Val) -> list[Val]:
        address, size = self._routine.address, self._routine.size
        return [
            address(it) + panel * size(it.buffer.type.nbytes // self.panels) for it in self._planes
        ]

    def _multiply_packed(self, tile: Tile, block: KBlock, panel: Val) -> None:
        f, layout, micro = self._f, self._layout, self.micro
        first, count = block.first_step * micro.kr, block.steps * micro.kr
        planes, run = self._panel(panel), layout.encoding.run
        start = planes[0] + first // run * layout.run_bytes
        ahead = Prefetcher.plan(start, count // run, layout.run_bytes, tile)
        for vectors in micro.widths(tile.n):
            writer = BlockMicrokernelWriter(f.module, layout, vectors)
            name = f.module.helper("block_tile", writer.write, (layout, vectors))
            f.invoke(name, tile.m, tile.a, first, count, tile.acc, first > 0, *ahead, *planes)
