"""The index expressions of locality_guard.c.j2.

Variables are named after the C variables that are in scope where an expression is printed.
"""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING

from kernelmill.ir.index_expr import (
    Index,
    ceil_div_index,
    clamp_index,
    clamp_tile_extent,
    make_variable,
    make_variables,
    min_index,
)
from kernelmill.kernels.common.geometry import ConvDimension
from kernelmill.kernels.winograd.axis_transform import count_active_lanes

if TYPE_CHECKING:
    from kernelmill.kernels.winograd.locality import LocalityGuard

_GROUP, _WIDTH = make_variables("tiles.group tiles.width")
_C, _K, _W, _Z, _Y, _X = make_variables("c k w z y x")
_FIRST, _COUNT, _FIRST_CHANNEL = make_variables("first count first_channel")


@dataclass(frozen=True)
class GuardAxis:
    """One axis of `tiles`. An input index counts the inputs of `tiles`, including padding.

    Screening processes the outputs in groups whose windows all overlap.
    """

    dimension: ConvDimension
    index_name: str  # the C variable of an input index
    start: Index  # the coordinate of the first output
    output_count: Index

    def get_coordinate(self, input_index: Index) -> Index:
        """Returns the upsampled coordinate of an input."""
        dimension = self.dimension
        first_input = self.start * dimension.stride - dimension.padding_before
        return first_input + input_index * dimension.dilation

    def downsample(self, coordinate: Index) -> Index:
        """`coordinate` is at least -padding_before, so the dividend is not negative."""
        padding, factor = self.dimension.padding_before, self.dimension.upsample
        return (coordinate + padding * factor) // factor - padding

    @property
    def tensor_coordinate(self) -> Index:
        """Of the input at `index_name`."""
        return self.downsample(self.get_coordinate(make_variable(self.index_name)))

    @property
    def group_size(self) -> int:
        return (self.dimension.kernel_size - 1) // self.dimension.stride + 1

    @property
    def last_shared_index(self) -> Index:
        """The last input in all windows of the group that starts at output `first` of `count`."""
        return _FIRST * self.dimension.stride + self.dimension.kernel_size - 1

    @property
    def first_shared_index(self) -> Index:
        """The first input in all windows of that group, after any padding."""
        padding_count = ceil_div_index(-self.get_coordinate(0), self.dimension.dilation)
        last_output = min_index(_FIRST + self.group_size - 1, _COUNT - 1)
        last_index = make_variable(f"last_{self.index_name}")
        return clamp_index(padding_count, last_output * self.dimension.stride, last_index)


@dataclass(frozen=True)
class GuardLowering:
    guard: "LocalityGuard"

    @cached_property
    def axes(self) -> list[GuardAxis]:
        *outer_dimensions, width = self.guard.geometry.dimensions
        *outer_starts, width_start = make_variables("tiles.d tiles.h tiles.w")
        axes = []
        for axis, (dimension, start) in enumerate(zip(outer_dimensions, outer_starts, strict=True)):
            tile_size = self.guard.tile_shape[axis]
            remaining_count = ceil_div_index(dimension.output_size - start, dimension.dilation)
            # Interleaved tiles come in multiples of the dilation, so the last may be empty.
            is_always_full = dimension.output_size % (tile_size * dimension.dilation) == 0
            output_count = tile_size if is_always_full else min_index(tile_size, remaining_count)
            axes.append(GuardAxis(dimension, "zy"[axis], start, output_count))
        return [*axes, GuardAxis(width, "x", width_start, _WIDTH)]

    @property
    def window_count(self) -> Index:
        """The pixels from the first window's start to the last window's start, inclusive."""
        stride = self.guard.geometry.dimensions[2].stride
        return _WIDTH * stride + 1 - stride

    @property
    def input_width(self) -> Index:
        return self.window_count + self.guard.geometry.dimensions[2].effective_kernel_size - 1

    @property
    def input_row_count(self) -> int:
        """Of a segment, in all planes."""
        return prod(self.guard.input_shape[:2])

    # An input row has `count` upsampled pixels from the upsampled coordinate w.

    @property
    def tensor_start(self) -> Index:
        return self.axes[2].downsample(_W)

    @property
    def tensor_width(self) -> Index:
        width = self.axes[2]
        if width.dimension.upsample == 1:
            return _COUNT
        return width.downsample(_W + _COUNT - 1) - make_variable("start") + 1

    @property
    def upsample_source_offset(self) -> Index:
        """Of the packed pixel that is copied to pixel x."""
        pixel = self.axes[2].downsample(_W + _X) - make_variable("start")
        return pixel * self.guard.input_packer.pixel_stride

    @property
    def sampled_coordinate(self) -> Index:
        """Of the first pixel that a group of windows shares along the width."""
        width = self.axes[2]
        return width.downsample(width.get_coordinate(make_variable("first_x")))

    # The input channels from c, and the output channels from first_channel + k, of the group.

    @property
    def input_channel(self) -> Index:
        return _GROUP * self.guard.geometry.input_channel_count + _C

    @property
    def input_channel_count(self) -> Index:
        guard = self.guard
        return clamp_tile_extent(guard.geometry.input_channel_count, guard.channel_block, _C)

    @property
    def input_lane_count(self) -> Index:
        remaining_count = self.guard.geometry.input_channel_count - _C
        return count_active_lanes(self.guard.input_packer.has_full_vectors, remaining_count)

    @property
    def output_channel(self) -> Index:
        return _GROUP * self.guard.geometry.output_channel_count + _FIRST_CHANNEL + _K

    @property
    def output_channel_count(self) -> Index:
        guard = self.guard
        return clamp_tile_extent(guard.geometry.output_channel_count, guard.n_block, _FIRST_CHANNEL)

    @property
    def output_lane_count(self) -> Index:
        guard = self.guard
        is_always_full = guard.geometry.output_channel_count % guard.target.vector_length == 0
        return count_active_lanes(is_always_full, make_variable("channel_count") - _K)

    @property
    def weight_offset(self) -> Index:
        """In the packed weights."""
        panel_count, panel_depth, panel_width = self.guard.weights.shape[1:]
        panel = _GROUP * panel_count + (_FIRST_CHANNEL + _K) // panel_width
        channel_stride = self.guard.geometry.tap_count * panel_width
        return panel * (panel_depth * panel_width) + _C * channel_stride + _K % panel_width

    @property
    def tile_accumulators(self) -> Index:
        """The matrix of the register tile whose first channel is k."""
        return make_variable("accumulators") + _K * self.guard.output_capacity

    @property
    def accumulator_offset(self) -> Index:
        """Of the first output. Each register tile's channels are a separate matrix."""
        column = _K % self.guard.tile.channel_count
        return (_K - column) * self.guard.output_capacity + column

    # The output (z, y, x) of a segment.

    @property
    def segment_shape(self) -> tuple[int, int, int]:
        return self.guard.tile_shape[0], self.guard.tile_shape[1], self.guard.segment_width

    @property
    def output_index(self) -> Index:
        _, height, width = self.segment_shape
        return _Z * (height * width) + _Y * width + _X

    @property
    def window_row(self) -> Index:
        """The first input row of the output's window."""
        depth, height, _ = self.guard.geometry.dimensions
        return _Z * (depth.stride * self.guard.input_shape[1]) + _Y * height.stride

    @property
    def window_column(self) -> Index:
        return _X * self.guard.geometry.dimensions[2].stride

    @property
    def window_offset(self) -> Index:
        """In the packed input, where `row` is `window_row`."""
        row_offset = make_variable("row") * self.guard.row_stride
        return row_offset + self.window_column * self.guard.input_packer.pixel_stride

    @property
    def lane_output(self) -> Index:
        """The x of the output whose window starts at column `start + lane`."""
        start, lane = make_variables("start lane")
        return (start + lane) // self.guard.geometry.dimensions[2].stride
