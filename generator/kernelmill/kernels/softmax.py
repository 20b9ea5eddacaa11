"""Softmax along any axis, in three passes over a row that stays in the cache."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from kernelmill.ir.index_expr import (
    Index,
    clamp_tile_extent,
    make_variable,
)
from kernelmill.ir.program import Kernel
from kernelmill.ir.tensor import Shape, ceil_div
from kernelmill.ir.view import InputOperand, OutputOperand
from kernelmill.kernels.common.axes import get_memory_order, merge_axes
from kernelmill.kernels.common.cost import estimate_memory_cycles, estimate_operand_cycles
from kernelmill.kernels.common.loop_fission import get_row_tile
from kernelmill.kernels.common.registry import (
    BoundNode,
    Candidate,
    LayoutConstraint,
    register_schedules,
)
from kernelmill.kernels.common.vector_access import (
    VectorAccess,
    make_index_variables,
)
from kernelmill.kernels.norm.moments import CHAIN_LENGTH
from kernelmill.ops.reduce import Softmax
from kernelmill.tuning.schedule import Schedule

_MAX_BARE_METAL_SCRATCH_FLOATS = 256
_MAX_STRIDED_ROW_LENGTH = 5


@dataclass(frozen=True)
class SoftmaxLowering:
    """All three passes access the vector at `indices`."""

    indices: list[Index]
    task_axes: list[int]  # outermost first
    active_lane_count: Index  # if each lane holds a different row
    scratch_offset: Index
    load: VectorAccess
    store: VectorAccess
    max_pass_prefetches: list[VectorAccess]
    sum_pass_prefetches: list[VectorAccess]


@dataclass(frozen=True)
class SoftmaxRows(Kernel):
    """A task is one row if `vector_axis` is `axis`, and otherwise one row in each lane."""

    template = "softmax.c.j2"
    x: InputOperand
    y: OutputOperand
    is_log: bool
    axis: int
    vector_axis: int
    axis_order: Shape  # outermost first

    @property
    def reduces_lanes(self) -> bool:
        return self.vector_axis == self.axis

    @property
    def row_length(self) -> int:
        return self.y.view.shape[self.axis]

    @property
    def step(self) -> int:
        """The elements of a row in one load."""
        return self.target.vector_length if self.reduces_lanes else 1

    @property
    def summation_block(self) -> int:
        """The elements of a row that are summed before their sum is added to the row's."""
        return CHAIN_LENGTH * self.step

    @property
    def tile_shape(self) -> Shape:
        tile_shape = [1] * self.y.view.rank
        tile_shape[self.vector_axis] = self.target.vector_length
        tile_shape[self.axis] = self.row_length
        return tuple(tile_shape)

    @property
    def row_floats(self) -> int:
        return ceil_div(self.row_length, self.step) * self.target.vector_length

    @property
    def row_tile(self) -> int:
        return get_row_tile(self.target, self.row_floats) if self.reduces_lanes else 1

    @property
    def grain_size(self) -> int:
        return self.row_tile

    @property
    def caches_inputs(self) -> bool:
        """Otherwise later passes reload x, which is as cheap or does not fit in scratch."""
        return self._fits_in_scratch and (self.x.is_fused or not self.reduces_lanes)

    @property
    def caches_exponentials(self) -> bool:
        return self._fits_in_scratch and not self.is_log

    @property
    def scratch_floats(self) -> int:
        return (
            self.row_tile * self.row_floats if self.caches_inputs or self.caches_exponentials else 0
        )

    @property
    def _fits_in_scratch(self) -> bool:
        target = self.target
        capacity = target.l2_bytes // 4 if target.is_hosted else _MAX_BARE_METAL_SCRATCH_FLOATS
        return self.row_floats <= capacity

    @property
    def lowering(self) -> SoftmaxLowering:
        x, y, target = self.x.view, self.y.view, self.target
        indices = make_index_variables(y.rank)
        load, store = VectorAccess("x", x, indices), VectorAccess("y", y, indices)

        def create_prefetches(x_distance: int, y_distance: int) -> list[VectorAccess]:
            return [
                replace(load, prefetch_distance=x_distance),
                replace(store, prefetch_distance=y_distance),
            ]

        max_pass_prefetches, sum_pass_prefetches = [], []
        if not self.reduces_lanes and target.l2_bytes:
            # A task accesses one vector of each of many cache lines: prefetch for a later task.
            max_pass_prefetches = create_prefetches(256, 256)
        elif self.reduces_lanes and x.is_dense and 0 < target.l2_bytes < self.nbytes:
            # The exponentials hide the latency of the next rows of x and the current rows of y.
            sum_pass_prefetches = create_prefetches(
                self.row_tile * self.row_length * x.dtype.size, 0
            )
        row_offset = make_variable("row") * self.row_floats
        return SoftmaxLowering(
            indices=indices,
            task_axes=[axis for axis in self.axis_order if axis != self.axis],
            active_lane_count=clamp_tile_extent(
                y.get_extent(self.vector_axis), target.vector_length, indices[self.vector_axis]
            ),
            scratch_offset=row_offset + indices[self.axis] * (target.vector_length // self.step),
            load=load,
            store=store,
            max_pass_prefetches=max_pass_prefetches,
            sum_pass_prefetches=sum_pass_prefetches,
        )

    @property
    def summary(self) -> str:
        return (
            f"{'log ' * self.is_log}softmax along axis {self.axis}: {self.x.view} -> {self.y.view}"
        )

    @property
    def cycles(self) -> float:
        operand_cycles = sum(
            estimate_operand_cycles(self.target, operand, self.vector_axis)
            for operand in (self.x, self.y)
        )
        vector_count = self.y.view.size / self.target.vector_length
        compute_cycles = vector_count * (operand_cycles + 16 / self.target.fmas_per_cycle)
        return max(compute_cycles, estimate_memory_cycles(self.target, self.nbytes))


@register_schedules(Softmax, LayoutConstraint.STRIDES, prologue=True, epilogue=True)
def generate_softmax_candidates(bound_node: BoundNode[Softmax]) -> Iterator[Candidate]:
    (x,), (y,) = bound_node.inputs, bound_node.outputs
    axis, axis_order = bound_node.op.axis % y.view.rank, get_memory_order(y.view)
    x, y = merge_axes(x, y, (i for i in axis_order if i != axis and y.view.shape[i] > 1))
    shape, vector_axis = y.view.shape, y.view.inner_axis
    outer_axes = [
        i for i in axis_order if i != axis and shape[i] >= bound_node.target.vector_length
    ]
    # A short row would leave most lanes idle, so strided loads across rows are faster.
    max_length = min(bound_node.target.vector_length, _MAX_STRIDED_ROW_LENGTH)
    if vector_axis == axis and outer_axes and shape[axis] <= max_length and not y.view.block_stride:
        vector_axis = outer_axes[-1]
    yield Candidate(
        Schedule("softmax"),
        (SoftmaxRows(bound_node.target, x, y, bound_node.op.log, axis, vector_axis, axis_order),),
    )
