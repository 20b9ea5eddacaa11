"""The schedule of an indirect convolution.

The reduction is tap-major, so for each tap a register tile points each of its rows at a pixel or at
zeros, and skips a tap that is padding for all rows. The offset table groups a spatial tile's pixels
by border case, so that the rows of a register tile tend to have the same padding. A task computes
one spatial tile for one panel of weights.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import prod

from kernelmill.ir.tensor import DType, Shape, ceil_div, round_up
from kernelmill.ir.view import InputOperand, get_row_major_strides
from kernelmill.kernels.common.geometry import CHANNEL_AXIS, ConvDimension, WindowKernel
from kernelmill.kernels.common.microkernel import (
    Microkernel,
    ReductionLoop,
    RegisterTile,
    get_unroll_factor,
)
from kernelmill.kernels.common.prefetch import (
    CACHE_LINE_BYTES,
    PrefetchRegion,
    PrefetchSchedule,
    get_prefetch_regions,
)
from kernelmill.kernels.common.row_packing import (
    RowPacker,
    allocate_scratch,
    count_merged_axes,
    split_rows,
)
from kernelmill.kernels.gemm.indirect import cost
from kernelmill.tuning.schedule import Schedule

MAX_KERNEL_SIZE = 10  # each tap of each axis has a bit in a 32-bit mask
MAX_PREFETCH_COUNT = 32  # cache lines


def is_readable(x: InputOperand) -> bool:
    """Whether the micro-kernel can read `x` without packing."""
    view = x.view
    is_channels_last = view.strides[CHANNEL_AXIS] == 1 and not view.block_stride
    return is_channels_last and view.dtype is DType.F32 and not x.is_fused


@dataclass(frozen=True)
class IndirectConv(WindowKernel):
    template = "gemm/indirect.c.j2"
    bits_per_axis = MAX_KERNEL_SIZE
    tile: RegisterTile
    spatial_tile: Shape  # along n, d, h and w
    k_block: int  # the input channels of one micro-kernel call

    @property
    def schedule(self) -> Schedule:
        return self.tile.create_schedule("indirect").with_parameters(
            spatial_tile=self.spatial_tile, k_block=self.k_block
        )

    @property
    def axes(self) -> tuple[tuple[ConvDimension, int], ...]:
        """For each axis of a spatial tile: its convolution parameters and its input size."""
        batch, _, *size = self.x.view.shape
        return tuple(zip((ConvDimension(batch), *self.dimensions), (batch, *size), strict=True))

    @property
    def spatial_tile_counts(self) -> Shape:
        return tuple(
            ceil_div(dimension.output_size, extent)
            for (dimension, _), extent in zip(self.axes, self.spatial_tile, strict=True)
        )

    @property
    def panel_count(self) -> int:
        return ceil_div(self.geometry.output_channel_count, self.tile.channel_count)

    @property
    def grain_size(self) -> int:
        return (
            self.panel_count
            if self.packer and prod(self.spatial_tile_counts) * self.groups > 7
            else 1
        )

    # The inputs.

    @cached_property
    def packer(self) -> RowPacker | None:
        if is_readable(self.x):
            return None
        channel_count = self.geometry.input_channel_count
        stride = round_up(channel_count, self.target.vector_length)
        # Pads the stride so that the rows use all cache sets.
        stride += self.target.vector_length * (stride % 64 == 0)
        return RowPacker(self.target, self.x, channel_count, 1, stride, False, self.groups)

    @cached_property
    def input_tile(self) -> Shape:
        """The input extents of a spatial tile. A covered axis is packed whole, so rows merge."""
        pairs = zip(self.axes, self.spatial_tile, strict=True)
        return tuple(
            size
            if extent == dimension.output_size
            and dimension.get_input_extent(extent) + dimension.stride >= size
            else min(dimension.get_input_extent(extent), size)
            for (dimension, size), extent in pairs
        )

    @property
    def packed_input_floats(self) -> int:
        return prod(self.input_tile) * self.packer.pixel_stride if self.packer else 0

    @cached_property
    def input_strides(self) -> Shape:
        """Between the pixels that the micro-kernel reads, along each axis of a spatial tile."""
        if self.packer:
            return get_row_major_strides((*self.input_tile, self.packer.pixel_stride))[:-1]
        return self.x.view.strides[0], *self.x.view.strides[2:]

    @cached_property
    def taps(self) -> list[tuple[int, int]]:
        """For each tap: its input offset, and a mask with a bit for its index along each axis."""
        axes = enumerate(zip(self.dimensions, self.input_strides[1:], strict=True))
        axis_taps = (
            [
                (tap * dimension.dilation * stride, 1 << (axis * MAX_KERNEL_SIZE + tap))
                for tap in range(dimension.kernel_size)
            ]
            for axis, (dimension, stride) in axes
        )
        return [
            (sum(offset for offset, _ in tap), sum(bit for _, bit in tap))
            for tap in product(*axis_taps)
        ]

    @property
    def weight_strides(self) -> tuple[int, int]:
        """Between taps, and between input channels."""
        tile = self.tile
        if tile.reduces_lanes:
            return self.target.vector_length, self.geometry.tap_count * tile.output_channel_count
        return self.geometry.input_channel_count * tile.channel_count, tile.channel_count

    @property
    def _channel_loops(self) -> tuple[int, int]:
        """For one tap of a k block: the trip count, and the unroll factor."""
        step_count = self.k_block // self.tile.kr
        unroll_factor = get_unroll_factor(self.target, step_count)
        return step_count // unroll_factor, unroll_factor

    @cached_property
    def microkernel(self) -> Microkernel:
        assert self.weights
        tile, tap_count = self.tile, self.geometry.tap_count
        tap_stride, channel_stride = self.weight_strides
        trip_count, unroll_factor = self._channel_loops
        loops = (
            *[ReductionLoop(tap_count, 0, tap_stride)] * (tap_count > 1),
            ReductionLoop(
                trip_count, unroll_factor * tile.kr, unroll_factor * tile.kr * channel_stride
            ),
            ReductionLoop(unroll_factor, tile.kr, tile.kr * channel_stride),
        )
        return Microkernel(
            tile,
            loops,
            0,
            (0, 0),
            weight_dtype=self.weights.view.dtype,
            column_stride=tap_count if tile.reduces_lanes else 1,
            prefetch_schedule=self.prefetch_schedule,
            skips_padding=tap_count > 1,
        )

    # Prefetching.

    @cached_property
    def prefetch_regions(self) -> tuple[PrefetchRegion, ...]:
        """The input regions that would miss the caches. All groups are prefetched together, because
        they share cache lines."""
        return get_prefetch_regions(self.target, self.x, self.x.view.shape[CHANNEL_AXIS])

    @cached_property
    def prefetch_schedule(self) -> PrefetchSchedule | None:
        """Prefetches the inputs of the next spatial tile."""
        count, length = split_rows(self.input_tile, self.merged_axis_counts[0])
        call_count = (
            self.groups * self.panel_count * self.geometry.input_channel_count // self.k_block
        )
        trip_count = (
            self.geometry.tap_count if self.geometry.tap_count > 1 else self._channel_loops[0]
        )
        rows = [(region, count, length) for region in self.prefetch_regions]
        return PrefetchSchedule.from_regions(
            rows, call_count * self.m_count // self.tile.mr, trip_count
        )

    @property
    def weight_prefetch_offsets(self) -> range:
        """In bytes. At each tap, a tile prefetches part of that tap's next k block of weights."""
        assert self.weights
        if 2 * self.weights.view.nbytes <= self.target.l2_bytes or self.geometry.tap_count == 1:
            return range(0)
        tap_bytes = self.k_block * self.tile.channel_count * self.weights.view.dtype.size
        bytes_per_row = min(
            ceil_div(tap_bytes, self.m_count), MAX_PREFETCH_COUNT * CACHE_LINE_BYTES // self.tile.mr
        )
        return range(0, bytes_per_row * self.tile.mr, CACHE_LINE_BYTES)

    # The outputs.

    @cached_property
    def unpacker(self) -> RowPacker:
        channel_count = self.tile.channel_count
        stride = round_up(channel_count, self.target.vector_length)
        return RowPacker(self.target, self.y, channel_count, 1, stride, False, self.groups)

    @cached_property
    def merged_axis_counts(self) -> tuple[int, int]:
        """How many axes merge with the width: in the input, and in the output."""
        return count_merged_axes(self.x, self.input_tile[1:]), count_merged_axes(
            self.y, self.spatial_tile[1:]
        )

    @property
    def m_count(self) -> int:
        return round_up(prod(self.spatial_tile), self.tile.mr)

    @cached_property
    def scratch_offsets(self) -> dict[str, int]:
        row_count = (
            prod(self.spatial_tile) + (self.target.vector_length - 1) * self.unpacker.is_transposed
        )
        return allocate_scratch(
            self.target,
            packed_input=self.packed_input_floats,
            accumulators=row_count * self.unpacker.pixel_stride,
            queue=self.prefetch_schedule.scratch_floats if self.prefetch_schedule else 0,
            zeros=self.k_block,
            table=3 * self.m_count * self.target.pointer_bits // 32,
        )

    @property
    def scratch_floats(self) -> int:
        return self.scratch_offsets["end"]

    @cached_property
    def cycles(self) -> float:
        return cost.estimate_cycles(self)
