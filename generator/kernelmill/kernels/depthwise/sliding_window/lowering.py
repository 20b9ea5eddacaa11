"""Lowers a sliding-window schedule to the indices and loop bounds that its template prints."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from kernelmill.ir.index_expr import (
    Index,
    divmod_unsigned,
    make_variable,
    make_variables,
    max_index,
    min_index,
)
from kernelmill.ir.tensor import ceil_div, round_up
from kernelmill.ir.view import Operand
from kernelmill.kernels.common.geometry import WIDTH_AXIS
from kernelmill.kernels.depthwise.indexing import (
    ChannelTail,
    TaskAxis,
    TaskGrid,
    VectorLoad,
    find_channel_tail,
    get_window_origin,
)

if TYPE_CHECKING:
    from kernelmill.kernels.depthwise.sliding_window.kernel import SlidingWindowDepthwise
    from kernelmill.kernels.depthwise.sliding_window.packed import PackedSlidingWindowDepthwise

# The templates' C variables. The positions are coordinates along the sliding axis.
N, C, D, H, W, D0, H0, KD, ID, KM_LANES = make_variables("n c d h w d0 h0 kd id KM_LANES")
OUTPUT_POSITION, INPUT_POSITION = make_variables("output_position input_position")


class Tap(NamedTuple):
    plane_index: int  # row-major, in (kh, kw)
    window_index: Index  # row-major, in (kd, kh, kw)
    weight_offset: Index


class CrossTap(NamedTuple):
    """The work of one tap on the cross axis: accumulator `i` of strip `s` adds the product of
    input `input_indices[s]` and the weight of `taps[i]`."""

    new_loads: dict[int, VectorLoad]  # by input index: those that no earlier CrossTap loaded
    input_indices: list[int]
    taps: list[Tap]


class Phase(NamedTuple):
    """The work for one of a step's new inputs along the sliding axis."""

    position: Index
    cross_taps: list[CrossTap]


class Store(NamedTuple):
    h: Index
    w: Index
    has_bounds_check: bool = False  # whether `h` can be past the last output row


class VectorStart(NamedTuple):
    """The `w` of a channels-first strip. At the border it moves left, to end within the row."""

    interior: Index
    clamped: Index


class RowPartition(NamedTuple):
    """The `w` of each group of channels-first strips. Only `interior` groups read no padding."""

    left: range
    interior: range
    right: range
    lane_count: int


@dataclass(frozen=True)
class StripLowering:
    kernel: "SlidingWindowDepthwise"

    @property
    def _task_order(self) -> str:
        """Long channels-last strips advance along the height first, to reuse input rows in L2."""
        if self.kernel.is_channels_first:
            return "ncdh"
        return "ncdhw" if self.kernel.is_unrolled else "ncdwh"

    @cached_property
    def tasks(self) -> TaskGrid:
        y, shape = self.kernel.y.view, self.kernel.task_shape
        axes = {name: TaskAxis(y.get_extent(i), shape[i]) for i, name in enumerate("ncdhw")}
        return TaskGrid(**{name: axes[name] for name in self._task_order})

    @property
    def channel_tail(self) -> ChannelTail | None:
        return find_channel_tail(self.kernel.y.view.shape[1], self.kernel.target.vector_length)

    @property
    def row_partition(self) -> RowPartition:
        kernel, width = self.kernel, self.kernel.dimensions[2]
        vector_length, input_width = kernel.target.vector_length, kernel.x.view.shape[WIDTH_AXIS]
        step = kernel.strip_count * vector_length
        start = round_up(ceil_div(width.padding_before + width.stride - 1, width.stride), step)
        stop = min(
            (input_width + width.padding_before - width.effective_kernel_size + 1) // width.stride,
            width.output_size,
        )
        interior = range(start, stop - step + 1, step)
        return RowPartition(
            left=range(0, min(start, width.output_size), step),
            interior=interior,
            right=range(start + step * len(interior), width.output_size, step),
            lane_count=min(width.output_size, vector_length),
        )

    @property
    def vector_starts(self) -> list[VectorStart]:
        kernel, vector_length = self.kernel, self.kernel.target.vector_length
        max_start = max(kernel.cross_dimension.output_size - vector_length, 0)
        starts = (W + strip * vector_length for strip in range(kernel.strip_count))
        return [VectorStart(start, min_index(start, max_start)) for start in starts]

    @property
    def row_lane_counts(self) -> tuple[int, int]:
        """The active lanes of the two vectors that hold a row, if `has_row_in_registers`."""
        input_width = self.kernel.x.view.shape[WIDTH_AXIS]
        low_count = min(input_width, self.kernel.target.vector_length)
        return low_count, input_width - low_count

    @property
    def uses_deinterleave(self) -> bool:
        kernel = self.kernel
        is_strided = kernel.is_channels_first and kernel.cross_dimension.stride == 2
        return is_strided and not kernel.has_row_in_registers

    @property
    def uses_weight_barrier(self) -> bool:
        """Whether a weight is forced into a register, so that the strips share one load."""
        return self.kernel.strip_count > 1 and not self.kernel.is_unrolled

    @property
    def channel_weight_offset(self) -> Index:
        """Of channel `c`. A panel has one vector per tap; a channels-first strip uses one lane."""
        kernel, vector_length = self.kernel, self.kernel.target.vector_length
        lane = C % vector_length if kernel.is_channels_first else 0
        return C // vector_length * (kernel.geometry.tap_count * vector_length) + lane

    @property
    def weight_offsets(self) -> range:
        """Of all taps, relative to `channel_weight_offset`."""
        vector_length = self.kernel.target.vector_length
        return range(0, self.kernel.geometry.tap_count * vector_length, vector_length)

    @property
    def depth_origin(self) -> Index:
        return get_window_origin(self.kernel.dimensions[0], D)

    @property
    def height_origin(self) -> Index:
        return get_window_origin(self.kernel.dimensions[1], H)

    @property
    def input_plane(self) -> Index:
        return D0 + KD * self.kernel.dimensions[0].dilation

    @property
    def strip_start(self) -> Index:
        return H if self.kernel.is_channels_first else W

    @property
    def first_output_stop(self) -> Index:
        """Each of the strip's first `dilation` outputs starts one interleaved sequence."""
        return self.strip_start + self.kernel.sliding_dimension.dilation

    @property
    def steps(self) -> range:
        """Of a full strip without dilation. The negative steps are the warm-up."""
        return range(1 - self.kernel.live_accumulator_count, self.kernel.strip_length)

    @property
    def output_position(self) -> Index:
        """The output that a step completes: that of the oldest accumulator."""
        first_output, step = make_variables("first_output step")
        return first_output + step * self.kernel.sliding_dimension.dilation

    @property
    def input_position(self) -> Index:
        """A step's first new input: the window origin of the newest accumulator."""
        dimension = self.kernel.sliding_dimension
        distance = (self.kernel.live_accumulator_count - 1) * dimension.dilation
        return get_window_origin(dimension, OUTPUT_POSITION) + distance * dimension.stride

    @property
    def phases(self) -> list[Phase]:
        return [self._lower_phase(phase) for phase in range(self.kernel.phase_count)]

    @property
    def stores(self) -> list[Store]:
        """One for each strip."""
        kernel, strips = self.kernel, range(self.kernel.strip_count)
        if kernel.is_channels_first:
            return [Store(OUTPUT_POSITION, _get_strip_w(strip)) for strip in strips]
        has_tail = kernel.cross_dimension.output_size % kernel.strip_count != 0
        return [Store(H + strip, OUTPUT_POSITION, has_tail and strip > 0) for strip in strips]

    @property
    def prefetches(self) -> list[tuple[str, Index]]:
        """The operand name and byte offset of each prefetch in a step.

        `progress` counts the output elements that the task has computed, so that its steps together
        prefetch the next task's rows sequentially.
        """
        kernel, (_, height, width) = self.kernel, self.kernel.dimensions
        input_base: list[Index]
        output_base: list[Index]
        if kernel.is_channels_first:
            step_size = kernel.strip_count * kernel.target.vector_length
            progress = W * kernel.strip_length + (OUTPUT_POSITION - H) * step_size
            input_base, output_base = [N, C, D0, H * height.stride, 0], [N, C, D, H, 0]
            inputs_per_output = height.stride * width.stride
        else:
            channel = C % kernel.channel_block
            progress = channel * kernel.strip_length + (OUTPUT_POSITION - W) * KM_LANES
            input_base = [N, C - channel, D0, H0, W * width.stride]
            output_base = [N, C - channel, D, H, W]
            inputs_per_output = width.stride

        def get_byte_offsets(operand: Operand, base: list[Index], scale: int) -> list[Index]:
            element_bytes = operand.view.dtype.size
            start = operand.view.get_offset(base) * element_bytes
            start += progress * (scale * element_bytes)
            return [start + offset for offset in kernel.get_prefetch_offsets(operand)]

        return [
            *(
                ("x", offset)
                for offset in get_byte_offsets(kernel.x, input_base, inputs_per_output)
            ),
            *(("y", offset) for offset in get_byte_offsets(kernel.y, output_base, 1)),
        ]

    def _lower_phase(self, phase: int) -> Phase:
        kernel, position = self.kernel, INPUT_POSITION + phase
        sliding, strips = kernel.sliding_dimension, range(kernel.strip_count)
        sliding_taps = range(phase, sliding.kernel_size, sliding.stride)
        loaded_indices: set[int] = set()
        cross_taps = []
        for cross_tap in range(kernel.cross_dimension.kernel_size):
            input_indices = [kernel.get_input_index(strip, cross_tap) for strip in strips]
            new_loads = {
                index: self._create_load(strip, cross_tap, position)
                for strip, index in enumerate(input_indices)
                if index not in loaded_indices
            }
            loaded_indices.update(input_indices)
            taps = [self._create_tap(sliding_tap, cross_tap) for sliding_tap in sliding_taps]
            cross_taps.append(CrossTap(new_loads, input_indices, taps))
        return Phase(position, cross_taps)

    def _create_load(self, strip: int, cross_tap: int, position: Index) -> VectorLoad:
        kernel, width = self.kernel, self.kernel.dimensions[2]
        if not kernel.is_channels_first:
            return VectorLoad(H0 + kernel.get_input_index(strip, cross_tap), position)
        w_offset = cross_tap * width.dilation - width.padding_before
        return VectorLoad(position, _get_strip_w(strip) * width.stride, w_offset)

    def _create_tap(self, sliding_tap: int, cross_tap: int) -> Tap:
        kernel, (depth, height, width) = self.kernel, self.kernel.dimensions
        kh, kw = (sliding_tap, cross_tap) if kernel.is_channels_first else (cross_tap, sliding_tap)
        kd = KD if depth.kernel_size > 1 else 0
        plane_index = kh * width.kernel_size + kw
        window_index = kd * (height.kernel_size * width.kernel_size) + plane_index
        return Tap(plane_index, window_index, window_index * kernel.target.vector_length)


def _get_strip_w(strip: int) -> Index:
    """The variable that holds the VectorStart of a channels-first strip."""
    return make_variable(f"strip_w{strip}")


class PlanePacking(NamedTuple):
    """The loop that packs the input planes `id` in [start, stop) into the ring buffer."""

    overlap: int  # the number of planes that consecutive output planes share
    start: Index
    stop: Index
    ring_offset: Index
    first_pixel: int  # negative if the packed plane starts with padding rows


@dataclass(frozen=True)
class PackedStripLowering(StripLowering):
    kernel: "PackedSlidingWindowDepthwise"

    @property
    def _task_order(self) -> str:
        return "ncd"

    @property
    def _plane_stride(self) -> int:
        return self.kernel.plane_pixel_count * self.kernel.channel_block

    @property
    def plane_packing(self) -> PlanePacking:
        kernel, (depth, height, _) = self.kernel, self.kernel.dimensions
        return PlanePacking(
            overlap=max(depth.effective_kernel_size - depth.stride, 0),
            start=max_index(D0 + make_variable("reused_plane_count"), 0),
            stop=min_index(D0 + depth.effective_kernel_size, kernel.x.view.shape[2]),
            ring_offset=ID % kernel.ring_plane_count * self._plane_stride,
            first_pixel=-height.padding_before * kernel.x.view.shape[WIDTH_AXIS],
        )

    @property
    def packed_input_offset(self) -> Index:
        """Of input pixel (d, h, w) in scratch."""
        kernel, block = self.kernel, self.kernel.channel_block
        plane = divmod_unsigned(D, kernel.ring_plane_count)[1] if kernel.ring_plane_count > 1 else 0
        row = H + kernel.dimensions[1].padding_before
        row_stride = kernel.x.view.shape[WIDTH_AXIS] * block
        return plane * self._plane_stride + row * row_stride + W * block

    @property
    def packed_output_offset(self) -> Index:
        """Of output pixel (h, w) in scratch."""
        kernel, block = self.kernel, self.kernel.channel_block
        row_stride = kernel.y.view.shape[WIDTH_AXIS] * block
        return kernel.scratch_offsets["outputs"] + H * row_stride + W * block
