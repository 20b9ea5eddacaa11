"""The input of code generation: kernel calls in order, and an allocation for each buffer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from enum import Enum
from typing import Any, ClassVar, Self

from kernelmill.ir.problem import Problem
from kernelmill.ir.tensor import Array, round_up
from kernelmill.ir.view import Buffer, InputOperand, Operand, OutputOperand, View
from kernelmill.targets.target import Target
from kernelmill.tuning.schedule import Schedule
from kernelmill.tuning.workload import Workload


@dataclass(frozen=True)
class Kernel(ABC):
    """One parallel loop with all of its parameters. Equal kernels share one C function.

    Each field that holds an `Operand` becomes a pointer of that name.
    """

    template: ClassVar[str]  # in templates/kernels
    target: Target

    @property
    @abstractmethod
    def summary(self) -> str:
        """The problem and the tiles, for the kernel's opening comment and for reports."""

    @property
    @abstractmethod
    def cycles(self) -> float:
        """The estimated time on one core; per batch element for a run-time batch."""

    @property
    def flops(self) -> int:
        """The direct algorithm's operation count, for a compute-bound kernel."""
        return 0

    @property
    def scratch_floats(self) -> int:
        """The scratch size of each worker."""
        return 0

    @property
    def grain_size(self) -> int:
        """The number of consecutive tasks that share work, and so belong on one worker."""
        return 1

    @property
    def is_foldable(self) -> bool:
        """Whether to constant-fold the kernel when its inputs are constant."""
        return False

    def fold_constants(self) -> Array:
        """Computes the contents of the only output's buffer."""
        raise NotImplementedError

    @property
    def operands(self) -> dict[str, Operand]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Operand)}

    def with_views(self, change: Callable[[View], View]) -> Self:
        changed: dict[str, Any] = {
            name: operand.map_views(change) for name, operand in self.operands.items()
        }
        return replace(self, **changed)

    @property
    def reads(self) -> list[View]:
        operands = self.operands.values()
        inputs = [operand.view for operand in operands if isinstance(operand, InputOperand)]
        return inputs + [view for operand in operands for view in operand.fused_operands]

    @property
    def writes(self) -> list[View]:
        return [
            operand.view for operand in self.operands.values() if isinstance(operand, OutputOperand)
        ]

    @property
    def nbytes(self) -> int:
        """The compulsory memory traffic."""
        return sum(view.nbytes for view in self.reads + self.writes)


@dataclass(frozen=True, eq=False)
class Step:
    """One call of a kernel."""

    kernel: Kernel
    layer: str  # the name of the node that it serves: user-supplied text
    schedule: Schedule  # of the selected candidate
    workload: Workload
    tuned_schedule: Schedule | None = None  # the tuning record's, or its nearest successor
    scratch: Buffer | None = None  # the first worker's

    @property
    def algorithm(self) -> str:
        return self.schedule.display_name


class MemorySpace(Enum):
    TENSOR = "tensor"  # the caller's; the allocation's offset is its index in `Problem.tensors`
    CONSTANT = "constant"  # in the library's weights; `codegen` assigns the offset
    PACKED = "packed"  # written by `pack`, read by `run`
    WORKSPACE = "workspace"
    BATCH = "batch"  # after the workspace's fixed part; offsets are multiplied by the batch


@dataclass(frozen=True)
class Allocation:
    space: MemorySpace
    offset: int = 0


@dataclass(frozen=True, eq=False)
class Program:
    """A call's workspace is `fixed_bytes`, plus `bytes_per_batch_element` for each batch element,
    plus `thread_bytes` for each thread after the first.
    """

    problem: Problem
    target: Target
    pack: tuple[Step, ...]  # reads only the problem's weights, and needs no workspace
    run: tuple[Step, ...]
    allocations: Mapping[Buffer, Allocation]
    packed_bytes: int
    fixed_bytes: int
    bytes_per_batch_element: int
    thread_bytes: int

    @property
    def arena_bytes(self) -> int:
        """Bounds `km_workspace_size` for a batch of 1, one thread and dense tensors."""
        alignment = self.target.alignment
        return (
            round_up(self.packed_bytes, alignment)
            + self.fixed_bytes
            + self.bytes_per_batch_element
            + alignment
            - 1
        )
