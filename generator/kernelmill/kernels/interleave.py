"""Transposes with a few interleaved channels on one side: colors, coordinates, pixel shuffles."""

from dataclasses import dataclass

from kernelmill.ir.index_expr import (
    Index,
    clamp_index,
    clamp_tile_extent,
    make_variable,
)
from kernelmill.ir.program import Kernel
from kernelmill.ir.tensor import Shape, round_up
from kernelmill.ir.view import InputOperand, Operand, OutputOperand, View
from kernelmill.kernels.common.cost import estimate_memory_cycles, estimate_operand_cycles
from kernelmill.kernels.common.vector_access import (
    ACTIVE_LANE_COUNT,
    VectorAccess,
    make_index_variables,
    offset_indices,
    replace_indices,
)
from kernelmill.targets.target import Target

_TASK_ELEMENTS = 8192


@dataclass(frozen=True)
class InterleaveLowering:
    """One iteration loads, shuffles and stores `lanes` pixels of every channel."""

    origin: list[Index]
    pixel_count: Index  # of a task
    loads: list[VectorAccess]
    stores: list[VectorAccess]


@dataclass(frozen=True)
class Interleave(Kernel):
    """Shuffles one vector of each channel into as many interleaved vectors, or the reverse.

    An interleaved vector runs along `channel_axis`, and continues into the following pixels.
    """

    template = "interleave.c.j2"
    x: InputOperand
    y: OutputOperand
    channel_axis: int
    pixel_axis: int
    is_deinterleave: bool  # x is interleaved; otherwise y is
    axis_order: Shape  # outermost first

    @property
    def interleave_factor(self) -> int:
        return self.y.view.shape[self.channel_axis]

    @property
    def load_axis(self) -> int:
        return self.channel_axis if self.is_deinterleave else self.pixel_axis

    @property
    def store_axis(self) -> int:
        return self.pixel_axis if self.is_deinterleave else self.channel_axis

    @property
    def tile_shape(self) -> Shape:
        pixel_count = round_up(_TASK_ELEMENTS // self.interleave_factor, self.target.vector_length)
        extents = {self.channel_axis: self.interleave_factor, self.pixel_axis: pixel_count}
        return tuple(extents.get(axis, 1) for axis in range(self.y.view.rank))

    @property
    def lowering(self) -> InterleaveLowering:
        axis, vector_length = self.pixel_axis, self.target.vector_length
        origin = make_index_variables(self.y.view.rank)
        pixel = offset_indices(origin, {axis: make_variable("pixel")})

        def get_access(operand_name: str, view: View, vector_axis: int, index: int) -> VectorAccess:
            channel = index
            lane_count: Index = ACTIVE_LANE_COUNT
            if vector_axis == self.channel_axis:
                channel = index * vector_length
                lane_count = clamp_index(
                    lane_count * self.interleave_factor - channel, 0, vector_length
                )
            indices = replace_indices(pixel, {self.channel_axis: channel})
            return VectorAccess(operand_name, view, indices, lane_count)

        vectors = range(self.interleave_factor)
        return InterleaveLowering(
            origin,
            clamp_tile_extent(self.y.view.shape[axis], self.tile_shape[axis], origin[axis]),
            [get_access("x", self.x.view, self.load_axis, i) for i in vectors],
            [get_access("y", self.y.view, self.store_axis, i) for i in vectors],
        )

    @property
    def summary(self) -> str:
        verb = "deinterleave" if self.is_deinterleave else "interleave"
        return f"{verb} {self.interleave_factor} channels: {self.x.view} -> {self.y.view}"

    @property
    def cycles(self) -> float:
        load_cycles = estimate_operand_cycles(self.target, self.x, self.load_axis)
        store_cycles = estimate_operand_cycles(self.target, self.y, self.store_axis)
        vector_count = self.y.view.size / self.target.vector_length
        compute_cycles = vector_count * (load_cycles + store_cycles + self.interleave_factor) / 2
        return max(compute_cycles, estimate_memory_cycles(self.target, self.nbytes))


def can_interleave(target: Target, operand: Operand, channel_axis: int, pixel_axis: int) -> bool:
    """Whether `operand` interleaves channels that would fill at most half of a vector."""
    has_few_channels = 1 < operand.view.shape[channel_axis] <= target.vector_length // 2
    return has_few_channels and all(
        view.can_merge(pixel_axis, channel_axis) for view in operand.views
    )


def create_interleave_kernel(
    target: Target, x: InputOperand, y: OutputOperand, x_axis: int, y_axis: int, axis_order: Shape
) -> Interleave | None:
    """`x_axis` and `y_axis` are the contiguous axes. None if neither operand is interleaved."""
    if any(view.block_stride for view in x.views + y.views):
        return None
    if can_interleave(target, y, y_axis, x_axis):
        return Interleave(target, x, y, y_axis, x_axis, False, axis_order)
    if can_interleave(target, x, x_axis, y_axis):
        return Interleave(target, x, y, x_axis, y_axis, True, axis_order)
    return None
