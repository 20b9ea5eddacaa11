"""Packs rows of pixels from a tensor of any layout into f32 scratch, and unpacks them."""

from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from math import prod

from kernelmill.ir.index_expr import Index, clamp_tile_extent, make_variables, min_index
from kernelmill.ir.tensor import C0, Shape, ceil_div, round_up
from kernelmill.ir.view import AccessPattern, InputOperand, Operand, View
from kernelmill.kernels.common.cost import CostEstimate, estimate_operand_cycles
from kernelmill.kernels.common.geometry import CHANNEL_AXIS, WIDTH_AXIS
from kernelmill.kernels.common.prefetch import CACHE_LINE_BYTES, get_footprint_bytes
from kernelmill.kernels.interleave import can_interleave
from kernelmill.targets.target import Target

# C variables of row_packing.c.j2.
_C, _K, _CHANNELS, _CHANNEL_BLOCK, _LANES = make_variables("c k channels channel_block KM_LANES")


@dataclass(frozen=True)
class RowPacker:
    """Copies a row of up to `channel_count` channels. One of the strides, in floats, is 1."""

    target: Target
    operand: Operand
    channel_count: int
    channel_stride: int
    pixel_stride: int
    is_channels_first: bool  # vectors in scratch lie along the width
    groups: int = 1  # a row's channels do not cross a group boundary

    @property
    def group_channel_count(self) -> int:
        return self.operand.view.shape[CHANNEL_AXIS] // self.groups

    @property
    def interleave_factor(self) -> int:
        """The channel count, if it is small enough to deinterleave with shuffles; else 0."""
        view = self.operand.view
        has_all_channels = (
            self.is_channels_first
            and self.groups == 1
            and self.channel_count >= view.shape[CHANNEL_AXIS]
        )
        is_channels_last = (
            view.strides[CHANNEL_AXIS] == 1 and view.shape[WIDTH_AXIS] > 1 and not view.block_stride
        )
        is_interleaved = (
            has_all_channels
            and is_channels_last
            and can_interleave(self.target, Operand(view), CHANNEL_AXIS, WIDTH_AXIS)
        )
        return view.shape[CHANNEL_AXIS] * is_interleaved

    @property
    def axis(self) -> int:
        """The vectorized axis of the tensor accesses or, with shuffles, of the fused expression."""
        packed_axis, other_axis = (
            (WIDTH_AXIS, CHANNEL_AXIS) if self.is_channels_first else (CHANNEL_AXIS, WIDTH_AXIS)
        )
        view = self.operand.view
        if self.interleave_factor:
            return WIDTH_AXIS
        if (
            self.is_channels_first
            and self.channel_count < self.target.vector_length // 2
            and isinstance(self.operand, InputOperand)
        ):
            return WIDTH_AXIS  # a transpose would move mostly padding
        if view.block_stride:
            return CHANNEL_AXIS
        is_other_contiguous = (
            view.inner_axis == other_axis
            and view.get_access_pattern(other_axis) is AccessPattern.CONTIGUOUS
        )
        return other_axis if is_other_contiguous and self.target.vector_length > 1 else packed_axis

    @property
    def is_transposed(self) -> bool:
        return (self.axis == WIDTH_AXIS) != self.is_channels_first

    @property
    def is_unrolled(self) -> bool:
        """Whether the code size allows unrolling a transpose tile's stores, with their epilogue."""
        return self.target.is_hosted and (
            isinstance(self.operand, InputOperand) or self.operand.expr.size <= 8
        )

    @property
    def prefetch_bytes(self) -> int:
        """The prefetch distance, or 0. A transpose tile reads one cache line from each of many
        planes, which is more streams than the hardware prefetcher tracks."""
        return 4 * CACHE_LINE_BYTES * (0 < self.target.l2_bytes < 2 * self.operand.view.nbytes)

    @property
    def has_full_vectors(self) -> bool:
        """Whether the channels always fill their vectors."""
        return (
            self.channel_count % self.target.vector_length
            == self.group_channel_count % self.target.vector_length
            == 0
        )

    @property
    def channel_block(self) -> int:
        """The channels that are copied for a pixel before the next, to follow memory order."""
        return min(C0, self.channel_count) if self.operand.view.block_stride else self.channel_count

    @property
    def strides(self) -> tuple[int, int]:
        return self.channel_stride, self.pixel_stride

    @property
    def channel_extent(self) -> Index:
        """The channel count of the row that starts at channel `c`."""
        start = _C if self.groups == 1 else _C % self.group_channel_count
        return clamp_tile_extent(self.group_channel_count, self.channel_count, start)

    @property
    def block_extent(self) -> Index:
        """The channel count of the block that starts at `channel_block`."""
        size = self.channel_block
        is_full = self.group_channel_count % size == self.channel_count % size == 0
        return size if is_full else min_index(size, _CHANNELS - _CHANNEL_BLOCK)

    def get_active_lane_count(self, is_in_block: bool = False) -> Index:
        """Of the vector at channel `k`, which is relative to `channel_block` if `is_in_block`."""
        if self.has_full_vectors:
            return self.target.vector_length
        return min_index(_LANES, _CHANNELS - (_CHANNEL_BLOCK if is_in_block else 0) - _K)

    def estimate_cycles(self, pixel_count: int, fuses_packing: bool = False) -> float:
        """Cycles for one row. With `fuses_packing`, another loop does the loads or stores, and only
        the fused expression counts."""
        vector_length = self.target.vector_length
        channel_vector_count = ceil_div(self.channel_count, vector_length) * pixel_count
        if fuses_packing:
            unfused_cycles = estimate_operand_cycles(
                self.target, Operand(self.operand.view), self.axis
            )
            return 5 + channel_vector_count * (
                estimate_operand_cycles(self.target, self.operand, self.axis) - unfused_cycles
            )
        if self.interleave_factor:
            vector_cycles = estimate_operand_cycles(self.target, self.operand, WIDTH_AXIS)
            # Without a two-source shuffle, each shuffle also needs a blend.
            shuffle_count = self.interleave_factor * (
                1 if self.target.has_two_source_shuffle else 2
            )
            vector_cycles += (shuffle_count - vector_length) / self.target.loads_per_cycle
            return (
                25 + self.interleave_factor * ceil_div(pixel_count, vector_length) * vector_cycles
            )
        width_vector_count = self.channel_count * ceil_div(pixel_count, vector_length)
        vector_count = width_vector_count if self.is_channels_first else channel_vector_count
        if self.is_transposed:
            vector_count = (
                ceil_div(self.channel_count, vector_length)
                * ceil_div(pixel_count, vector_length)
                * vector_length
            )
        loop_count = (
            self.channel_count
            if self.axis == WIDTH_AXIS
            else ceil_div(self.channel_count, self.channel_block)
        )
        vector_cycles = estimate_operand_cycles(
            self.target, self.operand, self.axis, self.is_transposed
        )
        return 25 + 5 * loop_count + vector_count * vector_cycles

    def add_memory_traffic(
        self, estimate: CostEstimate, pixel_count: int, overlap: float, is_prefetched: bool
    ) -> None:
        """For the whole tensor, in rows of `pixel_count` that cover it `overlap` times."""
        nbytes = estimate_traffic_bytes(self.operand, pixel_count, self.channel_count)
        working_set_bytes = 2 * sum(map(get_footprint_bytes, self.operand.views))
        estimate.add_memory_traffic(nbytes, working_set_bytes, is_prefetched)
        # Data that is prefetched or read again has left L1 by the time of its use.
        estimate.add_memory_traffic(
            nbytes * (max(overlap, 1) - 1 + is_prefetched),
            min(working_set_bytes, self.target.l2_bytes * 2),
        )


def count_merged_axes(operand: Operand, size: Shape) -> int:
    """How many of the height and depth axes of a tile of `size` merge with its width."""
    shape = operand.view.shape
    for merged_axis_count, axis in enumerate((3, 2)):
        is_full_extent = shape[WIDTH_AXIS] > 1 and size[axis - 1] == shape[axis + 1]
        if not (is_full_extent and all(view.can_merge(axis, WIDTH_AXIS) for view in operand.views)):
            return merged_axis_count
        operand = operand.map_views(partial(View.merge, outer=axis, inner=WIDTH_AXIS))
    return 2


def split_rows(size: Shape, merged_axis_count: int) -> tuple[int, int]:
    """The row count and the row length of a tile of `size`."""
    return prod(size[: -1 - merged_axis_count]), prod(size[-1 - merged_axis_count :])


def allocate_scratch(target: Target, **floats: int) -> dict[str, int]:
    """The offset of each named scratch region, and the total size as `end`, in floats."""
    sizes = (round_up(size, C0 if target.l1_bytes else 2) for size in floats.values())
    return dict(zip([*floats, "end"], accumulate(sizes, initial=0), strict=True))


def estimate_traffic_bytes(operand: Operand, pixel_count: int, channel_count: int) -> float:
    """The bytes of the views of `operand`, accessed in rows, with a penalty for short spans."""
    view = operand.view
    if view.inner_axis != CHANNEL_AXIS:
        span_length = pixel_count
    elif view.block_stride:
        span_length = pixel_count * C0
    else:
        span_length = (
            channel_count * pixel_count
            if channel_count >= view.shape[CHANNEL_AXIS]
            else channel_count
        )
    return sum(map(get_footprint_bytes, operand.views)) * (
        1 + 128 / max(span_length * view.dtype.size, 64)
    )
