"""Group statistics: kernels that compute each tile's moments in parallel, and merge them."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from kernelmill.ir.index_expr import Index, make_variables
from kernelmill.ir.program import Kernel
from kernelmill.ir.tensor import C0, Layout, Shape, TensorType, ceil_div, round_up
from kernelmill.ir.view import AccessPattern, InputOperand, OutputOperand, View
from kernelmill.kernels.common.cost import estimate_memory_cycles
from kernelmill.kernels.dense_copy import copy_to_layout
from kernelmill.kernels.norm.lowering import ChannelMomentsLowering
from kernelmill.targets.target import Target

CHAINS = 4  # independent accumulator chains, which hide the latency of an addition
CHAIN_LENGTH = 256  # the maximum term count of an f32 accumulator, which bounds its rounding error
MOMENTS_FLOATS = 6  # sizeof(km_moments) / sizeof(float)
TILE_CYCLES = 100  # per tile and group: the pivot estimate and the arithmetic in double
PREFETCH_DISTANCE_BYTES = 8192  # what a bandwidth-bound loop reads during one memory latency

_MIN_TILE_PIXEL_COUNT = 256
_PREFERRED_TASK_COUNT = 16


def get_span_tile_size(target: Target) -> int:
    """The maximum element count of a contiguous tile: CHAIN_LENGTH terms in each lane and chain."""
    return CHAINS * CHAIN_LENGTH * target.vector_length


@dataclass(frozen=True)
class SpanMoments(Kernel):
    """For groups that are contiguous spans. A task is one tile of one group."""

    template = "norm/span_moments.c.j2"
    chain_count = CHAINS
    x: InputOperand  # (N, groups, 1, group size)
    partials: OutputOperand  # (N, groups, tiles, MOMENTS_FLOATS)
    eps: float
    tile_size: int

    @property
    def task_shape(self) -> list[Index]:
        return [self.x.view.get_extent(0), *self.partials.view.shape[1:3]]

    @property
    def summary(self) -> str:
        return f"moments of the rows of {self.x.view}, in tiles of {self.tile_size}"

    @property
    def cycles(self) -> float:
        return _estimate_cycles(self.target, self.x.view, self.partials.view)


@dataclass(frozen=True)
class ChannelMoments(Kernel):
    """Vectorized along the channels. A task is one spatial tile of all channels."""

    template = "norm/channel_moments.c.j2"
    chain_count = CHAINS
    x: InputOperand  # (N, C, slices, pixels)
    partials: OutputOperand  # (N, groups, tiles, MOMENTS_FLOATS)
    eps: float
    group_channels: int
    tile_shape: Shape  # (slices, pixels); several slices only if the tile has all their pixels
    summation_block: int  # the pixels accumulated in registers before a flush to scratch

    @property
    def channel_block(self) -> int:
        return min(C0, CHAINS * self.target.vector_length)

    @property
    def scratch_stride(self) -> int:
        return round_up(self.x.view.shape[1], self.channel_block)

    @property
    def scratch_floats(self) -> int:
        """Three rows: each channel's pivot, sum of deviations and sum of squared deviations."""
        return 3 * self.scratch_stride

    @property
    def prefetch_bytes(self) -> int:
        """The distance to a later summation block of the same channels."""
        x = self.x.view
        block_bytes = min(self.summation_block, 8) * x.strides[3] * x.dtype.size
        return max(block_bytes, PREFETCH_DISTANCE_BYTES)

    @property
    def task_shape(self) -> list[Index]:
        return [self.x.view.get_extent(0), self.partials.view.shape[2]]

    @cached_property
    def lowering(self) -> ChannelMomentsLowering:
        vector_length = self.target.vector_length
        vector_count = self.channel_block // vector_length
        return ChannelMomentsLowering(
            self.x.view, self.tile_shape, vector_length, vector_count, CHAINS, self.scratch_stride
        )

    @property
    def summary(self) -> str:
        tiles = f"tiles of {self.tile_shape[0]} x {self.tile_shape[1]} pixels"
        return f"moments of {self.x.view} in groups of {self.group_channels} channels, {tiles}"

    @property
    def cycles(self) -> float:
        return _estimate_cycles(self.target, self.x.view, self.partials.view)


@dataclass(frozen=True)
class MergeMoments(Kernel):
    """A task merges one group's tiles, and writes the operands of NORMALIZE for its channels."""

    template = "norm/merge_moments.c.j2"
    partials: InputOperand
    weight: InputOperand | None
    bias: InputOperand | None
    eps: float
    unit: OutputOperand
    offset: OutputOperand
    scale: OutputOperand
    shift: OutputOperand
    # The channel axis holds this many replicas of the channels, one per adjacent pixel. Each
    # replica has its own partial moments, and all replicas receive the same outputs.
    replica_count: int = 1

    @property
    def group_channels(self) -> int:
        return self.unit.view.shape[1] // self.partials.view.shape[1]

    @property
    def group_count(self) -> int:
        return self.partials.view.shape[1] // self.replica_count

    @property
    def replica_stride(self) -> int:
        """In `partials`, in units of km_moments."""
        return self.group_count * self.partials.view.shape[2]

    @property
    def task_shape(self) -> list[Index]:
        return [self.partials.view.get_extent(0), self.group_count]

    @property
    def output_indices(self) -> list[Index]:
        batch_index, channel, replica = make_variables("batch_index c replica")
        channel_count = self.group_count * self.group_channels
        return [batch_index, channel + replica * channel_count, *[0] * (self.unit.view.rank - 2)]

    @property
    def summary(self) -> str:
        tile_count = self.partials.view.shape[2] * self.replica_count
        groups = f"{self.group_count} groups of {tile_count} tiles"
        return f"merge the moments of {groups} -> {self.unit.view}"

    @property
    def cycles(self) -> float:
        return 2 * self.partials.view.size + 4 * self.unit.view.size


def create_partial_moments_kernels(
    target: Target, x: View, group_count: int, eps: float
) -> tuple[tuple[Kernel, ...], InputOperand]:
    """The kernels that compute the moments of each tile of `x`, and the operand that holds them."""

    def create_partials(tile_count: int) -> View:
        shape = (x.shape[0], group_count, tile_count, MOMENTS_FLOATS)
        return View.from_type(TensorType(shape, batched=x.batched), "moments of tiles")

    kernel: Kernel
    if is_dense_from(x, 1):
        group_size, tile_size = prod(x.shape[1:]) // group_count, get_span_tile_size(target)
        shape, strides = (x.shape[0], group_count, 1, group_size), (x.strides[0], group_size, 0, 1)
        spans = InputOperand(replace(x, shape=shape, strides=strides))
        partials = create_partials(ceil_div(group_size, tile_size))
        kernel = SpanMoments(target, spans, OutputOperand(partials), eps, tile_size)
    elif view := _reshape_to_slices(x):
        tile_shape, summation_block = _select_channel_tile(target, view)
        partials = create_partials(prod(map(ceil_div, view.shape[2:], tile_shape)))
        kernel = ChannelMoments(
            target,
            InputOperand(view),
            OutputOperand(partials),
            eps,
            view.shape[1] // group_count,
            tile_shape,
            summation_block,
        )
    else:
        copy_kernels, dense = copy_to_layout(target, x, Layout.PLAIN)
        kernels, operand = create_partial_moments_kernels(target, dense, group_count, eps)
        return copy_kernels + kernels, operand
    return (kernel,), InputOperand(partials)


def is_dense_from(x: View, axis: int) -> bool:
    """Whether the axes of `x` from `axis` on form a row-major array."""
    if x.block_stride and axis <= 1:
        return False
    return replace(x, shape=x.shape[axis:], strides=x.strides[axis:], block_stride=0).is_dense


def _reshape_to_slices(x: View) -> View | None:
    """`x` as (N, C, slices, pixels) with contiguous channels, or None if its strides prevent it."""
    for axis in range(2, x.rank - 1):
        if x.can_merge(axis, axis + 1):
            x = x.merge(axis, axis + 1)
    axes = [axis for axis in zip(x.shape[2:], x.strides[2:], strict=True) if axis[0] > 1]
    if x.get_access_pattern(1) is not AccessPattern.CONTIGUOUS or len(axes) > 2:
        return None
    shape, strides = zip(*[(1, 0)] * (2 - len(axes)), *axes, strict=True)
    return replace(x, shape=x.shape[:2] + shape, strides=x.strides[:2] + strides)


def _select_channel_tile(target: Target, x: View) -> tuple[Shape, int]:
    """The `tile_shape` and `summation_block` of `ChannelMoments`."""
    slice_count, slice_size = x.shape[2:]
    tile_size = slice_count * slice_size
    if target.is_hosted:
        tile_size = max(_MIN_TILE_PIXEL_COUNT, tile_size // _PREFERRED_TASK_COUNT)
    # With a large pixel stride, a longer block would cause conflict misses.
    summation_block = 8 if x.strides[3] > 4 * C0 else CHAIN_LENGTH
    max_block_count = CHAIN_LENGTH // 2  # per tile
    tile_size = min(round_up(tile_size, summation_block), max_block_count * summation_block)
    max_slice_count = max_block_count // ceil_div(slice_size, summation_block)
    tile_slice_count = max(1, min(tile_size // slice_size, max_slice_count, slice_count))
    return (tile_slice_count, min(tile_size, slice_size)), summation_block


def _estimate_cycles(target: Target, x: View, partials: View) -> float:
    arithmetic_cycles = 2 * x.size / target.vector_length / target.fmas_per_cycle
    tile_cycles = prod(partials.shape[:3]) * TILE_CYCLES
    return max(arithmetic_cycles, estimate_memory_cycles(target, x.nbytes)) + tile_cycles
