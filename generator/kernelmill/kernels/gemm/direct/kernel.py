"""The schedule of a direct convolution or of pooling.

A task computes a spatial tile of output pixels for a block of `n_block` output channels. It packs
the tile's inputs as padded f32, runs the micro-kernel for each panel of weights, and stores the
outputs. The M dimension of the GEMM enumerates the tile's pixels, or its vectors of pixels.
"""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Literal

from kernelmill.ir.tensor import C0, DType, Shape, ceil_div, round_up
from kernelmill.kernels.common.cost import is_transcendental
from kernelmill.kernels.common.geometry import CHANNEL_AXIS, WIDTH_AXIS, ConvDimension, WindowKernel
from kernelmill.kernels.common.microkernel import (
    LoopPrefetch,
    Microkernel,
    ReductionLoop,
    RegisterTile,
    get_unroll_factor,
)
from kernelmill.kernels.common.prefetch import (
    PrefetchRegion,
    PrefetchSchedule,
    get_prefetch_regions,
)
from kernelmill.kernels.common.row_packing import RowPacker, allocate_scratch, count_merged_axes
from kernelmill.kernels.gemm.direct import cost
from kernelmill.kernels.gemm.direct.lowering import DirectLowering
from kernelmill.tuning.schedule import Schedule

# A larger epilogue is not inlined for each accumulator: its arithmetic hides a separate pass.
MAX_INLINE_EPILOGUE = 12
EPILOGUE_REGISTER_COUNT = 8
MIN_SKIPPED_FRACTION = 0.025  # of the taps; below this, dynamic loop bounds do not pay off


# The layout of the packed input. "k_blocked" is channels-first, packed one k block at a time, for
# a single panel of weights. With "none", the micro-kernel reads the tensor.
InputPacking = Literal["channels_last", "channels_first", "k_blocked", "none"]


@dataclass(frozen=True)
class PackedAxis:
    """The input rows (or planes) that a spatial tile reads along one axis, in packed order."""

    offsets: Shape  # from the tile's first input
    output_stride: int  # in packed rows
    tap_stride: int

    @staticmethod
    def from_dimension(dimension: ConvDimension, output_count: int) -> "PackedAxis":
        if dimension.get_input_extent(output_count) <= output_count * dimension.kernel_size:
            return PackedAxis(
                tuple(range(dimension.get_input_extent(output_count))),
                dimension.stride,
                dimension.dilation,
            )
        # The windows leave gaps, so each window is packed separately.
        pairs = ((i, tap) for i in range(output_count) for tap in range(dimension.kernel_size))
        return PackedAxis(
            tuple(i * dimension.stride + tap * dimension.dilation for i, tap in pairs),
            dimension.kernel_size,
            1,
        )


@dataclass(frozen=True)
class DirectConv(WindowKernel):
    template = "gemm/direct.c.j2"
    tile: RegisterTile
    spatial_tile: Shape
    n_block: int  # output channels; whole groups, if there are several
    k_block: int  # the input channels of one micro-kernel call
    input_packing: InputPacking
    reduction_op: str = "fma"
    weight_strides: Shape = (0, 0, 0)  # for a batch of matrices: along n, d and h
    # A register tile lies within one image row, so it needs one input pointer.
    has_constant_row_stride: bool = False

    @property
    def schedule(self) -> Schedule:
        return self.tile.create_schedule("direct").with_parameters(
            spatial_tile=self.spatial_tile,
            n_block=self.n_block,
            k_block=self.k_block,
            input_packing=self.input_packing,
            constant_row_stride=self.has_constant_row_stride,
        )

    # Channels. A depthwise tile treats the channels of a panel as one group.

    @property
    def group_input_count(self) -> int:
        return (
            self.tile.channel_count if self.tile.is_depthwise else self.geometry.input_channel_count
        )

    @property
    def group_output_count(self) -> int:
        return (
            self.tile.channel_count
            if self.tile.is_depthwise
            else self.geometry.output_channel_count
        )

    @property
    def block_group_count(self) -> int:
        """The groups in an n block; 0 if the n blocks divide one group and share its input."""
        return (
            ceil_div(self.n_block, self.group_output_count)
            if self.groups > 1 or self.tile.is_depthwise
            else 0
        )

    @property
    def n_block_count(self) -> int:
        return ceil_div(self.y.view.shape[CHANNEL_AXIS], self.n_block)

    @property
    def packed_channel_count(self) -> int:
        if self.input_packing == "k_blocked":
            return self.k_block
        return (
            self.n_block
            if self.tile.is_depthwise
            else self.group_input_count * max(self.block_group_count, 1)
        )

    @property
    def group_panel_count(self) -> int:
        return ceil_div(self.group_output_count, self.tile.channel_count)

    @property
    def has_full_panels(self) -> bool:
        channel_count = (
            self.groups if self.tile.is_depthwise else self.geometry.output_channel_count
        )
        return channel_count % self.tile.channel_count == 0

    @property
    def panel_size(self) -> int:
        return self.geometry.input_channel_count * self.geometry.tap_count * self.tile.channel_count

    # The packed input.

    @cached_property
    def packed_axes(self) -> tuple[PackedAxis, ...]:
        """For depth and height."""
        return tuple(map(PackedAxis.from_dimension, self.dimensions[:2], self.spatial_tile))

    @cached_property
    def segment_offsets(self) -> Shape:
        """The input offsets of a packed row's segments: one per tap, for a large dilation."""
        dimension = self.dimensions[2]
        has_gaps = self.input_packing != "none" and dimension.dilation > self._tap_extent
        return (
            tuple(range(0, dimension.effective_kernel_size, dimension.dilation))
            if has_gaps
            else (0,)
        )

    @property
    def segment_width(self) -> int:
        return self._tap_extent + (self.dimensions[2].effective_kernel_size - 1) * (
            len(self.segment_offsets) == 1
        )

    @property
    def _tap_extent(self) -> int:
        """The inputs that one tap reads, for full vectors, so that no lane is uninitialized."""
        padded_width, stride = (
            round_up(self.spatial_tile[2], self.width_granularity),
            self.dimensions[2].stride,
        )
        return (
            padded_width * stride
            if self.tile.broadcasts_weights
            else (padded_width - 1) * stride + 1
        )

    @property
    def packed_width(self) -> int:
        return len(self.segment_offsets) * self.segment_width

    @cached_property
    def input_strides(self) -> Shape:
        """Between the channels, planes, rows and pixels that the micro-kernel reads."""
        plane_count, row_count = (len(axis.offsets) for axis in self.packed_axes)
        vector_length, width = self.target.vector_length, self.packed_width
        if self.input_packing == "none":
            return self.x.view.strides[1:]
        if self.input_packing != "channels_last":
            # Packing stores full vectors, which may overrun the end of a row.
            channel_stride = round_up(
                plane_count * row_count * width + vector_length - 1, vector_length
            )
            return self._pad_leading_dimension(channel_stride), row_count * width, width, 1
        pixel_stride = self._pad_leading_dimension(
            round_up(self.packed_channel_count, vector_length)
        )
        return 1, row_count * width * pixel_stride, width * pixel_stride, pixel_stride

    def _pad_leading_dimension(self, floats: int) -> int:
        """Pads a stride that would map a tile's rows to the same few cache sets."""
        return floats + C0 if self.target.l1_bytes and floats % 128 == 0 else floats

    @cached_property
    def packer(self) -> RowPacker | None:
        if self.input_packing == "none":
            return None
        channel_stride, _, _, pixel_stride = self.input_strides
        is_channels_first = self.input_packing != "channels_last"
        return RowPacker(
            self.target,
            self.x,
            self.packed_channel_count,
            channel_stride,
            pixel_stride,
            is_channels_first,
        )

    @property
    def packed_input_floats(self) -> int:
        if not self.packer:
            return 0
        if not self.packer.is_channels_first:
            return round_up(
                len(self.packed_axes[0].offsets) * self.input_strides[1], self.target.vector_length
            )
        channel_count = round_up(
            self.packed_channel_count, self.target.vector_length if self.packer.is_transposed else 1
        )
        return round_up(channel_count * self.input_strides[0], self.target.vector_length)

    @property
    def m_input_strides(self) -> Shape:
        """The input offset between consecutive M indices, along depth, height and width."""
        steps = [dimension.stride for dimension in self.dimensions]
        if self.packer:
            steps[:2] = (axis.output_stride for axis in self.packed_axes)
        steps[2] *= self.tile.pixels_per_m
        return tuple(
            step * stride for step, stride in zip(steps, self.input_strides[1:], strict=True)
        )

    # The accumulators and the outputs.

    @property
    def width_granularity(self) -> int:
        """A row of a spatial tile is computed in multiples of this many pixels."""
        return self.tile.pixel_count if self.has_constant_row_stride else self.tile.pixels_per_m

    def count_m_per_row(self, width: int) -> int:
        """The number of M indices in a row of `width` pixels."""
        return round_up(width, self.width_granularity) // self.tile.pixels_per_m

    @property
    def m_count(self) -> int:
        """The number of M indices in a full spatial tile, rounded up to `mr`."""
        depth, height, width = self.spatial_tile
        return round_up(depth * height * self.count_m_per_row(width), self.tile.mr)

    @cached_property
    def m_output_strides(self) -> Shape | None:
        """The output offset between consecutive M indices, along depth, height and width, in units
        of the width stride. None if the micro-kernel cannot store straight to the output."""
        tile, view = self.tile, self.y.view
        vectorized_axis = WIDTH_AXIS if tile.broadcasts_weights else CHANNEL_AXIS
        is_aligned = (
            self.groups == 1
            or tile.broadcasts_weights
            or self.group_output_count % self.target.vector_length == 0
        )
        # The compiler would keep such an epilogue's constants in registers, and spill.
        rounds_to_bf16 = view.dtype is DType.BF16 and not tile.has_register_operands
        needs_constants = rounds_to_bf16 or is_transcendental(self.y.expr)
        exceeds_registers = (
            needs_constants
            and tile.register_count + EPILOGUE_REGISTER_COUNT > self.target.register_count
        )
        if self.y.expr.size > MAX_INLINE_EPILOGUE or exceeds_registers or not is_aligned:
            return None
        if RowPacker(self.target, self.y, 1, 1, 1, tile.broadcasts_weights).axis != vectorized_axis:
            return None
        step = view.strides[WIDTH_AXIS] if view.shape[WIDTH_AXIS] > 1 else 0
        strides = []
        for axis, size in zip((2, 3), self.spatial_tile, strict=False):
            stride = view.strides[axis] // step if step and size > 1 else 0
            if size > 1 and any(
                other.strides[axis] != stride * other.strides[WIDTH_AXIS] for other in self.y.views
            ):
                return None
            strides.append(stride)
        return (*strides, tile.pixels_per_m)

    @property
    def accumulator_channel_count(self) -> int:
        if self.m_output_strides:
            return self.tile.channel_count
        last_group = max(self.block_group_count - 1, 0) * self.group_output_count
        return last_group + round_up(
            min(self.n_block, self.group_output_count), self.tile.channel_count
        )

    @cached_property
    def unpacker(self) -> RowPacker:
        if self.tile.broadcasts_weights:
            stride = self._pad_leading_dimension(self.m_count * self.target.vector_length)
            return RowPacker(self.target, self.y, self.n_block, stride, 1, is_channels_first=True)
        stride = round_up(self.accumulator_channel_count, self.target.vector_length)
        return RowPacker(self.target, self.y, self.n_block, 1, stride, is_channels_first=False)

    @cached_property
    def merged_axis_count(self) -> int:
        """How many of the height and depth axes are stored as one row with the width."""
        return (
            count_merged_axes(self.y, self.spatial_tile)
            if self.spatial_tile[2] % self.width_granularity == 0
            else 0
        )

    @property
    def accumulator_floats(self) -> int:
        unpacker, vector_length = self.unpacker, self.target.vector_length
        if self.m_output_strides and self.k_block == self.geometry.input_channel_count:
            return 0
        if unpacker.is_channels_first:
            channel_count = round_up(
                self.accumulator_channel_count, vector_length if unpacker.is_transposed else 1
            )
            return channel_count * unpacker.channel_stride
        return (self.m_count + (vector_length - 1) * unpacker.is_transposed) * unpacker.pixel_stride

    @property
    def table_names(self) -> tuple[str, ...]:
        """The tables indexed by M: input offsets, and if needed output offsets and pixel counts."""
        if not self.m_output_strides:
            return ("input_offsets",)
        has_tail = self.dimensions[2].output_size % self.width_granularity
        return ("input_offsets", "output_offsets", *(["pixel_counts"] if has_tail else []))

    @cached_property
    def scratch_offsets(self) -> dict[str, int]:
        table_floats = self.m_count * self.target.pointer_bits // 32
        return allocate_scratch(
            self.target,
            packed_input=self.packed_input_floats,
            accumulators=self.accumulator_floats,
            queue=self.prefetch_schedule.scratch_floats if self.prefetch_schedule else 0,
            **dict.fromkeys(self.table_names, table_floats),
            loop_bounds=2 * self.microkernel.dynamic_loop_count * table_floats // self.tile.mr,
        )

    @property
    def scratch_floats(self) -> int:
        return self.scratch_offsets["end"]

    # Prefetching of the next packed input and of its outputs.

    @property
    def output_channels_per_packing(self) -> int:
        """The output channels that are computed from one packed input."""
        return self.n_block if self.block_group_count else self.geometry.output_channel_count

    @property
    def tasks_per_packing(self) -> int:
        return 1 if self.block_group_count else self.n_block_count

    @cached_property
    def prefetch_regions(self) -> tuple[tuple[PrefetchRegion, ...], ...]:
        """The input regions and the output regions that would miss the caches."""
        inputs = get_prefetch_regions(self.target, self.x, self.packed_channel_count)
        outputs = get_prefetch_regions(self.target, self.y, self.output_channels_per_packing)
        return inputs, () if self.input_packing == "k_blocked" else outputs

    @cached_property
    def prefetch_schedule(self) -> PrefetchSchedule | None:
        row_count = prod(len(axis.offsets) for axis in self.packed_axes) * len(self.segment_offsets)
        rows = [(region, row_count, self.segment_width) for region in self.prefetch_regions[0]]
        rows += [
            (region, self.spatial_tile[0] * self.spatial_tile[1], self.spatial_tile[2])
            for region in self.prefetch_regions[1]
        ]
        panel_count = self.group_panel_count * max(self.block_group_count, 1)
        call_count = panel_count * ceil_div(
            min(self.geometry.input_channel_count, self.packed_channel_count), self.k_block
        )
        tile_count = call_count * self.m_count // self.tile.mr
        return PrefetchSchedule.from_regions(
            rows, tile_count, self.k_block // self.channels_per_iteration
        )

    # The reduction.

    @property
    def channels_per_iteration(self) -> int:
        """The input channels in one iteration of the micro-kernel's outer loop."""
        if self.input_packing == "none" and self.x.view.block_stride:
            return C0
        if self.tile.reduces_lanes:
            return self.target.vector_length
        if self.geometry.tap_count > 1:
            return 1
        return get_unroll_factor(self.target, self.k_block, self.geometry.input_channel_count)

    @property
    def iteration_count(self) -> int:
        return self.geometry.input_channel_count // self.channels_per_iteration

    @property
    def iteration_stride(self) -> int:
        """The input offset between two iterations of the outer loop."""
        block_stride = self.input_packing == "none" and self.x.view.block_stride
        return block_stride or self.channels_per_iteration * self.input_strides[0]

    @cached_property
    def valid_tap_fractions(self) -> tuple[float, ...]:
        """For each axis, the fraction of taps that are computed. A register tile that lies within
        one plane or row skips the taps that read only padding."""
        m_per_row = self.count_m_per_row(self.spatial_tile[2])
        fractions = []
        for axis, m_count in enumerate((self.spatial_tile[1] * m_per_row, m_per_row)):
            is_aligned = m_count % self.tile.mr == 0 or prod(self.spatial_tile[: axis + 1]) == 1
            contained_fraction = 1 if is_aligned else max(m_count - self.tile.mr + 1, 0) / m_count
            skipped_fraction = contained_fraction * self.dimensions[axis].get_padding_fraction(
                self.x.view.shape[2 + axis]
            )
            is_profitable = (
                self.target.is_hosted
                and self.dimensions[axis].kernel_size > 1
                and skipped_fraction >= MIN_SKIPPED_FRACTION
            )
            fractions.append(1 - skipped_fraction * is_profitable)
        return (*fractions, 1)

    @cached_property
    def microkernel(self) -> Microkernel:
        tile, channel_step = self.tile, self.channels_per_iteration
        steps = [dimension.dilation for dimension in self.dimensions]
        if self.packer:
            steps[:2] = (axis.tap_stride for axis in self.packed_axes)
            steps[2] = self.segment_width if len(self.segment_offsets) > 1 else steps[2]
        inner: list[ReductionLoop] = []
        size = tile.channel_count
        axes = zip(
            self.dimensions, steps, self.input_strides[1:], self.valid_tap_fractions, strict=True
        )
        for dimension, step, stride, valid_fraction in reversed([*axes]):
            inner.insert(
                0,
                ReductionLoop(
                    dimension.kernel_size,
                    step * stride,
                    size,
                    has_dynamic_bounds=valid_fraction < 1,
                ),
            )
            size *= dimension.kernel_size
        size *= tile.nr // tile.result_vector_count
        inner.insert(
            0, ReductionLoop(channel_step // tile.kr, tile.kr * self.input_strides[0], size)
        )
        outer = ReductionLoop(
            self.k_block // channel_step, self.iteration_stride, size * channel_step // tile.kr
        )
        dtype = self.weights.view.dtype if self.weights else DType.F32
        prefetches = []
        if (
            self.weights
            and self.target.l2_bytes
            and self.weights.view.nbytes > self.target.l1_bytes
        ):
            bytes_per_iteration = ceil_div(
                outer.weight_stride * dtype.size, self.m_count // tile.mr
            )
            prefetches.append(LoopPrefetch(True, 0, bytes_per_iteration))
        unpacker = self.unpacker
        keeps_inputs = self.geometry.tap_count > 1 and tile.nr == 1
        keeps_inputs = keeps_inputs and tile.register_count + tile.mr <= self.target.register_count
        return Microkernel(
            tile,
            (outer, *(loop for loop in inner if loop.trip_count > 1)),
            self.m_input_strides[2] if self.has_constant_row_stride else None,
            (
                unpacker.pixel_stride * tile.pixels_per_m,
                unpacker.channel_stride * tile.channels_per_n,
            ),
            self.reduction_op,
            dtype,
            self.dimensions[2].stride if tile.broadcasts_weights else 1,
            self.geometry.tap_count if tile.reduces_lanes else 1,
            self.geometry.input_channel_count % self.k_block == 0,
            tuple(prefetches),
            self.prefetch_schedule,
            uses_offset_table=True,
            reload_inputs=self.has_constant_row_stride and not keeps_inputs,
        )

    @property
    def spatial_tile_counts(self) -> Shape:
        return tuple(
            ceil_div(dimension.output_size, size)
            for dimension, size in zip(self.dimensions, self.spatial_tile, strict=True)
        )

    @cached_property
    def cycles(self) -> float:
        return cost.estimate_cycles(self)

    @cached_property
    def lowering(self) -> DirectLowering:
        return DirectLowering(self)
