"""Tree reductions: each stage reduces tiles small enough for an accurate f32 sum."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

from kernelmill.ir.expr import IDENTITY, make_call
from kernelmill.ir.index_expr import (
    Index,
    clamp_tile_extent,
    make_variable,
)
from kernelmill.ir.program import Kernel
from kernelmill.ir.tensor import C0, Layout, Shape, TensorType, ceil_div
from kernelmill.ir.view import InputOperand, OutputOperand, View
from kernelmill.kernels.common.axes import get_memory_order, merge_axes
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
from kernelmill.kernels.map import create_map_kernels
from kernelmill.kernels.norm.moments import CHAIN_LENGTH, CHAINS
from kernelmill.ops.reduce import Reduce
from kernelmill.targets.target import Target
from kernelmill.tuning.schedule import Schedule


@dataclass(frozen=True)
class ReducedAxisLoop:
    """`index` runs from `start` to the variable `end`, which is `start + extent`."""

    index: Index
    start: Index
    end: Index
    extent: Index


@dataclass(frozen=True)
class ReduceLowering:
    origin: list[Index]
    loops: list[ReducedAxisLoop]  # outermost first
    loads: list[list[VectorAccess]]  # by accumulator chain, then by result vector
    tail_load: VectorAccess  # the last, partial vector of a reduced vector axis
    stores: list[VectorAccess]  # by result vector
    tail_width: int  # of the last tile along the vector axis, if it is partial


@dataclass(frozen=True)
class ReduceTiles(Kernel):
    """A task reduces one tile of x: to an element, or to a few vectors if `vector_axis` is kept."""

    template = "reduce.c.j2"
    x: InputOperand
    y: OutputOperand
    reduction_op: str  # a function of the SIMD layer
    reduced_axes: Shape  # outermost first
    vector_axis: int
    axis_order: Shape  # outermost first
    tile_shape: Shape

    @property
    def reduces_lanes(self) -> bool:
        return self.vector_axis in self.reduced_axes

    @property
    def result_vector_count(self) -> int:
        width = self.tile_shape[self.vector_axis]
        return 1 if self.reduces_lanes else ceil_div(width, self.target.vector_length)

    @property
    def chain_count(self) -> int:
        """The independent accumulators of each result vector."""
        return CHAINS // self.result_vector_count

    @property
    def step(self) -> int:
        """The elements of the innermost reduced axis in one load."""
        return self.target.vector_length if self.reduces_lanes else 1

    @property
    def prefetch_distance(self) -> int | None:
        """In bytes, to a later tile, if a tile reads only a few cache lines of each row."""
        is_strided = self.x.view.strides[self.reduced_axes[-1]] > self.tile_shape[self.vector_axis]
        return 256 if is_strided and self.target.l2_bytes else None

    @property
    def lowering(self) -> ReduceLowering:
        x, y, vector_length = self.x.view, self.y.view, self.target.vector_length
        origin = make_index_variables(x.rank, "origin")
        loops = {
            axis: ReducedAxisLoop(
                index=make_variable(f"i{axis}"),
                start=origin[axis],
                end=make_variable(f"end{axis}"),
                extent=make_variable("width")
                if axis == self.vector_axis
                else clamp_tile_extent(x.shape[axis], self.tile_shape[axis], origin[axis]),
            )
            for axis in self.reduced_axes
        }
        x_indices = replace_indices(origin, {axis: loop.index for axis, loop in loops.items()})
        y_indices = replace_indices(
            origin, {axis: origin[axis] // self.tile_shape[axis] for axis in loops}
        )

        def get_accesses(
            operand_name: str,
            view: View,
            indices: list[Index],
            lane_count: int,
            distance: int | None = None,
        ) -> list[VectorAccess]:
            return [
                VectorAccess(
                    operand_name,
                    view,
                    offset_indices(indices, {self.vector_axis: v * vector_length}),
                    lane_count if self.reduces_lanes else make_variable(f"lanes{v}"),
                    distance,
                )
                for v in range(self.result_vector_count)
            ]

        chain_indices = (
            offset_indices(x_indices, {self.reduced_axes[-1]: chain * self.step})
            for chain in range(self.chain_count)
        )
        return ReduceLowering(
            origin=origin,
            loops=[*loops.values()],
            loads=[
                get_accesses("x", x, indices, vector_length, self.prefetch_distance)
                for indices in chain_indices
            ],
            tail_load=VectorAccess("x", x, x_indices),
            stores=get_accesses("y", y, y_indices, 1),
            tail_width=x.shape[self.vector_axis] % self.tile_shape[self.vector_axis],
        )

    @property
    def summary(self) -> str:
        return (
            f"{self.reduction_op} tiles of {list(self.tile_shape)}: {self.x.view} -> {self.y.view}"
        )

    @property
    def cycles(self) -> float:
        load_cycles = estimate_operand_cycles(self.target, self.x, self.vector_axis)
        compute_cycles = self.x.view.size / self.target.vector_length * load_cycles / 2
        return max(compute_cycles, estimate_memory_cycles(self.target, self.nbytes))


@register_schedules(Reduce, LayoutConstraint.STRIDES, prologue=True, epilogue=True)
def generate_reduce_candidates(bound_node: BoundNode[Reduce]) -> Iterator[Candidate]:
    (x,), (y,), kind = bound_node.inputs, bound_node.outputs, bound_node.op.kind
    axes = [axis for axis in bound_node.op.normalize_axes(x.view.rank) if x.view.shape[axis] > 1]
    if kind == "l2":
        x, y = replace(x, expr=x.expr * x.expr), y.prepend_expr(make_call("sqrt", IDENTITY))
    elif kind == "mean":
        y = y.prepend_expr(IDENTITY / prod(x.view.shape[axis] for axis in axes))
    reduction_op = kind if kind in ("max", "min") else "add"
    yield Candidate(
        Schedule("reduce"), tuple(_create_stages(bound_node.target, x, y, reduction_op))
    )


def _create_stages(
    target: Target, x: InputOperand, y: OutputOperand, reduction_op: str
) -> Iterator[Kernel]:
    if x.view.shape == y.view.shape:
        yield from create_map_kernels(target, x, y)
        return
    if y.view.block_stride and x.view.inner_axis != 1:
        result = View.from_type(TensorType(y.view.shape, batched=y.view.batched), "reduced")
        yield from _create_stages(target, x, OutputOperand(result), reduction_op)
        yield from create_map_kernels(target, InputOperand(result), y)
        return

    def get_nonunit_axes(is_reduced: bool) -> list[int]:
        shape = x.view.shape
        axes = (axis for axis in get_memory_order(x.view) if shape[axis] > 1)
        return [axis for axis in axes if (y.view.shape[axis] == 1) == is_reduced]

    x, y = merge_axes(x, y, get_nonunit_axes(is_reduced=True))
    x, y = merge_axes(x, y, get_nonunit_axes(is_reduced=False))
    shape, vector_axis = x.view.shape, x.view.inner_axis
    axes = tuple(sorted(get_nonunit_axes(is_reduced=True), key=lambda axis: axis == vector_axis))
    tile_shape = [1] * len(shape)
    if vector_axis not in axes and not (vector_axis == 0 and x.view.batched):
        tile_shape[vector_axis] = min(
            shape[vector_axis], CHAINS * target.vector_length, C0 if x.view.block_stride else 64
        )
    # Each lane of each accumulator sums at most CHAIN_LENGTH terms.
    capacity = CHAIN_LENGTH * (CHAINS // ceil_div(tile_shape[vector_axis], target.vector_length))
    for axis in reversed(axes):
        width = target.vector_length if axis == vector_axis else 1
        tile_shape[axis] = min(shape[axis], capacity * width)
        capacity = max(1, capacity // ceil_div(tile_shape[axis], width))

    result_shape = tuple(
        ceil_div(n, tile_shape[i]) if i in axes else n for i, n in enumerate(shape)
    )
    layout = Layout.CHANNELS_LAST if vector_axis == 1 and vector_axis not in axes else Layout.PLAIN
    partials = View.from_type(
        TensorType(result_shape, layout=layout, batched=x.view.batched), "partially reduced"
    )
    output = y if result_shape == y.view.shape else OutputOperand(partials)
    yield ReduceTiles(
        target,
        x,
        output,
        reduction_op,
        axes,
        vector_axis,
        get_memory_order(x.view),
        tuple(tile_shape),
    )
    if output is not y:
        yield from _create_stages(target, InputOperand(partials), y, reduction_op)
