"""Copies between any two views, with fused elementwise expressions."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from kernelmill.ir.expr import make_operand
from kernelmill.ir.index_expr import (
    Index,
    clamp_tile_extent,
    make_variable,
    make_variables,
)
from kernelmill.ir.program import Kernel
from kernelmill.ir.tensor import C0, Shape, round_up
from kernelmill.ir.view import AccessPattern, InputOperand, OutputOperand, View
from kernelmill.kernels.common.axes import get_memory_order, merge_axes
from kernelmill.kernels.common.cost import estimate_memory_cycles, estimate_operand_cycles
from kernelmill.kernels.common.loop_fission import get_fission_size
from kernelmill.kernels.common.registry import (
    BoundNode,
    Candidate,
    LayoutConstraint,
    register_schedules,
)
from kernelmill.kernels.common.vector_access import (
    ACTIVE_LANE_COUNT,
    VectorAccess,
    make_index_variables,
    offset_indices,
)
from kernelmill.kernels.interleave import create_interleave_kernel
from kernelmill.ops.pointwise import Pointwise
from kernelmill.targets.target import Target
from kernelmill.tuning.schedule import Schedule

_TASK_ELEMENTS = 8192
_MAX_SEQUENTIAL_STRIDE_BYTES = 64


@dataclass(frozen=True)
class MapLowering:
    """The loops over a tile. Each iteration copies `row_step` by `column_step` elements."""

    origin: list[Index]
    row_count: Index
    column_count: Index
    row_step: int
    column_step: int
    load: VectorAccess
    store: VectorAccess
    active_lane_count: Index  # of `store`
    transpose_height: Index  # the active lanes of `load`, in a transposed copy


@dataclass(frozen=True)
class Map(Kernel):
    """A task copies a tile with rows along `row_axis` and columns along `vector_axis`."""

    template = "map.c.j2"
    x: InputOperand
    y: OutputOperand
    vector_axis: int  # of y
    row_axis: int
    is_transposed: bool  # x is vectorized along `row_axis`
    axis_order: Shape  # outermost first
    tile_shape: Shape

    @property
    def load_axis(self) -> int:
        return self.row_axis if self.is_transposed else self.vector_axis

    @property
    def fission_shape(self) -> tuple[int, int] | None:
        """The rows and columns of the buffer between a prologue and a long epilogue."""
        fission_size = get_fission_size(self.target, self.y)
        # An f32 copy is bound by the caches, and batching its loads makes it slower.
        if (
            self.is_transposed
            or not (fission_size and self.x.is_fused)
            or self.x.view.dtype.size == 4
        ):
            return None
        width = min(self.tile_shape[self.vector_axis], self.y.view.shape[self.vector_axis])
        column_count = min(round_up(width, self.target.vector_length), fission_size)
        return fission_size // column_count, column_count

    @property
    def column_unroll_factor(self) -> int:
        """The vectors of a channel block: unrolled, each address advances only once per row."""
        is_channel_block = self.tile_shape[self.vector_axis] == C0 and not self.is_transposed
        vector_length = self.target.vector_length
        return C0 // vector_length if is_channel_block and vector_length > 1 else 1

    @property
    def transpose_unroll_factor(self) -> int:
        return 1 if self.x.is_fused or self.y.is_fused else 16

    def _get_prefetch_distance(self, view: View, outer_axis: int) -> int | None:
        """In bytes. None if `view` fits in cache, where the hardware prefetcher does as well."""
        # A transpose accesses only about one cache line of each of many rows.
        stride_bytes = view.strides[outer_axis] * view.dtype.size
        is_scattered = self.is_transposed and stride_bytes > _MAX_SEQUENTIAL_STRIDE_BYTES
        cache_bytes = self.target.l2_bytes if is_scattered else self.target.l3_bytes // 2
        return (256 if is_scattered else 2048) if 0 < cache_bytes < view.nbytes else None

    @property
    def lowering(self) -> MapLowering:
        x, y, vector_length = self.x.view, self.y.view, self.target.vector_length
        origin = make_index_variables(y.rank)
        row, column, i, j = make_variables("row column i j")

        def get_indices(row_offset: Index, column_offset: Index) -> list[Index]:
            offsets = {self.row_axis: row + row_offset, self.vector_axis: column + column_offset}
            return offset_indices(origin, offsets)

        def clamp_extent(axis: int, tile_size: int, indices: list[Index]) -> Index:
            return clamp_tile_extent(y.shape[axis], tile_size, indices[axis])

        if self.is_transposed:
            row_step = column_step = vector_length
            x_indices, y_indices = get_indices(0, i), get_indices(i, 0)
        else:
            row_step, column_step = self.fission_shape or (1, vector_length)
            x_indices = y_indices = get_indices(i, j) if self.fission_shape else get_indices(0, 0)
        x_lane_count = make_variable("height") if self.is_transposed else ACTIVE_LANE_COUNT
        x_distance = self._get_prefetch_distance(x, self.vector_axis)
        y_distance = self._get_prefetch_distance(y, self.row_axis)
        return MapLowering(
            origin=origin,
            row_count=clamp_extent(self.row_axis, self.tile_shape[self.row_axis], origin),
            column_count=clamp_extent(self.vector_axis, self.tile_shape[self.vector_axis], origin),
            row_step=row_step,
            column_step=column_step,
            load=VectorAccess("x", x, x_indices, x_lane_count, x_distance),
            store=VectorAccess("y", y, y_indices, prefetch_distance=y_distance),
            active_lane_count=clamp_extent(self.vector_axis, vector_length, y_indices),
            transpose_height=clamp_extent(self.row_axis, vector_length, x_indices),
        )

    @property
    def summary(self) -> str:
        return f"map {self.x.view} -> {self.y.view}, tiles of {list(self.tile_shape)}"

    @property
    def cycles(self) -> float:
        operand_cycles = sum(
            estimate_operand_cycles(self.target, operand, self.vector_axis)
            for operand in (self.x, self.y)
        )
        compute_cycles = self.y.view.size / self.target.vector_length * operand_cycles / 2
        memory_cycles = estimate_memory_cycles(self.target, self.nbytes)
        # A transpose stalls on its cache lines, because they come from many rows.
        if self.is_transposed:
            return compute_cycles + memory_cycles
        return max(compute_cycles, memory_cycles)


def create_map_kernels(target: Target, x: InputOperand, y: OutputOperand) -> tuple[Kernel, ...]:
    """The kernels that broadcast and copy x to y; none if both are the same unfused view."""
    x = x.map_views(lambda view: view.broadcast(y.view.shape))
    if x.view.is_same(y.view) and not x.is_fused and not y.is_fused:
        return ()
    rank = y.view.rank
    pad_rank = partial(View.insert_axes, axis=rank, count=max(0, 3 - rank))
    x, y = x.map_views(pad_rank), y.map_views(pad_rank)
    x, y = merge_axes(x, y, [axis for axis in get_memory_order(y.view) if y.view.shape[axis] > 1])

    shape, axis_order, vector_axis = y.view.shape, get_memory_order(y.view), y.view.inner_axis
    outer_axes = [
        axis for axis in axis_order if axis != vector_axis and not (axis == 0 and y.view.batched)
    ]
    row_axis = max(reversed(outer_axes), key=lambda axis: shape[axis] > 1)
    x_axis = x.view.inner_axis
    is_transposed = (
        target.vector_length > 1
        and x.view.get_access_pattern(vector_axis) is AccessPattern.STRIDED
        and x_axis in outer_axes
        and shape[x_axis] > 1
        and x.view.get_access_pattern(x_axis) is AccessPattern.CONTIGUOUS
    )
    if is_transposed and (
        kernel := create_interleave_kernel(target, x, y, x_axis, vector_axis, axis_order)
    ):
        return (kernel,)
    if is_transposed:
        row_axis = x_axis
    tile_shape = [1] * len(shape)
    is_blocked = vector_axis == 1 and any(view.block_stride for view in x.views + y.views)
    tile_shape[vector_axis] = C0 if is_blocked else 4 * C0 if is_transposed else _TASK_ELEMENTS
    tile_shape[row_axis] = _TASK_ELEMENTS // min(tile_shape[vector_axis], shape[vector_axis])
    if is_transposed:
        tile_shape[row_axis] = C0 if x.view.block_stride else tile_shape[row_axis] // C0 * C0
    return (Map(target, x, y, vector_axis, row_axis, is_transposed, axis_order, tuple(tile_shape)),)


@register_schedules(Pointwise, LayoutConstraint.STRIDES, epilogue=True)
def generate_elementwise_candidates(bound_node: BoundNode[Pointwise]) -> Iterator[Candidate]:
    """After fusion, each pointwise node is an identity with an epilogue."""
    (x,), (y,) = bound_node.inputs, bound_node.outputs
    views = [x.view.broadcast(y.view.shape), *y.fused_operands]
    # Only the input operand supports a transpose, so a non-contiguous view becomes that operand.
    is_strided = (
        [view.get_access_pattern(y.view.inner_axis) is AccessPattern.STRIDED for view in views]
        if y.view.rank
        else []
    )
    input_index = is_strided.index(True) if any(is_strided) else 0
    permutation = list(range(len(views)))
    permutation[0], permutation[input_index] = input_index, 0
    expr = y.expr.substitute([make_operand(i) for i in permutation])
    output = OutputOperand(y.view, expr, tuple(views[i] for i in permutation[1:]))
    yield Candidate(
        Schedule("elementwise"),
        create_map_kernels(bound_node.target, InputOperand(views[input_index]), output),
    )
