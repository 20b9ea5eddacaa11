"""The loop bounds, offsets and accumulators that microkernel.c.j2 prints."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from kernelmill.ir.index_expr import Index, IndexExpr, linearize_index, make_variable

if TYPE_CHECKING:
    from kernelmill.kernels.common.microkernel import Microkernel

ROW = make_variable("row")  # the M index of a register tile's first row


@dataclass(frozen=True)
class Accumulator:
    """Row `m` and column `n` of the register tile. It prints as its C variable."""

    m: int
    n: int
    index: int  # row-major, in the tile
    offset: int  # from the tile's start in the accumulator buffer

    def __str__(self) -> str:
        return f"s{self.m}{self.n}"


@dataclass(frozen=True)
class LoweredLoop:
    counter: IndexExpr
    start: Index
    stop: Index
    unroll_factor: int
    hides_stop: bool  # from the compiler, which would unroll the loop
    flushes_accumulators: bool


@dataclass(frozen=True)
class MicrokernelLowering:
    microkernel: "Microkernel"

    @cached_property
    def loops(self) -> list[LoweredLoop]:
        """Outermost first."""
        microkernel, flush = self.microkernel, self.microkernel.accumulator_flush
        bounds = (make_variable(f"loop_bounds[{i}]") for i in range(2 * len(microkernel.loops)))
        loops = []
        for level, loop in enumerate(microkernel.loops):
            start: Index = next(bounds) if loop.has_dynamic_bounds else 0
            stop: Index = next(bounds) if loop.has_dynamic_bounds else loop.trip_count
            if level == 0 and not microkernel.has_constant_trip_count:
                stop = make_variable("trip_count")
            is_unrolled = microkernel.unrolled_loops[level]
            loops.append(
                LoweredLoop(
                    make_variable(f"k{level}"),
                    start,
                    stop,
                    unroll_factor=loop.trip_count if is_unrolled else 1,
                    hides_stop=isinstance(stop, int) and stop != 1 and not is_unrolled,
                    flushes_accumulators=flush is not None and flush[0] == level,
                )
            )
        return loops

    @property
    def row_offsets(self) -> list[Index]:
        """Of each row pointer in `pixels`. With a constant row stride, there is only one."""
        row_stride = self.microkernel.row_stride
        if row_stride is not None and not self.microkernel.uses_offset_table:
            return [ROW * row_stride]
        count = self.microkernel.tile.mr if row_stride is None else 1
        return [make_variable(f"input_offsets[{ROW + m}]") for m in range(count)]

    def locate_input(self, m: int) -> tuple[int, Index]:
        """For row `m` of a step: the number of its row pointer, and the offset from there."""
        row_stride, offset = self.microkernel.row_stride, make_variable("input_offset")
        return (m, offset) if row_stride is None else (0, offset + m * row_stride)

    @property
    def input_offset(self) -> Index:
        """Of the step at the loops' counters."""
        offset: Index = 0
        for loop, lowered in zip(self.microkernel.loops, self.loops, strict=True):
            k = lowered.counter
            indices = (k // 2, k % 2) if loop.odd_offset else (k, 0)
            offset += linearize_index(indices, (loop.pixel_stride, loop.odd_offset))
        return offset

    @property
    def weight_offset(self) -> Index:
        strides = (loop.weight_stride for loop in self.microkernel.loops)
        return linearize_index((loop.counter for loop in self.loops), strides)

    @cached_property
    def rows(self) -> list[list[Accumulator]]:
        tile = self.microkernel.tile
        m_stride, n_stride = self.microkernel.accumulator_strides
        return [
            [
                Accumulator(m, n, m * tile.nr + n, m * m_stride + n * n_stride)
                for n in range(tile.nr)
            ]
            for m in range(tile.mr)
        ]

    @property
    def accumulators(self) -> list[Accumulator]:
        return [accumulator for row in self.rows for accumulator in row]

    @property
    def results(self) -> list[Accumulator]:
        """The accumulators that hold outputs after the lane reduction."""
        count = self.microkernel.tile.result_vector_count
        return [accumulator for row in self.rows for accumulator in row[:count]]

    @property
    def pairwise_additions(self) -> list[list[tuple[Accumulator, Accumulator, Accumulator]]]:
        """For each step and row of the lane reduction: its results, each with its two operands."""
        return [
            [(row[n // 2], row[n], row[min(n + 1, width - 1)]) for n in range(0, width, 2)]
            for width in self.microkernel.tile.lane_reduction_widths
            for row in self.rows
        ]
