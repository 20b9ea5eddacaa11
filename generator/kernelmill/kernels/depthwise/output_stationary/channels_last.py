"""The schedule that vectorizes over channels, for channels-last and blocked images.

Tiled along the height, it reads each channels-last row sequentially.
"""

from dataclasses import dataclass
from functools import cached_property

from kernelmill.ir.tensor import Shape, balance_tile_size, ceil_div
from kernelmill.ir.view import Operand
from kernelmill.kernels.common.geometry import CHANNEL_AXIS
from kernelmill.kernels.common.prefetch import CACHE_LINE_BYTES
from kernelmill.kernels.depthwise.output_stationary.kernel import DepthwiseConv
from kernelmill.kernels.depthwise.output_stationary.lowering import ChannelsLastLowering
from kernelmill.tuning.schedule import Schedule

PREFETCH_DISTANCE_BYTES = 2048


@dataclass(frozen=True)
class ChannelsLastDepthwise(DepthwiseConv):
    template = "depthwise/output_stationary/channels_last.c.j2"
    vector_axis = CHANNEL_AXIS

    @property
    def schedule(self) -> Schedule:
        return Schedule("depthwise").with_parameters(
            input_layout="channels_last",
            tiled_axis=("depth", "height", "width")[self.tiled_axis],
            output_tile=(self.output_tile, self.channel_tile),
        )

    @cached_property
    def lowering(self) -> ChannelsLastLowering:
        return ChannelsLastLowering(self)

    @property
    def channel_block(self) -> int:
        """The number of channels in a task."""
        return self.geometry.contiguous_channel_count

    @property
    def tile_grid(self) -> Shape:
        """The number of register tiles along the height (rows) and the width (columns)."""
        return tuple(
            self.tile_count if axis == self.tiled_axis else self.dimensions[axis].output_size
            for axis in (1, 2)
        )

    @cached_property
    def column_block(self) -> int:
        """The columns of `tile_grid` in a task. Inputs that later tasks reuse must stay in L2."""
        depth, height, width = self.dimensions
        row_count = self.input_tile if self.tiled_axis == 1 else height.kernel_size
        pixel_count = width.stride * (self.output_tile if self.tiled_axis == 2 else 1)
        pixel_bytes = self.channel_block * self.x.view.dtype.size
        column_bytes = depth.kernel_size * row_count * pixel_count * pixel_bytes
        return balance_tile_size(
            self.tile_grid[1], min(max(self.target.l2_bytes // 2 // column_bytes, 4), 32)
        )

    def get_prefetch_offsets(self, operand: Operand) -> list[int]:
        """For a later tile in the same row. Height tiles rely on the hardware prefetcher."""
        if self.tiled_axis == 1 or self.is_nonsequential or not self.uses_prefetch:
            return []
        (depth, plane_bytes), (height, row_bytes), (width, pixel_bytes) = self._get_spatial_axes(
            operand
        )
        tile_bytes = self.output_tile * width.stride * min(pixel_bytes, CACHE_LINE_BYTES)
        return [
            (depth.effective_kernel_size - 1) * plane_bytes
            + (height.effective_kernel_size - 1 - row) * row_bytes
            + PREFETCH_DISTANCE_BYTES
            + offset
            for row in range(min(height.stride, height.effective_kernel_size))
            for offset in range(0, tile_bytes, CACHE_LINE_BYTES)
        ]

    @property
    def task_count(self) -> int:
        batch_size, channel_count, depth = self.y.view.shape[:3]
        row_count, column_count = self.tile_grid
        tasks_per_plane = row_count * ceil_div(column_count, self.column_block)
        return batch_size * ceil_div(channel_count, self.channel_block) * depth * tasks_per_plane
