"""Resize, gather and non-constant padding: tables give the input indices along some axes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from math import gcd, prod

import numpy as np

from kernelmill.ir.index_expr import (
    Index,
    clamp_tile_extent,
    delinearize_index,
    make_variable,
    make_variables,
)
from kernelmill.ir.program import Kernel
from kernelmill.ir.tensor import C0, Array, Shape, TensorType, round_up
from kernelmill.ir.view import InputOperand, OutputOperand, View
from kernelmill.kernels.common.axes import get_memory_order
from kernelmill.kernels.common.cost import estimate_memory_cycles, estimate_operand_cycles
from kernelmill.kernels.common.registry import (
    BoundNode,
    Candidate,
    LayoutConstraint,
    register_schedules,
)
from kernelmill.kernels.common.vector_access import (
    VectorAccess,
    make_index_variables,
    offset_indices,
    replace_indices,
)
from kernelmill.kernels.interleave import can_interleave
from kernelmill.ops.resize import ResampleTable, Resize
from kernelmill.targets.target import Target
from kernelmill.tuning.schedule import Schedule

_MAX_LINE_FLOATS = 4096  # half of a small L1 cache
_MAX_TILE_FLOATS = 1024  # of several short lines


@dataclass(frozen=True)
class TableLayout:
    """Where the taps for one resampled axis lie in the `indices` and `weights` constants."""

    axis: int
    tap_count: int
    start: int
    stride: int

    def get_offset(self, tap: Index, output_index: Index) -> Index:
        return tap * self.stride + output_index + self.start


@dataclass(frozen=True)
class TableLookup:
    """Reads the variable `source_index`, an index of x, and possibly its weight."""

    source_index: Index
    table_offset: Index
    is_weighted: bool


@dataclass(frozen=True)
class Corner:
    """One of the lines of x that are blended: one tap of each outer table."""

    lookups: list[TableLookup]
    load: VectorAccess


@dataclass(frozen=True)
class ResampleLowering:
    """Both stages access element `i` of a line, from `column` on along the vector axis."""

    origin: list[Index]
    indices: list[Index]  # of the current line of y
    line_count: Index
    column_count: Index
    active_lane_count: Index
    line_offset: Index  # in scratch
    corners: list[Corner]  # of one unrolled iteration
    tap_offset: Index  # in the line table
    window_start_offset: Index  # in the line table
    store: VectorAccess


@dataclass(frozen=True)
class Resample(Kernel):
    """A task computes a few lines of y along `line_table.axis`, in two stages.

    It blends the lines of x that `outer_tables` select into scratch, and then resamples the blended
    lines. A trilinear 2x thus takes four FMAs per output instead of eight. `vector_axis` is the
    line axis, or an axis that is not resampled, of which a task takes `line_width` elements.
    """

    template = "resample.c.j2"
    x: InputOperand
    indices: InputOperand  # the bits of uint32_t
    weights: InputOperand
    y: OutputOperand
    line_table: TableLayout
    outer_tables: tuple[TableLayout, ...]
    vector_axis: int
    line_width: int
    # If not 0, the taps of an output vector lie in a window of this many vectors. The indices of
    # `line_table` are then relative to the window's start, which is stored as one more tap.
    window_vector_count: int

    @property
    def is_line_vectorized(self) -> bool:
        return self.vector_axis == self.line_table.axis

    @property
    def row_axis(self) -> int:
        """The axis that enumerates a task's lines."""
        y, line_axes = self.y.view, (self.vector_axis, self.line_table.axis)
        outer_axes = [axis for axis in get_memory_order(y) if axis not in line_axes]
        return max(reversed(outer_axes), key=lambda axis: y.shape[axis] > 1)

    @property
    def line_stride(self) -> int:
        """In scratch."""
        line_length = self.x.view.shape[self.line_table.axis]
        return round_up(line_length * self.line_width, self.target.vector_length)

    @property
    def row_tile(self) -> int:
        """Several short lines, because a window load stalls on recent stores that it overlaps."""
        if not (self.window_vector_count and self.target.is_hosted):
            return 1
        return max(1, min(_MAX_TILE_FLOATS // self.line_stride, self.y.view.shape[self.row_axis]))

    @property
    def tile_shape(self) -> Shape:
        shape, line_axis = self.y.view.shape, self.line_table.axis
        extents = {
            self.row_axis: self.row_tile,
            self.vector_axis: self.line_width,
            line_axis: shape[line_axis],
        }
        return tuple(extents.get(axis, 1) for axis in range(len(shape)))

    @property
    def corner_count(self) -> int:
        return prod(table.tap_count for table in self.outer_tables)

    @property
    def corner_unroll_factor(self) -> int:
        """The corners that one pass over a line blends."""
        return gcd(self.corner_count, 4)

    @property
    def scratch_floats(self) -> int:
        return (
            self.row_tile * self.line_stride + self.window_vector_count * self.target.vector_length
        )

    @property
    def lowering(self) -> ResampleLowering:
        y, table, vector_axis = self.y.view, self.line_table, self.vector_axis
        i, column, first_row, tap = make_variables("i column first_row tap")
        indices = make_index_variables(y.rank)
        element = replace_indices(offset_indices(indices, {vector_axis: column}), {table.axis: i})
        return ResampleLowering(
            origin=replace_indices(indices, {self.row_axis: first_row}),
            indices=indices,
            line_count=clamp_tile_extent(y.shape[self.row_axis], self.row_tile, first_row),
            column_count=clamp_tile_extent(
                y.shape[vector_axis], self.line_width, indices[vector_axis]
            ),
            active_lane_count=clamp_tile_extent(
                y.shape[vector_axis], self.target.vector_length, element[vector_axis]
            ),
            line_offset=i if self.is_line_vectorized else i * self.line_width + column,
            corners=[
                self._lower_corner(index, element) for index in range(self.corner_unroll_factor)
            ],
            tap_offset=table.get_offset(tap if table.tap_count > 1 else 0, i),
            window_start_offset=table.get_offset(table.tap_count, i),
            store=VectorAccess(
                "y", y, element, prefetch_distance=4096 if self.target.l2_bytes else None
            ),
        )

    def _lower_corner(self, index: int, element: list[Index]) -> Corner:
        """Corner `corner + index` of the element of y at `element`."""
        tap_counts = [table.tap_count for table in self.outer_tables]
        taps = delinearize_index(make_variable("corner") + index, tap_counts)
        lookups = {
            table.axis: TableLookup(
                source_index=make_variable(f"source{index}_{table.axis}"),
                table_offset=table.get_offset(tap, element[table.axis]),
                is_weighted=table.tap_count > 1,
            )
            for table, tap in zip(self.outer_tables, taps, strict=True)
        }
        sources = {axis: lookup.source_index for axis, lookup in lookups.items()}
        load = VectorAccess("x", self.x.view, replace_indices(element, sources))
        return Corner([*lookups.values()], load)

    @property
    def summary(self) -> str:
        tap_count = self.corner_count * self.line_table.tap_count
        tiles = f"tiles of {list(self.tile_shape)}"
        return f"resample {self.x.view} -> {self.y.view}, {tap_count} taps, {tiles}"

    @property
    def cycles(self) -> float:
        target, axis = self.target, self.line_table.axis
        load_count = self.x.view.shape[axis] / self.y.view.shape[axis] * self.corner_count
        blend_cycles = load_count * estimate_operand_cycles(target, self.x, self.vector_axis)
        tap_cycles = (
            (self.window_vector_count or target.vector_length) if self.is_line_vectorized else 1
        )
        store_cycles = estimate_operand_cycles(target, self.y, self.vector_axis)
        vector_cycles = blend_cycles + self.line_table.tap_count * tap_cycles + store_cycles
        compute_cycles = self.y.view.size / target.vector_length * vector_cycles
        return max(compute_cycles, estimate_memory_cycles(target, self.nbytes))


def create_resample_kernel(
    target: Target, x: View, y: OutputOperand, tables: Mapping[int, ResampleTable]
) -> Resample:
    # Two more axes of extent 1 serve as the line axis and the row axis, if no others are suitable.
    append_axes = partial(View.insert_axes, axis=x.rank, count=2)
    vector_axis = y.view.inner_axis
    x, y, tables = _merge_few_channels(
        target, append_axes(x), y.map_views(append_axes), vector_axis, tables
    )
    line_axis, line_width = (
        (vector_axis, 1) if vector_axis in tables else _select_line(target, x, y, vector_axis)
    )
    tables = {line_axis: ResampleTable.from_indices(np.arange(x.shape[line_axis])), **tables}

    def pack_by_tap(array: Array) -> Array:
        return np.pad(array.T, [(0, 0), (0, -len(array) % target.vector_length)], "edge")

    indices = {axis: pack_by_tap(table.indices) for axis, table in tables.items()}
    weights = {axis: pack_by_tap(table.weights) for axis, table in tables.items()}
    window_vector_count = 0
    if line_axis == vector_axis:
        window_vector_count, indices[line_axis] = _rebase_to_windows(target, indices[line_axis])
        weights[line_axis] = np.resize(weights[line_axis], indices[line_axis].shape)

    layouts, start = {}, 0
    for axis, array in indices.items():
        layouts[axis] = TableLayout(axis, tables[axis].indices.shape[1], start, array.shape[1])
        start += array.size

    def create_constant(name: str, dtype: type, arrays: Mapping[int, Array]) -> InputOperand:
        data = np.concatenate([*arrays.values()], None).astype(dtype).view(np.float32)
        return InputOperand(View.from_type(TensorType(data.shape), name, data))

    line_table = layouts.pop(line_axis)
    return Resample(
        target,
        InputOperand(x),
        create_constant("indices", np.uint32, indices),
        create_constant("weights", np.float32, weights),
        y,
        line_table,
        tuple(layouts.values()),
        vector_axis,
        line_width,
        window_vector_count,
    )


def _merge_few_channels(
    target: Target, x: View, y: OutputOperand, vector_axis: int, tables: Mapping[int, ResampleTable]
) -> tuple[View, OutputOperand, Mapping[int, ResampleTable]]:
    """With a few interleaved channels, merges a row of pixels and their channels into one line."""
    pixel_axis = max(tables, default=vector_axis)
    if vector_axis in tables or not all(
        can_interleave(target, operand, vector_axis, pixel_axis) for operand in (InputOperand(x), y)
    ):
        return x, y, tables
    merge = partial(View.merge, outer=pixel_axis, inner=vector_axis)
    channel_count = x.shape[vector_axis]
    outer_tables = dict(tables)
    pixel_table = outer_tables.pop(pixel_axis)
    indices = pixel_table.indices[:, None] * channel_count + np.arange(channel_count)[:, None]
    merged_table = ResampleTable(
        np.concatenate(indices), pixel_table.weights.repeat(channel_count, 0)
    )
    return merge(x), y.map_views(merge), {**outer_tables, vector_axis: merged_table}


def _select_line(target: Target, x: View, y: OutputOperand, vector_axis: int) -> tuple[int, int]:
    """The line axis and the line width, when `vector_axis` is not resampled."""
    shape = y.view.shape
    last_axis = max((i for i, n in enumerate(shape) if n > 1 and i != vector_axis), default=-1)
    # The output must use a large fraction of a line, and the line must stay in cache.
    is_suitable = x.shape[last_axis] <= min(4 * shape[last_axis], _MAX_LINE_FLOATS)
    axis = last_axis % x.rank if is_suitable else x.rank - 1
    if not target.is_hosted:
        return axis, target.vector_length
    is_blocked = vector_axis == 1 and any(view.block_stride for view in (x, *y.views))
    width = C0 if is_blocked else max(C0, _MAX_LINE_FLOATS // x.shape[axis] // C0 * C0)
    return axis, min(width, round_up(shape[vector_axis], target.vector_length))


def _rebase_to_windows(target: Target, indices: Array) -> tuple[int, Array]:
    """`Resample.window_vector_count`, and the matching `indices`, which have one row per tap."""
    vectors = indices.reshape(len(indices), -1, target.vector_length)
    starts = vectors.min((0, 2)).repeat(target.vector_length)
    vector_count = int((indices - starts).max()) // target.vector_length + 1
    if vector_count > target.vector_length // 2:  # a gather is then faster than shuffles
        return 0, indices
    return vector_count, np.vstack([indices - starts, starts])


@register_schedules(Resize, LayoutConstraint.STRIDES, epilogue=True)
def generate_resize_candidates(bound_node: BoundNode[Resize]) -> Iterator[Candidate]:
    (x,), (y,) = bound_node.inputs, bound_node.outputs
    tables = {axis: bound_node.op.compute_table(axis) for axis in bound_node.op.axes}
    kernel = create_resample_kernel(bound_node.target, x.view, y, tables)
    yield Candidate(Schedule("resample"), (kernel,))
