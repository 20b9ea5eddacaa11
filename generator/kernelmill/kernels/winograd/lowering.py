"""The index expressions of winograd.c.j2 and its input and output transforms.

Variables are named after the C variables that are in scope where an expression is printed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from kernelmill.ir.index_expr import (
    Index,
    ceil_div_index,
    clamp_tile_extent,
    delinearize_index,
    linearize_index,
    make_variables,
    min_index,
    multiply_indices,
)
from kernelmill.ir.tensor import Shape
from kernelmill.kernels.common.prefetch import PrefetchRegion
from kernelmill.kernels.common.row_packing import RowPacker
from kernelmill.kernels.winograd.axis_transform import AxisTransform

if TYPE_CHECKING:
    from kernelmill.kernels.winograd.kernel import Winograd

_D, _H, _W, _Z, _Y, _X = make_variables("d h w z y x")
_SPAN_N, _SPAN_D, _SPAN_H, _SPAN_W, _SPAN_LENGTH = make_variables(
    "span.n span.d span.h span.w span.length"
)
_T, _I, _K, _POINT, _PANEL, _K_BLOCK, _MATRIX = make_variables("t i k point panel k_block matrix")


def _get_tile_start(tile_index: Index, step: int, dilation: int) -> Index:
    """Tiles are `step` apart, and groups of `dilation` tiles are interleaved."""
    return tile_index // dilation * (step * dilation) + tile_index % dilation


class Pixel(NamedTuple):
    d: Index
    h: Index
    w: Index


@dataclass(frozen=True)
class SpanRegion:
    """The pixels of a tensor that `span` covers, without the halo."""

    tile_steps: Shape  # the pixels of one tile along each axis
    dilations: Shape
    offsets: Sequence[Index] = (0, 0, 0)  # from the start of the first tile, in pixels

    @property
    def origin(self) -> Pixel:
        d, h = (
            _get_tile_start(tile_index, self.tile_steps[axis], self.dilations[axis])
            + self.offsets[axis]
            for axis, tile_index in enumerate((_SPAN_D, _SPAN_H))
        )
        return Pixel(d, h, _SPAN_W * self.tile_steps[2] + self.offsets[2])

    @property
    def width(self) -> Index:
        return _SPAN_LENGTH * self.tile_steps[2]

    @property
    def row(self) -> Pixel:
        """The first pixel of row (z, y), where (d, h, w) is `origin`."""
        return Pixel(_D + _Z * self.dilations[0], _H + _Y * self.dilations[1], _W)


@dataclass(frozen=True)
class TransformStage:
    """The input or the output transform of one span and one channel block."""

    packer: RowPacker
    region: SpanRegion
    halo: int
    buffer_shape: Shape  # (planes, rows, row stride)
    transforms: tuple[AxisTransform, ...]
    outer_axis: int
    matrix_counts: Shape  # of the GEMM operand, along each axis
    matrix_stride: int

    @property
    def outer_transform(self) -> AxisTransform:
        return self.transforms[self.outer_axis]

    @property
    def has_inner_height_transform(self) -> bool:
        return self.outer_axis == 0 and not self.transforms[1].is_identity

    @property
    def has_full_channel_blocks(self) -> bool:
        return self.packer.group_channel_count % self.packer.channel_count == 0

    @property
    def width(self) -> Index:
        return self.region.width + self.halo

    @property
    def row_floats(self) -> Index:
        return self.width * self.packer.channel_count

    @property
    def row_stride(self) -> int:
        return self.buffer_shape[2]

    @property
    def plane_stride(self) -> int:
        return self.buffer_shape[1] * self.row_stride

    @property
    def row_offset(self) -> Index:
        """Of row (z, y) in the buffer."""
        return _Z * self.plane_stride + _Y * self.row_stride

    @property
    def tile_offset(self) -> Index:
        """Of row y of tile t in a plane of the buffer."""
        start = _get_tile_start(_T, self.region.tile_steps[2], self.region.dilations[2])
        return _Y * self.row_stride + start * self.packer.channel_count

    @property
    def vector_offset(self) -> Index:
        """Of channel k of pixel i in a row of the buffer."""
        return _I * self.packer.channel_count + _K

    @property
    def float_channel(self) -> Index:
        """The channel of float i in a row of the buffer."""
        return _I % self.packer.channel_count

    @property
    def matrix_offset(self) -> Index:
        """Of the GEMM operand of the first point in row (z, y) of the transformed tile."""
        _, height, width = self.matrix_counts
        return (_Z * height + _Y) * (width * self.matrix_stride)

    def get_outer_displacement(self, row_index: int) -> tuple[int, int]:
        """The tensor's (depth, height) distance to row `row_index` along `outer_axis`."""
        distance = row_index * self.region.dilations[self.outer_axis]
        return (distance, 0) if self.outer_axis == 0 else (0, distance)

    def get_interior_limits(self, row_count: int) -> tuple[int, int]:
        """`row_count` rows along `outer_axis` end inside the tensor if (d, h) is below these."""
        depth, height = self.packer.operand.view.shape[2:4]
        last_d, last_h = self.get_outer_displacement(row_count - 1)
        return depth - last_d, height - last_h


@dataclass(frozen=True)
class PrefetchedOperand:
    name: str
    regions: tuple[PrefetchRegion, ...]
    span_region: SpanRegion


@dataclass(frozen=True)
class GemmCall:
    """The operands of one micro-kernel call, for one point, panel and K block."""

    accumulators: Index
    inputs: Index
    weight_offset: Index  # from the point's matrix
    trip_count: Index
    prefetch_bytes: Index  # from `weights` if they are pretransformed, else from the packed panel


@dataclass(frozen=True)
class WinogradLowering:
    kernel: "Winograd"

    @property
    def tile_extents(self) -> list[Index]:
        """The tile counts along (batch, depth, height, width)."""
        return [self.kernel.y.view.get_extent(0), *self.kernel.tile_counts]

    @property
    def tile_count(self) -> Index:
        return multiply_indices(self.tile_extents)

    @property
    def m_block_count(self) -> Index:
        return ceil_div_index(self.tile_count, self.kernel.m_block)

    @property
    def balances_m_blocks(self) -> bool:
        """Whether the M blocks split `grain_count` evenly, instead of all but one being full."""
        m_block, grain_size = self.kernel.m_block, self.kernel.m_grain_size
        return m_block % grain_size == 0 and m_block != grain_size

    @property
    def grain_count(self) -> Index:
        return ceil_div_index(self.tile_count, self.kernel.m_grain_size)

    @property
    def task_extents(self) -> list[Index]:
        return [self.m_block_count, self.kernel.groups, self.kernel.n_block_count]

    @property
    def _dilations(self) -> Shape:
        return tuple(dimension.dilation for dimension in self.kernel.dimensions)

    def _create_input_region(self, offsets: Sequence[Index]) -> SpanRegion:
        steps = tuple(t.input_step for t in self.kernel.transforms)
        return SpanRegion(steps, self._dilations, offsets)

    @cached_property
    def input_stage(self) -> TransformStage:
        """If the depth is the outer axis, its region starts at row y of the span."""
        kernel, (d, h, w) = self.kernel, self.kernel.transforms
        row = _Y if kernel.outer_axis == 0 else 0
        offsets = d.input_start, row * self._dilations[1] + h.input_start, w.input_start
        return TransformStage(
            kernel.input_packer,
            self._create_input_region(offsets),
            kernel.halo,
            kernel.packed_input_shape,
            kernel.input_transforms,
            kernel.outer_axis,
            (d.alpha, h.alpha, w.alpha),
            kernel.input_strides[1],
        )

    @cached_property
    def output_stage(self) -> TransformStage:
        kernel = self.kernel
        return TransformStage(
            kernel.output_unpacker,
            SpanRegion(kernel.output_tile, self._dilations),
            0,
            kernel.output_buffer_shape,
            kernel.output_transforms,
            kernel.outer_axis,
            kernel.accumulator_counts,
            kernel.accumulator_stride,
        )

    @property
    def output_width(self) -> Index:
        """Of `span`, which starts at pixel w and may reach the end of the row."""
        return min_index(self.output_stage.width, self.kernel.dimensions[2].output_size - _W)

    @property
    def output_indices(self) -> list[Index]:
        """Channel k of pixel i in output row (z, y) of `span`."""
        d, h, w = self.output_stage.region.row
        return [_SPAN_N, _K, d, h, w + _I]

    @property
    def shift_indices(self) -> list[Index]:
        """The output in the middle of `span`, which is the shift of its partial moments."""
        (depth, height, _), tile = self.kernel.dimensions, self.kernel.output_tile
        (width,) = make_variables("to")
        d = min_index(_D + tile[0] // 2, depth.output_size - 1)
        h = min_index(_H + tile[1] // 2, height.output_size - 1)
        return [_SPAN_N, _K, d, h, _W + width // 2]

    @property
    def prefetched_operands(self) -> list[PrefetchedOperand]:
        """The first input rows of a tile are skipped: an earlier tile has loaded them."""
        kernel, (d, h, w) = self.kernel, self.kernel.transforms
        first_rows = (t.input_start + t.input_size - t.input_step for t in (d, h))
        new_inputs = self._create_input_region((*first_rows, w.input_start + kernel.halo))
        operands = (
            PrefetchedOperand("x", kernel.prefetch_regions[0], new_inputs),
            PrefetchedOperand("y", kernel.prefetch_regions[1], self.output_stage.region),
        )
        return [operand for operand in operands if operand.regions]

    @property
    def weight_matrix_offset(self) -> Index:
        """Of the weights of the point (z, y, x)."""
        axes = zip(self.kernel.transforms, (_Z, _Y, _X), strict=True)
        rows = [transform.get_weight_row(point) for transform, point in axes]
        return linearize_index(rows, self.kernel.transformed_layout.matrix_strides)

    @property
    def first_point(self) -> Index:
        """The first of the points that are summed into the accumulators of `matrix`."""
        kernel = self.kernel
        if kernel.weight_layout.phase_count == 1:
            return _MATRIX
        coordinates = delinearize_index(_MATRIX, kernel.accumulator_counts)
        return linearize_index(coordinates, kernel.point_strides)

    @cached_property
    def gemm(self) -> GemmCall:
        kernel, layout = self.kernel, self.kernel.weight_layout
        weight_offset = _PANEL * layout.panel_stride
        prefetch_bytes: Index = kernel.weight_prefetch_bytes
        if layout.is_pretransformed:
            matrix = _MATRIX
            weight_offset += _K_BLOCK * (layout.k_block * kernel.tile.output_channel_count)
        else:
            matrix = _POINT
            next_block_bytes = (_K_BLOCK + 1) * (prefetch_bytes * layout.point_count)
            prefetch_bytes = next_block_bytes + _POINT * prefetch_bytes
        start = _K_BLOCK * layout.k_block
        channel_count = clamp_tile_extent(layout.input_channel_count, layout.k_block, start)
        accumulators, inputs = make_variables("accumulators transformed_input")
        return GemmCall(
            accumulators + matrix * kernel.accumulator_stride + _PANEL * layout.panel_width,
            inputs + linearize_index((_K_BLOCK, _POINT), kernel.input_strides),
            weight_offset,
            channel_count // kernel.microkernel.loops[0].pixel_stride,
            prefetch_bytes,
        )
