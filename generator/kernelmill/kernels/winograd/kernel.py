"""The schedule of a Winograd convolution.

A task computes one M block of tiles for one N block of output channels. The input transform turns
the M block into one small matrix for each point of the transformed tile. One GEMM for each point
multiplies that matrix by the transformed weights, and the output transform turns the accumulators
into pixels. So the scratch size depends on the blocks and the channels, never on the image.

A span is up to `width_tile_count` adjacent tiles along the width, which are transformed together.

    for each M block, group and N block:          # one task
        for each span and input channel block:    # reused by the worker's next N blocks
            pack the input rows, and apply B^T along the depth, the height and the width
        for each point, weight panel and K block:
            accumulators[point] += transformed_input[point] @ transformed_weights[point]
        for each span and output channel block:
            apply A^T along the width, the height and the depth; apply the epilogue, and store
        recompute the outputs that fail the locality guard

With on-the-fly weights, the K block loop is the outermost of its three, and transforms the weights.
The input transform writes row-major (tile, input channel) matrices, which the micro-kernel reads
without further packing. Its register tile is `mr` Winograd tiles by `nr` vectors of output
channels; with few output channels it may vectorize the input channels instead.

Border tiles are transformed at full size: packing zero-fills the padding, and the stores are
clipped to the output. `tile` is the register tile, and `output_tile` is the Winograd tile.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import ceil, lcm, prod

from kernelmill.ir.tensor import C0, Shape, ceil_div, round_up
from kernelmill.ir.view import InputOperand, Operand, OutputOperand, get_row_major_strides
from kernelmill.kernels.common.geometry import ConvDimension, WindowKernel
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
from kernelmill.kernels.common.row_packing import RowPacker, allocate_scratch
from kernelmill.kernels.winograd import cost
from kernelmill.kernels.winograd.axis_transform import AxisTransform, pad_leading_dimension
from kernelmill.kernels.winograd.locality import LocalityGuard
from kernelmill.kernels.winograd.lowering import WinogradLowering
from kernelmill.kernels.winograd.matrices import Transform
from kernelmill.kernels.winograd.weights import WeightLayout
from kernelmill.targets.target import Target
from kernelmill.tuning.schedule import Schedule

# A larger prologue or epilogue is not inlined for each row of a tile.
MAX_INLINED_EXPR_SIZE = 16
MAX_EXACT_CHANNEL_BLOCK = 24  # channels


@dataclass(frozen=True)
class Winograd(WindowKernel):
    template = "winograd/winograd.c.j2"
    weights: InputOperand  # packed; the guard reads them too
    gains: InputOperand  # see `MeasureGains`
    transformed_weights: InputOperand | None  # None if they are transformed on the fly
    weight_layout: WeightLayout
    tile: RegisterTile
    m_block: int  # maximum tile count of a task
    width_tile_count: int  # maximum tile count of a span
    uses_exact_channel_block: bool  # see `select_channel_block`
    error_gain: float = field(compare=False)  # for the cost model; 0 for run-time weights
    # (M blocks, 4, channels), for a following norm: see partial_moments.py.
    partial_moments: OutputOperand | None = None

    @property
    def transforms(self) -> tuple[Transform, ...]:
        return self.weight_layout.transforms

    @property
    def output_tile(self) -> Shape:
        return tuple(t.output_size for t in self.transforms)

    @property
    def schedule(self) -> Schedule:
        return Schedule("winograd").with_parameters(
            output_tile=self.output_tile,
            merge_phases=self.weight_layout.phase_count > 1,
            exact_channel_block=self.uses_exact_channel_block,
            register_tile=self.tile.shape,
            m_block=self.m_block,
            width_tile_count=self.width_tile_count,
            n_block=self.n_block,
            k_block=self.weight_layout.k_block,
            weights="pretransformed" if self.weight_layout.is_pretransformed else "on_the_fly",
        )

    @cached_property
    def cycles(self) -> float:
        return cost.estimate_cycles(self) + self.guard.estimate_cycles(self.error_gain)

    @cached_property
    def lowering(self) -> WinogradLowering:
        return WinogradLowering(self)

    @cached_property
    def tile_counts(self) -> Shape:
        return count_tiles(self.dimensions, self.transforms)

    @property
    def tile_count(self) -> int:
        """Of one group, and of one batch element if the batch size is a run-time value."""
        return self.geometry.batch * prod(self.tile_counts)

    @property
    def m_grain_size(self) -> int:
        """Tiles are distributed evenly over the M blocks in multiples of this count, which balances
        the threads."""
        return min(self.m_block, lcm(self.tile.mr, self.dimensions[2].dilation))

    @cached_property
    def transformed_layout(self) -> WeightLayout:
        return self.weight_layout.adapt_to_tile(self.tile)

    @property
    def n_block(self) -> int:
        return self.weight_layout.panels_per_n_block * self.weight_layout.panel_width

    @property
    def n_block_count(self) -> int:
        """The N blocks of one group."""
        return ceil_div(self.geometry.output_channel_count, self.n_block)

    # The packed input of a span, for one channel block: (depth, height, width, channels). The depth
    # and height transforms work in place.

    @cached_property
    def input_packer(self) -> RowPacker:
        channel_block = select_channel_block(
            self.target, self.x, self.geometry.input_channel_count, self.uses_exact_channel_block
        )
        return RowPacker(self.target, self.x, channel_block, 1, channel_block, False, self.groups)

    @property
    def halo(self) -> int:
        """The pixels of a packed row in addition to `input_step` for each tile."""
        w = self.transforms[2]
        return (w.input_size - w.input_step) * self.dimensions[2].dilation

    @cached_property
    def packed_input_shape(self) -> Shape:
        d, h, w = self.transforms
        row_stride = pad_leading_dimension(
            self.target,
            (self.width_tile_count * w.input_step + self.halo) * self.input_packer.channel_count,
        )
        return max(d.input_size, d.alpha), max(h.input_size, h.alpha), row_stride

    @cached_property
    def input_transforms(self) -> tuple[AxisTransform, ...]:
        d, h, w = self.transforms
        plane_stride, row_stride, _ = get_row_major_strides(self.packed_input_shape)
        pixel_stride = self.input_packer.channel_count * self.dimensions[2].dilation
        return (
            AxisTransform(d.input_formulas, d.input_size, plane_stride, plane_stride),
            AxisTransform(h.input_formulas, h.input_size, row_stride, row_stride),
            AxisTransform(w.input_formulas, w.input_size, pixel_stride, self.input_strides[1]),
        )

    @cached_property
    def outer_axis(self) -> int:
        """The axis that the input transform processes first, and the output transform last."""
        return next(
            (i for i, t in enumerate(self.transforms[:2]) if t.input_size * t.output_size > 1), 2
        )

    def fuses_packing(self, packer: RowPacker) -> bool:
        """Whether the transform along `outer_axis` accesses the tensor directly, except at
        borders."""
        is_inlinable = (
            not packer.is_transposed and packer.operand.expr.size <= MAX_INLINED_EXPR_SIZE
        )
        axis, t = self.outer_axis, self.transforms[self.outer_axis]
        row_count = t.input_size if packer is self.input_packer else t.output_size
        extent = packer.operand.view.shape[2 + axis]
        has_interior = (row_count - 1) * self.dimensions[axis].dilation < extent
        return self.target.is_hosted and axis < 2 and is_inlinable and has_interior

    # The GEMM operands of an M block: a (tile, input channel) matrix for each K block and point,
    # and a (tile, output channel) accumulator matrix for each point.

    @property
    def padded_m_block(self) -> int:
        return round_up(self.m_block, self.tile.mr)

    @property
    def input_row_stride(self) -> int:
        return round_up(self.weight_layout.k_block, self.input_packer.channel_count)

    @property
    def is_in_place(self) -> bool:
        """Whether each point's accumulators overwrite the previous point's inputs, which are still
        in cache. That also halves the scratch."""
        return (
            self.weight_layout.is_pretransformed
            and self.n_block_count == self.weight_layout.phase_count == 1
        )

    @cached_property
    def input_strides(self) -> tuple[int, int]:
        """The strides of the transformed input per K block and per point, nested in GEMM loop
        order."""
        matrix_floats = self.padded_m_block * self.input_row_stride
        if not self.weight_layout.is_pretransformed:
            point_stride = pad_leading_dimension(self.target, matrix_floats)
            return self.weight_layout.point_count * point_stride, point_stride
        point_floats = max(
            self.weight_layout.k_block_count * matrix_floats,
            self.is_in_place * self.padded_m_block * self.n_block,
        )
        return matrix_floats, pad_leading_dimension(self.target, point_floats)

    @property
    def accumulator_stride(self) -> int:
        padded_stride = pad_leading_dimension(self.target, self.padded_m_block * self.n_block)
        return self.input_strides[1] if self.is_in_place else padded_stride

    @property
    def input_floats(self) -> int:
        k_block_stride, point_stride = self.input_strides
        return (
            self.weight_layout.point_count * point_stride
            if self.weight_layout.is_pretransformed
            else self.weight_layout.k_block_count * k_block_stride
        )

    @property
    def point_strides(self) -> Shape:
        return get_row_major_strides(tuple(t.alpha for t in self.transforms))

    @property
    def accumulator_counts(self) -> Shape:
        """The number of accumulator matrices along each axis."""
        return tuple(t.merged_alpha for t in self.transforms)

    @cached_property
    def microkernel(self) -> Microkernel:
        layout, tile = self.weight_layout, self.tile
        axes = (self.transforms, self.point_strides, self.transformed_layout.matrix_strides)
        unroll_factor = get_unroll_factor(
            self.target, layout.k_block // tile.kr, layout.input_channel_count // tile.kr
        )
        k_step = unroll_factor * tile.kr
        phase_loops = [
            ReductionLoop(
                t.phase_count,
                t.merged_alpha * n * self.input_strides[1],
                t.merged_alpha * matrix_stride,
            )
            for t, n, matrix_stride in zip(*axes, strict=True)
            if t.phase_count > 1
        ]
        outer_loop = ReductionLoop(
            layout.k_block // k_step, k_step, k_step * tile.output_channel_count
        )
        uses_prefetch, prefetches = self.target.l2_bytes and not phase_loops, []
        if uses_prefetch and 4 * self.input_floats > self.target.l2_bytes // 4:
            row_bytes = 4 * self.input_row_stride
            prefetches.append(LoopPrefetch(False, 2 * tile.mr * row_bytes, 4 * k_step * tile.mr))
        if uses_prefetch:
            bytes_per_iteration = (
                4 * k_step * tile.output_channel_count * tile.mr / self.padded_m_block
            )
            if not layout.is_pretransformed:
                bytes_per_iteration *= layout.tap_count / layout.point_count * layout.dtype.size / 4
            prefetches.append(LoopPrefetch(True, 0, ceil(bytes_per_iteration)))
        return Microkernel(
            tile,
            (
                outer_loop,
                *phase_loops,
                ReductionLoop(unroll_factor, tile.kr, tile.kr * tile.output_channel_count),
            ),
            self.input_row_stride,
            (self.n_block, self.target.vector_length),
            has_constant_trip_count=layout.input_channel_count % layout.k_block == 0,
            prefetches=tuple(prefetches),
            prefetch_schedule=self.prefetch_schedule,
        )

    @property
    def weight_prefetch_bytes(self) -> int:
        """The prefetch distance of pretransformed weights. For on-the-fly weights, the bytes of the
        next K block that each point prefetches."""
        layout = self.weight_layout
        if layout.is_pretransformed:
            return 4 * layout.k_block * self.tile.output_channel_count
        return ceil_div(
            layout.k_block * layout.tap_count * layout.panel_width * layout.dtype.size,
            layout.point_count,
        )

    @cached_property
    def prefetch_regions(self) -> tuple[tuple[PrefetchRegion, ...], ...]:
        """The input regions and the output regions that exceed the cache."""
        return (
            get_prefetch_regions(self.target, self.x, self.geometry.input_channel_count),
            get_prefetch_regions(self.target, self.y, self.geometry.output_channel_count),
        )

    @cached_property
    def prefetch_schedule(self) -> PrefetchSchedule | None:
        """During an M block's GEMMs, prefetches its outputs and the next block's new input rows."""
        d, h, w = self.transforms
        span_count = ceil_div(self.m_block, self.tile_counts[2]) + 1
        span_length = min(self.m_block, self.tile_counts[2])
        pixel_count = ceil_div(self.m_block + span_length // 4, span_count)
        prefetched_rows = [
            (region, span_count * d.input_step * h.input_step, pixel_count * w.input_step)
            for region in self.prefetch_regions[0]
        ]
        prefetched_rows += [
            (region, span_count * d.output_size * h.output_size, pixel_count * w.output_size)
            for region in self.prefetch_regions[1]
        ]
        call_count = (
            self.n_block_count
            * self.weight_layout.k_block_count
            * prod(self.accumulator_counts)
            * self.weight_layout.panels_per_n_block
        )
        return PrefetchSchedule.from_regions(
            prefetched_rows, call_count * self.padded_m_block // self.tile.mr, trip_count=1
        )

    # The output buffer of a span, for one channel block: (depth, height, width, channels). The
    # height and depth transforms work in place.

    @cached_property
    def output_unpacker(self) -> RowPacker:
        channel_block = select_channel_block(
            self.target, self.y, self.geometry.output_channel_count, self.uses_exact_channel_block
        )
        return RowPacker(self.target, self.y, channel_block, 1, channel_block, False, self.groups)

    @cached_property
    def output_buffer_shape(self) -> Shape:
        d, h, w = self.transforms
        pixel_count = round_up(
            self.width_tile_count * w.output_size,
            self.target.vector_length if self.output_unpacker.is_transposed else 1,
        )
        row_stride = pad_leading_dimension(
            self.target, pixel_count * self.output_unpacker.channel_count
        )
        # With upsampling, `output_size` may exceed `merged_alpha`.
        return max(d.merged_alpha, d.output_size), max(h.merged_alpha, h.output_size), row_stride

    @cached_property
    def output_transforms(self) -> tuple[AxisTransform, ...]:
        d, h, w = self.transforms
        plane_stride, row_stride, _ = get_row_major_strides(self.output_buffer_shape)
        pixel_stride = self.output_unpacker.channel_count * self.dimensions[2].dilation
        return (
            AxisTransform(d.output_formulas, d.merged_alpha, plane_stride, plane_stride),
            AxisTransform(h.output_formulas, h.merged_alpha, row_stride, row_stride),
            AxisTransform(w.output_formulas, w.merged_alpha, self.accumulator_stride, pixel_stride),
        )

    @cached_property
    def guard(self) -> LocalityGuard:
        width = self.width_tile_count * self.output_tile[2]
        return LocalityGuard(
            self.target,
            self.geometry,
            self.weights.view,
            self.output_tile,
            width,
            self.n_block,
            False,
        )

    @cached_property
    def scratch_offsets(self) -> dict[str, int]:
        """The guard's scratch starts at `packed_input`. It overwrites `transformed_input` only
        after that is dead."""
        layout, guard = self.weight_layout, self.guard
        packed_floats, output_floats = prod(self.packed_input_shape), prod(self.output_buffer_shape)
        accumulator_floats = self.accumulator_stride * (
            1 if self.is_in_place else prod(self.accumulator_counts)
        )
        guard_floats = guard.screen_floats if self.is_in_place else guard.scratch_floats
        return allocate_scratch(
            self.target,
            queue=self.prefetch_schedule.scratch_floats if self.prefetch_schedule else 0,
            state=1 + 2 * self.m_block,
            packed_input=max(packed_floats, guard_floats - output_floats - accumulator_floats),
            output_buffer=output_floats,
            accumulators=accumulator_floats,
            transformed_input=self.input_floats,
            transformed_weights=0 if layout.is_pretransformed else layout.n_block_floats,
        )

    @property
    def scratch_floats(self) -> int:
        return max(
            self.scratch_offsets["end"],
            self.scratch_offsets["packed_input"] + self.guard.scratch_floats,
        )


def select_channel_block(
    target: Target, operand: Operand, channel_count: int, is_exact: bool
) -> int:
    """Returns the channels that are transformed together: one cache line, on targets with caches.

    If `is_exact` and the last cache line would contain unused vectors, returns a divisor of the
    channel count instead.
    """
    vector_length = target.vector_length
    padded_count = round_up(channel_count, target.vector_length)
    line_channel_count = min(C0 if target.l1_bytes else max(4, vector_length), padded_count)
    if not is_exact or padded_count % line_channel_count == 0:
        return line_channel_count
    is_blocked = any(view.block_stride for view in operand.views)
    sizes = range(vector_length, MAX_EXACT_CHANNEL_BLOCK + 1, vector_length)
    return max(n for n in sizes if padded_count % n == 0 and not (is_blocked and C0 % n))


def count_tiles(dimensions: Sequence[ConvDimension], transforms: Sequence[Transform]) -> Shape:
    """Returns the tile count along each axis. Groups of `dilation` tiles are interleaved."""
    return tuple(
        ceil_div(dimension.output_size, t.output_size * dimension.dilation) * dimension.dilation
        for dimension, t in zip(dimensions, transforms, strict=True)
    )
