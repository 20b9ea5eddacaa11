"""mhc_sinkhorn, vectorized along the tokens."""

from collections.abc import Iterator
from dataclasses import dataclass

from kernelmill.ir.program import Kernel
from kernelmill.ir.view import InputOperand, OutputOperand
from kernelmill.kernels.common.registry import BoundNode, Candidate, register_schedules
from kernelmill.ops.mhc import MhcSinkhorn
from kernelmill.tuning.schedule import Schedule


@dataclass(frozen=True)
class Sinkhorn(Kernel):
    """A task is `vector_length` tokens."""

    template = "mhc/sinkhorn.c.j2"
    op: MhcSinkhorn
    x: InputOperand
    y: OutputOperand

    @property
    def entry_count(self) -> int:
        return self.x.view.shape[1] ** 2

    @property
    def scratch_floats(self) -> int:
        return self.entry_count * self.target.vector_length

    @property
    def summary(self) -> str:
        return f"mhc_sinkhorn {self.x.view}, {self.op.num_iters} iterations"

    @property
    def cycles(self) -> float:
        return self.x.view.size * (2 + 4 * self.op.num_iters / self.target.vector_length)


@register_schedules(MhcSinkhorn)
def generate_mhc_sinkhorn_candidates(bound_node: BoundNode[MhcSinkhorn]) -> Iterator[Candidate]:
    (x,), (y,) = bound_node.inputs, bound_node.outputs
    yield Candidate(Schedule("mhc_sinkhorn"), (Sinkhorn(bound_node.target, bound_node.op, x, y),))
