"""The locality guard, which every Winograd kernel shares.

The transforms spread the rounding error of a tile's largest inputs, and any NaN or infinity, over
all of its outputs. A kernel finds the magnitude of a row of tiles as it packs them. The guard then
screens a few input rows that the windows share, which proves for ordinary data that every window
is large enough to tolerate that error. Where it does not, the guard compares each window with its
own tile, and computes the outputs that fail by direct convolution.
"""

from dataclasses import dataclass
from functools import cached_property
from math import prod

from kernelmill.ir.tensor import C0, Shape, balance_tile_size, ceil_div, round_up
from kernelmill.ir.view import View
from kernelmill.kernels.common.cost import estimate_operand_cycles
from kernelmill.kernels.common.geometry import CHANNEL_AXIS, Geometry
from kernelmill.kernels.common.microkernel import (
    MAX_MR,
    MAX_SUMMATION_LENGTH,
    Microkernel,
    ReductionLoop,
    RegisterTile,
    VectorizedAxis,
)
from kernelmill.kernels.common.row_packing import RowPacker, allocate_scratch
from kernelmill.kernels.winograd.axis_transform import pad_leading_dimension
from kernelmill.kernels.winograd.locality_lowering import GuardLowering
from kernelmill.targets.target import Target

SEGMENT_OUTPUT_COUNT = 256  # enough to fill register tiles, and few enough to stay in cache
MIN_CHANNEL_BLOCK, CHANNELS_FIRST_CHANNEL_BLOCK = 4, 8
MIN_SAMPLED_CHANNEL_COUNT = 8  # with fewer, a single pixel is too often near zero

# Fitted to the activations of pretrained ResNets on a photograph: for an error gain g, a fraction
# (FAILURE_SCALE * g) ** FAILURE_EXPONENT of the windows misses its threshold.
FAILURE_SCALE, FAILURE_EXPONENT = 1.2, 3.5
# Screening samples a few pixels of a window, so it fails at lower gains, especially with few
# channels.
SCREEN_SCALE, SCREEN_SCALE_CHANNELS, MAX_SCREEN_SCALE = 3, 50, 8
DIRECT_OVERHEAD = 1.2  # time of the direct fallback, relative to the FMA peak
MEASURE_CYCLES = 4  # per pixel and channel block, in addition to packing


def estimate_repair_cycles(
    target: Target, geometry: Geometry, tile_shape: Shape, error_gain: float
) -> float:
    """Returns the cycles that the guard adds to a layer on typical data, excluding screening."""
    if error_gain == 0:
        return 0
    scale = min(
        SCREEN_SCALE + SCREEN_SCALE_CHANNELS / geometry.input_channel_count, MAX_SCREEN_SCALE
    )
    measured_fraction, failed_fraction = (
        min(1, factor * error_gain) ** FAILURE_EXPONENT for factor in (scale, FAILURE_SCALE)
    )
    axes = zip(geometry.dimensions, tile_shape, strict=True)
    pixel_count = geometry.batch * prod(
        dimension.output_size * dimension.stride
        + dimension.output_size / n * (dimension.kernel_size - dimension.stride)
        for dimension, n in axes
    )
    channel_count = geometry.groups * round_up(geometry.input_channel_count, target.vector_length)
    packing_cycles = (
        estimate_operand_cycles(target, geometry.x, CHANNEL_AXIS) / target.vector_length
        + MEASURE_CYCLES / C0
    )
    direct_cycles = geometry.flops / 2 / target.vector_length / target.fmas_per_cycle
    return float(
        measured_fraction * pixel_count * channel_count * packing_cycles
        + failed_fraction * DIRECT_OVERHEAD * direct_cycles
    )


@dataclass(frozen=True)
class LocalityGuard:
    """Extents are in upsampled coordinates. Along the depth and the height, a tile's rows are
    `dilation` apart. Along the width, `dilation` tiles are interleaved."""

    target: Target
    geometry: Geometry
    weights: View  # packed: (groups, panels, input channels * taps, panel width)
    tile_shape: Shape  # of outputs
    max_width: int  # outputs in a row of tiles
    n_block: int  # output channels that one call repairs
    is_channels_first: bool  # whether the packed input is vectorized along the width

    def estimate_cycles(self, error_gain: float) -> float:
        return estimate_repair_cycles(self.target, self.geometry, self.tile_shape, error_gain)

    @cached_property
    def lowering(self) -> GuardLowering:
        return GuardLowering(self)

    @property
    def tile_width(self) -> int:
        """The output width of a group of interleaved tiles, which the guard treats as one tile."""
        return self.tile_shape[2] * self.geometry.dimensions[2].dilation

    @cached_property
    def segment_width(self) -> int:
        """The output width of a segment, which is the unit of repair."""
        max_segment_width = (
            SEGMENT_OUTPUT_COUNT // prod(self.tile_shape[:2]) if self.target.is_hosted else 1
        )
        return balance_tile_size(
            self.max_width, max(max_segment_width, self.tile_width), self.tile_width
        )

    @cached_property
    def input_shape(self) -> Shape:
        """The input extents of a segment."""
        *outer, width = self.geometry.dimensions
        extents = (
            (n - 1) * dimension.stride + dimension.kernel_size
            for n, dimension in zip(self.tile_shape, outer, strict=False)
        )
        return *extents, width.get_input_extent(self.segment_width)

    def _pad_row(self, pixel_count: int) -> int:
        """Packing and measuring may overrun a row by less than one vector."""
        return round_up(pixel_count + self.target.vector_length - 1, self.target.vector_length)

    @cached_property
    def magnitude_stride(self) -> int:
        return self._pad_row(self.input_shape[2])

    @cached_property
    def screened_pixel_count(self) -> int:
        """The capacity of a row that is screened."""
        return self._pad_row(self.geometry.dimensions[2].get_input_extent(self.max_width))

    @cached_property
    def channel_block(self) -> int:
        vector_length, channel_count = self.target.vector_length, self.geometry.input_channel_count
        if (
            channel_count > MAX_SUMMATION_LENGTH * MIN_CHANNEL_BLOCK
        ):  # each block adds one partial sum
            return round_up(ceil_div(channel_count, MAX_SUMMATION_LENGTH), C0)
        if self.is_channels_first:
            return min(channel_count, max(vector_length, CHANNELS_FIRST_CHANNEL_BLOCK))
        return min(
            C0 if self.target.is_hosted else max(MIN_CHANNEL_BLOCK, vector_length),
            round_up(channel_count, vector_length),
        )

    @cached_property
    def row_stride(self) -> int:
        """The row stride of the packed input."""
        if self.is_channels_first:
            return self.magnitude_stride
        pixel_count = round_up(self.input_shape[2], self.target.vector_length)
        return pad_leading_dimension(self.target, pixel_count * self.channel_block)

    @cached_property
    def input_packer(self) -> RowPacker:
        strides = 1, self.channel_block
        if self.is_channels_first:
            plane_floats = prod(self.input_shape[:2]) * self.row_stride
            strides = (
                pad_leading_dimension(self.target, max(plane_floats, self.screened_pixel_count)),
                1,
            )
        x, groups = self.geometry.x, self.geometry.groups
        return RowPacker(
            self.target, x, self.channel_block, *strides, self.is_channels_first, groups
        )

    @property
    def samples_pixels(self) -> bool:
        """Whether screening tries single pixels before rows, which takes a sixth of the loads."""
        has_channel_vectors = self.input_packer.axis == CHANNEL_AXIS and not self.is_channels_first
        is_dilated = self.geometry.dimensions[2].dilation > 1
        return (
            has_channel_vectors
            and self.geometry.input_channel_count >= MIN_SAMPLED_CHANNEL_COUNT
            and not is_dilated
        )

    @cached_property
    def tile(self) -> RegisterTile:
        """The fastest register tile whose `nr` divides a panel. Microcontrollers limit code
        size."""
        vector_count = self.weights.shape[3] // self.target.vector_length
        max_mr, max_nr = (MAX_MR, 4) if self.target.is_hosted else (1, 2)
        tiles = (
            RegisterTile(self.target, VectorizedAxis.OUTPUTS, mr, nr)
            for mr in range(1, max_mr + 1)
            for nr in range(1, max_nr + 1)
            if vector_count % nr == 0
        )
        fitting_tiles = (
            tile for tile in tiles if tile.register_count <= self.target.register_count
        )
        return min(fitting_tiles, key=lambda tile: tile.step_cycles / (tile.mr * tile.nr))

    @cached_property
    def microkernel(self) -> Microkernel:
        """Accumulates one input channel block for the outputs in an offset table."""
        depth, height, width = self.geometry.dimensions
        panel_width = self.weights.shape[3]
        packer = self.input_packer
        vector_length = self.target.vector_length
        plane_stride = self.input_shape[1] * self.row_stride
        tap_loops = (
            ReductionLoop(
                depth.kernel_size,
                plane_stride,
                height.kernel_size * width.kernel_size * panel_width,
            ),
            ReductionLoop(height.kernel_size, self.row_stride, width.kernel_size * panel_width),
            ReductionLoop(width.kernel_size, width.dilation * packer.pixel_stride, panel_width),
        )
        channel_loop = ReductionLoop(
            self.channel_block, packer.channel_stride, self.geometry.tap_count * panel_width
        )
        return Microkernel(
            self.tile,
            (channel_loop, *(loop for loop in tap_loops if loop.trip_count > 1)),
            row_stride=None,
            accumulator_strides=(self.tile.channel_count, vector_length),
            weight_dtype=self.weights.dtype,
            has_constant_trip_count=False,
            uses_offset_table=True,
            is_cold=True,
        )

    @property
    def output_capacity(self) -> int:
        """The entry count of a segment's tables, with padding for the last register tile."""
        return prod(self.tile_shape[:2]) * self.segment_width + MAX_MR * self.target.is_hosted

    def _count_packed_floats(self, channels_last_floats: int) -> int:
        """Returns the size of the packed input, given its size in the channels-last layout."""
        if not self.is_channels_first:
            return channels_last_floats
        return self.input_packer.channel_stride * round_up(
            self.channel_block, self.target.vector_length
        )

    @cached_property
    def screen_offsets(self) -> dict[str, int]:
        row_floats = self._count_packed_floats(self.screened_pixel_count * self.channel_block)
        return allocate_scratch(
            self.target, magnitudes=self.screened_pixel_count, packed=row_floats
        )

    @cached_property
    def repair_offsets(self) -> dict[str, int]:
        row_count, index_floats = prod(self.input_shape[:2]), self.target.pointer_bits // 32
        return allocate_scratch(
            self.target,
            input_offsets=self.output_capacity * index_floats,
            output_indices=self.output_capacity,
            magnitudes=(row_count + 3) * self.magnitude_stride,
            packed=self._count_packed_floats(row_count * self.row_stride),
            accumulators=self.output_capacity * round_up(self.n_block, self.weights.shape[3]),
        )

    @property
    def screen_floats(self) -> int:
        return self.screen_offsets["end"]

    @property
    def scratch_floats(self) -> int:
        return max(self.screen_floats, self.repair_offsets["end"])
