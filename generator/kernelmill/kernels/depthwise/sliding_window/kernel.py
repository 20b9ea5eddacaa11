"""The sliding-window schedule that reads the input tensor directly.

With one FMA for each tap and output, there is usually too little arithmetic to amortize packing.
"""

from dataclasses import dataclass
from functools import cached_property

from kernelmill.ir.tensor import C0, Shape, ceil_div, round_up
from kernelmill.ir.view import InputOperand, Operand
from kernelmill.kernels.common.geometry import CHANNEL_AXIS, WIDTH_AXIS, ConvDimension, WindowKernel
from kernelmill.kernels.common.prefetch import CACHE_LINE_BYTES, has_cache_line_vectors
from kernelmill.kernels.depthwise.sliding_window import cost
from kernelmill.kernels.depthwise.sliding_window.lowering import StripLowering
from kernelmill.tuning.schedule import Schedule

UNROLLED_STRIP_LENGTHS = 2, 4


@dataclass(frozen=True)
class SlidingWindowDepthwise(WindowKernel):
    template = "depthwise/sliding_window/sliding_window.c.j2"
    reduction_op: str  # "fma"; for a pool, "add" or "max"
    is_channels_first: bool  # vectorized over the width
    strip_length: int  # outputs along `sliding_axis`
    strip_count: int  # strips computed together, along `cross_axis`

    @property
    def schedule(self) -> Schedule:
        tile_keyword = "height_tile" if self.is_channels_first else "width_tile"
        schedule = Schedule(
            "sliding_window", {"input_layout": self.input_layout, tile_keyword: self.strip_length}
        )
        if self.strip_count > 1:
            return schedule.with_parameters(row_tile=self.strip_count)
        return schedule

    @cached_property
    def lowering(self) -> StripLowering:
        return StripLowering(self)

    @property
    def input_layout(self) -> str:
        return "channels_first" if self.is_channels_first else "channels_last"

    @property
    def vector_axis(self) -> int:
        return WIDTH_AXIS if self.is_channels_first else CHANNEL_AXIS

    @property
    def sliding_axis(self) -> int:
        """An index into `dimensions`, as is `cross_axis`."""
        return 1 if self.is_channels_first else 2

    @property
    def cross_axis(self) -> int:
        return 3 - self.sliding_axis

    @property
    def sliding_dimension(self) -> ConvDimension:
        return self.dimensions[self.sliding_axis]

    @property
    def cross_dimension(self) -> ConvDimension:
        return self.dimensions[self.cross_axis]

    @property
    def live_accumulator_count(self) -> int:
        """The number of a strip's outputs whose windows overlap one step."""
        return ceil_div(self.sliding_dimension.kernel_size, self.sliding_dimension.stride)

    @property
    def is_unrolled(self) -> bool:
        """Whether the step loop is unrolled, which removes the terms of outputs outside the strip.

        A task then computes all channels of a few pixels, and reads channels-last rows in order.
        """
        return (
            self.strip_length <= max(UNROLLED_STRIP_LENGTHS)
            and self.sliding_dimension.dilation == 1
            and self.strip_count > 1
        )

    @property
    def has_row_in_registers(self) -> bool:
        """Whether a channels-first row is loaded once, and each tap is one shuffle of it.

        With stride 2 the row may span two vectors, if one lane remains for the padding value.
        """
        vector_length = self.target.vector_length
        uses_two_vectors = self.target.has_two_source_shuffle and self.dimensions[2].stride == 2
        max_width = 2 * vector_length - 1 if uses_two_vectors else vector_length
        return self.is_channels_first and self.x.view.shape[WIDTH_AXIS] <= max_width

    @cached_property
    def interior_task_starts(self) -> tuple[range, ...]:
        """The `h` and the `w` of the tasks that touch no border; empty if they are not specialized.

        In an unrolled strip, the bounds checks would take as long as the arithmetic.
        """
        if self.is_channels_first or not self.is_unrolled or not self.target.is_hosted:
            return ()
        starts = []
        tiles = self.strip_count, self.strip_length
        for dimension, input_size, tile in zip(
            self.dimensions[1:], self.x.view.shape[3:], tiles, strict=True
        ):
            first = round_up(ceil_div(dimension.padding_before, dimension.stride), tile)
            max_origin = input_size + dimension.padding_before - dimension.get_input_extent(tile)
            last = min(max_origin // dimension.stride, dimension.output_size - tile)
            starts.append(range(first, last + 1, tile))
        return tuple(starts) if all(starts) else ()

    @property
    def phase_count(self) -> int:
        """The number of new inputs that a step reads along `sliding_axis`."""
        return min(self.sliding_dimension.stride, self.sliding_dimension.kernel_size)

    def get_input_index(self, strip: int, cross_tap: int) -> int:
        """Identifies the input vector of `strip` for a tap on the cross axis. Channels-last strips
        share inputs: the index is the row, relative to the window origin."""
        if self.is_channels_first:
            return strip * self.cross_dimension.kernel_size + cross_tap
        return strip * self.cross_dimension.stride + cross_tap * self.cross_dimension.dilation

    @property
    def input_vector_count(self) -> int:
        """The number of distinct input vectors in one phase of a step."""
        strips, taps = range(self.strip_count), range(self.cross_dimension.kernel_size)
        return len({self.get_input_index(strip, tap) for strip in strips for tap in taps})

    @property
    def register_count(self) -> int:
        """For accumulators, live inputs and one temporary; excludes preloaded weights."""
        cross = self.cross_dimension
        inputs_per_strip = 1 if self.is_channels_first else max(cross.stride, cross.dilation)
        live_input_count = min(self.input_vector_count, self.strip_count * inputs_per_strip)
        return self.strip_count * self.live_accumulator_count + live_input_count + 1

    @property
    def has_weights_in_registers(self) -> bool:
        return self.register_count + self.geometry.tap_count <= self.target.register_count

    @property
    def channel_block(self) -> int:
        """The number of channels in a task."""
        return 1 if self.is_channels_first else self.geometry.contiguous_channel_count

    @property
    def task_shape(self) -> Shape:
        """The outputs of a task, along (n, c, d, h, w)."""
        if self.is_channels_first:
            return 1, 1, 1, self.strip_length, self.dimensions[2].output_size
        return 1, self.channel_block, 1, self.strip_count, self.strip_length

    def get_prefetch_offsets(self, operand: Operand) -> list[int]:
        """Byte offsets from a step's position to the cache lines that the next task uses first."""
        target, view = self.target, operand.view
        # If a channel vector is part of a cache line or of a pixel, each vector prefetches the same
        # line again. That is only profitable for tensors that exceed this thread's part of L3.
        is_bandwidth_bound = self.is_channels_first or (
            self.channel_block <= C0 and has_cache_line_vectors(target)
        )
        cache_bytes = target.l2_bytes // 2 if is_bandwidth_bound else target.l3_bytes // 3
        if not 0 < cache_bytes < self.nbytes:
            return []
        if self.is_channels_first and self.geometry.is_sparse:
            return []
        depth, height, width = (
            self.dimensions if isinstance(operand, InputOperand) else [ConvDimension(1)] * 3
        )
        if self.is_channels_first:
            rows = [min(height.get_input_extent(self.strip_length), view.shape[3])]
            vector_count = self.strip_count * height.stride * width.stride
        else:
            first_rows = range(
                height.get_input_extent(self.strip_count),
                height.get_input_extent(2 * self.strip_count),
                height.stride,
            )
            phases = range(min(height.stride, height.kernel_size))
            rows = [row + phase for row in first_rows for phase in phases]
            vector_count = min(width.stride, 2)
        plane_offset = (depth.effective_kernel_size - 1) * view.strides[2]
        byte_offsets = (
            (plane_offset + row * view.strides[3] + vector * target.vector_length) * view.dtype.size
            for row in rows
            for vector in range(vector_count)
        )
        return sorted({offset - offset % CACHE_LINE_BYTES for offset in byte_offsets})

    @cached_property
    def cycles(self) -> float:
        return cost.estimate_cycles(self)
