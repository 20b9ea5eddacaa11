"""affine_grid: one FMA per output vector, computed in the interleaved order of the output."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from kernelmill.ir.index_expr import Index
from kernelmill.ir.program import Kernel
from kernelmill.ir.tensor import ceil_div
from kernelmill.ir.view import InputOperand, OutputOperand
from kernelmill.kernels.common.cost import estimate_memory_cycles
from kernelmill.kernels.common.registry import BoundNode, Candidate, register_schedules
from kernelmill.kernels.grid.axes import GridAxis, get_grid_axes
from kernelmill.ops.grid import AffineGrid
from kernelmill.tuning.schedule import Schedule

_POINTS_PER_TASK = 4096


@dataclass(frozen=True)
class GenerateAffineGrid(Kernel):
    """A task is `row_tile` rows. An iteration stores `vector_length` points in `rank` vectors."""

    template = "grid/affine.c.j2"
    op: AffineGrid
    theta: InputOperand
    y: OutputOperand

    @property
    def rank(self) -> int:
        return len(self.op.size)

    @property
    def axes(self) -> list[GridAxis]:
        return get_grid_axes(self.op)

    @property
    def row_count(self) -> int:
        return prod(self.op.size[:-1])

    @property
    def row_tile(self) -> int:
        return ceil_div(_POINTS_PER_TASK, self.op.size[-1])

    @property
    def task_shape(self) -> list[Index]:
        return [self.y.view.get_extent(0), ceil_div(self.row_count, self.row_tile)]

    @property
    def theta_row_offsets(self) -> list[int]:
        """For each element that an iteration stores, the offset of its row of theta."""
        element_count = self.rank * self.target.vector_length
        return [i % self.rank * (self.rank + 1) for i in range(element_count)]

    @property
    def numerator_offsets(self) -> list[int]:
        """For each element that an iteration stores, its x numerator less that of the first."""
        return [i // self.rank * 2 for i in range(self.rank * self.target.vector_length)]

    @property
    def summary(self) -> str:
        return f"affine_grid {self.theta.view} -> {self.y.view}, {self.row_tile} rows per task"

    @property
    def cycles(self) -> float:
        return max(
            self.y.view.size / self.target.vector_length,
            estimate_memory_cycles(self.target, self.nbytes),
        )


@register_schedules(AffineGrid)
def generate_affine_grid_candidates(bound_node: BoundNode[AffineGrid]) -> Iterator[Candidate]:
    (theta,), (y,) = bound_node.inputs, bound_node.outputs
    kernel = GenerateAffineGrid(bound_node.target, bound_node.op, theta, y)
    yield Candidate(Schedule("affine_grid"), (kernel,))
