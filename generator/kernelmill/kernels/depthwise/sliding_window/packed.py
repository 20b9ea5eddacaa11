"""The schedule for channels-first images whose rows are too short to fill a vector.

A plane is contiguous, so it transposes to channels-last with few inactive lanes at any width. A
task computes one output plane for one vector of channels, from a ring buffer of transposed input
planes, and transposes the result back.
"""

from dataclasses import dataclass
from functools import cached_property

from kernelmill.ir.tensor import Shape, round_up
from kernelmill.ir.view import Operand
from kernelmill.kernels.common.geometry import WIDTH_AXIS
from kernelmill.kernels.common.row_packing import RowPacker, allocate_scratch
from kernelmill.kernels.depthwise.sliding_window import cost
from kernelmill.kernels.depthwise.sliding_window.kernel import SlidingWindowDepthwise
from kernelmill.kernels.depthwise.sliding_window.lowering import PackedStripLowering

MAX_UNROLLED_TERM_COUNT = 300  # of one strip, in one plane


@dataclass(frozen=True)
class PackedSlidingWindowDepthwise(SlidingWindowDepthwise):
    template = "depthwise/sliding_window/packed.c.j2"

    @cached_property
    def lowering(self) -> PackedStripLowering:
        return PackedStripLowering(self)

    @property
    def input_layout(self) -> str:
        return "packed"

    @property
    def is_unrolled(self) -> bool:
        _, height, width = self.dimensions
        step_count = self.strip_length + self.live_accumulator_count
        term_count = step_count * height.kernel_size * width.kernel_size
        return term_count <= MAX_UNROLLED_TERM_COUNT and width.dilation == 1

    @property
    def channel_block(self) -> int:
        return self.target.vector_length

    @property
    def task_shape(self) -> Shape:
        return 1, self.channel_block, 1, *self.y.view.shape[3:]

    @property
    def grain_size(self) -> int:
        """Consecutive output planes of a channel block reuse packed input planes."""
        depth = self.dimensions[0]
        return depth.output_size if depth.effective_kernel_size > depth.stride else 1

    @cached_property
    def input_packer(self) -> RowPacker:
        return self._create_plane_packer(self.x)

    @cached_property
    def output_unpacker(self) -> RowPacker:
        return self._create_plane_packer(self.y)

    def _create_plane_packer(self, operand: Operand) -> RowPacker:
        """Treats each plane of `operand` as one row."""
        merged = operand.map_views(lambda view: view.merge(3, WIDTH_AXIS))
        block = self.channel_block
        return RowPacker(self.target, merged, block, 1, block, is_channels_first=False)

    @property
    def padded_output_height(self) -> int:
        return round_up(self.cross_dimension.output_size, self.strip_count)

    @property
    def plane_pixel_count(self) -> int:
        """Of a packed input plane. It includes the padding rows, so rows need no bounds checks."""
        row_count = self.cross_dimension.get_input_extent(self.padded_output_height)
        return row_count * self.x.view.shape[WIDTH_AXIS]

    @property
    def ring_plane_count(self) -> int:
        return min(self.dimensions[0].effective_kernel_size, self.x.view.shape[2])

    @cached_property
    def scratch_offsets(self) -> dict[str, int]:
        input_pixel_count = self.ring_plane_count * self.plane_pixel_count
        output_pixel_count = round_up(
            self.padded_output_height * self.strip_length, self.target.vector_length
        )
        return allocate_scratch(
            self.target,
            inputs=input_pixel_count * self.channel_block,
            outputs=output_pixel_count * self.channel_block,
        )

    @property
    def scratch_floats(self) -> int:
        return self.scratch_offsets["end"]

    def get_prefetch_offsets(self, operand: Operand) -> list[int]:
        return []

    @cached_property
    def cycles(self) -> float:
        return cost.estimate_packed_cycles(self)
