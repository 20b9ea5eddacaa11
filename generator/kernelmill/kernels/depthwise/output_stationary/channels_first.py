"""The schedules for channels-first images: vectorized over the width, tiled over the height.

The first and the last vector of a row start with the taps that overlap the padding. For those taps
they load from a position clamped to the row, and then shift the accumulators by one tap, which
takes fewer shuffles than shifting every input vector.
"""

from dataclasses import dataclass
from functools import cached_property
from math import prod

from kernelmill.ir.view import Operand
from kernelmill.kernels.common.geometry import WIDTH_AXIS
from kernelmill.kernels.common.prefetch import CACHE_LINE_BYTES
from kernelmill.kernels.depthwise.output_stationary.kernel import DepthwiseConv
from kernelmill.kernels.depthwise.output_stationary.lowering import ChannelsFirstLowering
from kernelmill.tuning.schedule import Schedule


@dataclass(frozen=True)
class ChannelsFirstDepthwise(DepthwiseConv):
    template = "depthwise/output_stationary/channels_first.c.j2"
    vector_axis = WIDTH_AXIS

    @property
    def schedule(self) -> Schedule:
        return Schedule("depthwise").with_parameters(
            input_layout="channels_first", output_tile=(self.output_tile,)
        )

    @cached_property
    def lowering(self) -> ChannelsFirstLowering:
        return ChannelsFirstLowering(self)

    @property
    def unpadded_outputs(self) -> range:
        """The outputs of a row whose loads lie within the input row."""
        return self.dimensions[2].get_unpadded_outputs(self.x.view.shape[WIDTH_AXIS])

    @property
    def interior_vector_starts(self) -> range:
        """The `w` of each vector between the border vectors. The kernel moves the last one left
        if it would end after `unpadded_outputs`."""
        vector_length, output_width = self.target.vector_length, self.dimensions[2].output_size
        start = vector_length if self.unpadded_outputs.start > 0 else 0
        stop = output_width - (vector_length if self.unpadded_outputs.stop < output_width else 0)
        return range(start, stop, vector_length)

    @property
    def is_valid(self) -> bool:
        """Only a row's first and last vector may read padding: on one side, and in whole taps."""
        width, vector_length = self.dimensions[2], self.target.vector_length
        padding_after = (
            width.get_input_extent(width.output_size)
            - width.padding_before
            - self.x.view.shape[WIDTH_AXIS]
        )
        paddings = max(width.padding_before, 0), max(padding_after, 0)
        return (
            all(padding % width.dilation == 0 for padding in paddings)
            and max(paddings) < min(width.effective_kernel_size, vector_length)
            and width.output_size >= vector_length + max(paddings)
            and (len(self.unpadded_outputs) >= vector_length or not self.interior_vector_starts)
        )

    def get_prefetch_offsets(self, operand: Operand) -> list[int]:
        """Together, the tiles of one task prefetch the rows of the next task sequentially."""
        if not self.uses_prefetch:
            return []
        (depth, plane_bytes), (height, row_bytes), (width, pixel_bytes) = self._get_spatial_axes(
            operand
        )
        row_count = self.output_tile * height.stride
        first_row = (
            row_count * self.tiled_dimension.dilation
            + height.effective_kernel_size
            - height.padding_before
        )
        start = (depth.effective_kernel_size - 1) * plane_bytes + first_row * row_bytes
        tile_bytes = row_count * self.target.vector_length * width.stride * pixel_bytes
        return list(range(start, start + tile_bytes, CACHE_LINE_BYTES))

    @property
    def task_count(self) -> int:
        return prod(self.y.view.shape[:3]) * self.tile_count


@dataclass(frozen=True)
class StridedDepthwise(ChannelsFirstDepthwise):
    """For stride 2 along the width, where adjacent taps deinterleave the same pair of vectors.

    It unrolls the taps along the width too, so all weights of a plane must fit in registers.
    """

    template = "depthwise/output_stationary/strided.c.j2"

    @property
    def unpadded_outputs(self) -> range:
        """A vector pair extends one pixel beyond the window."""
        return self.dimensions[2].get_unpadded_outputs(self.x.view.shape[WIDTH_AXIS] - 1)

    @property
    def is_valid(self) -> bool:
        _, height, width = self.dimensions
        vector_length, unpadded = self.target.vector_length, self.unpadded_outputs
        return (
            height.kernel_size * width.kernel_size + self.output_tile <= self.target.register_count
            and len(self.tap_groups) == 1
            and min(width.output_size, self.x.view.shape[WIDTH_AXIS]) >= vector_length
            and max(unpadded.start, width.output_size - unpadded.stop) <= vector_length
            and (len(unpadded) >= vector_length or not self.interior_vector_starts)
            and width.dilation == 1
        )
