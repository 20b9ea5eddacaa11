"""The schedule that reads packed inputs: vectorized over channels, tiled over the width.

In a channels-last image with many channels, the pixel stride is so large that a window's pixels
conflict in a few L1 sets, and the weights of all channels exceed L1 too. So a task computes one
cache line of channels in a spatial tile, and packs each input row into a ring buffer just before
its first use.
"""

from dataclasses import dataclass
from functools import cached_property
from math import prod

from kernelmill.ir.tensor import Shape, balance_tile_size, ceil_div
from kernelmill.ir.view import Operand
from kernelmill.kernels.common.geometry import CHANNEL_AXIS, WIDTH_AXIS
from kernelmill.kernels.common.prefetch import CACHE_LINE_BYTES
from kernelmill.kernels.common.row_packing import RowPacker
from kernelmill.kernels.depthwise.output_stationary import cost
from kernelmill.kernels.depthwise.output_stationary.kernel import DepthwiseConv
from kernelmill.kernels.depthwise.output_stationary.lowering import PackedLowering
from kernelmill.tuning.schedule import Schedule

TASK_OUTPUT_HEIGHT, TASK_INPUT_WIDTH = 32, 64  # of the spatial tile, before balancing


@dataclass(frozen=True)
class PackedDepthwise(DepthwiseConv):
    template = "depthwise/output_stationary/packed.c.j2"
    vector_axis = CHANNEL_AXIS
    is_packed = True

    @property
    def schedule(self) -> Schedule:
        return Schedule("depthwise").with_parameters(
            input_layout="packed", output_tile=(self.output_tile, self.channel_tile)
        )

    @cached_property
    def lowering(self) -> PackedLowering:
        return PackedLowering(self)

    @property
    def channel_block(self) -> int:
        """The number of channels in a task."""
        return max(CACHE_LINE_BYTES // self.x.view.dtype.size, self.channel_tile)

    @cached_property
    def column_block(self) -> int:
        """The number of register tiles in a task, along the width."""
        width = self.tiled_dimension
        max_size = ceil_div(TASK_INPUT_WIDTH, self.output_tile * width.stride)
        return balance_tile_size(self.tile_count, max_size, width.dilation)

    @property
    def row_block(self) -> int:
        """The number of output rows in a task."""
        return balance_tile_size(self.dimensions[1].output_size, TASK_OUTPUT_HEIGHT)

    @cached_property
    def ring_shape(self) -> Shape:
        """The ring buffer's planes, rows, pixels and channels. Row indices wrap around."""
        depth, height, width = self.dimensions
        input_width = width.get_input_extent(self.column_block * self.output_tile)
        return (
            depth.kernel_size,
            min(height.effective_kernel_size, self.x.view.shape[3]),
            min(input_width, self.x.view.shape[WIDTH_AXIS]),
            self.channel_block,
        )

    @property
    def scratch_floats(self) -> int:
        return prod(self.ring_shape)

    @property
    def is_valid(self) -> bool:
        return 4 * self.scratch_floats <= self.target.l2_bytes // 2

    @cached_property
    def input_packer(self) -> RowPacker:
        block = self.channel_block
        return RowPacker(self.target, self.x, block, 1, block, is_channels_first=False)

    def get_prefetch_offsets(self, operand: Operand) -> list[int]:
        """For the same tile in the next row. Hardware prefetchers do not follow such strides."""
        if not self.uses_prefetch:
            return []
        (depth, plane_bytes), (height, row_bytes), (width, pixel_bytes) = self._get_spatial_axes(
            operand
        )
        return [
            (depth.effective_kernel_size - 1) * plane_bytes
            + (height.effective_kernel_size + row) * row_bytes
            + pixel * self.tiled_dimension.dilation * pixel_bytes
            for row in range(height.stride)
            for pixel in range(self.output_tile * width.stride)
        ]

    @property
    def task_count(self) -> int:
        batch_size, channel_count, depth, height, _ = self.y.view.shape
        tasks_per_plane = ceil_div(height, self.row_block) * ceil_div(
            self.tile_count, self.column_block
        )
        return batch_size * depth * tasks_per_plane * ceil_div(channel_count, self.channel_block)

    @cached_property
    def cycles(self) -> float:
        return cost.estimate_packed_cycles(self)
