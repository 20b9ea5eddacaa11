"""Maps each operator to its candidate generator. Each kernel module registers its own."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cache
from typing import Any, Generic, TypeVar

from kernelmill import kernels
from kernelmill.ir.graph import Op
from kernelmill.ir.program import Kernel
from kernelmill.ir.view import InputOperand, OutputOperand, View
from kernelmill.targets.target import Target
from kernelmill.tuning.matching import match_algorithm
from kernelmill.tuning.schedule import Schedule

OpT = TypeVar("OpT", bound=Op)


@dataclass(frozen=True)
class BoundNode(Generic[OpT]):
    """A node whose operands are bound to views. A temporary is a new `View.from_type(...)`."""

    op: OpT
    inputs: tuple[InputOperand, ...]  # the first carries the prologue
    outputs: tuple[OutputOperand, ...]  # the first carries the epilogue
    target: Target
    algorithm: str | None = None  # the user's choice, for generators that combine candidates
    is_tuned: bool = False  # whether a tuning record has an entry for the node


@dataclass(frozen=True)
class Candidate:
    schedule: Schedule
    kernels: tuple[Kernel, ...]

    @property
    def cycles(self) -> float:
        return sum(kernel.cycles for kernel in self.kernels)


def filter_candidates(candidates: Sequence[Candidate], prefix: str) -> list[Candidate]:
    """Returns the candidates that a user's `algorithm` allows."""
    allowed = match_algorithm(prefix, [candidate.schedule for candidate in candidates])
    return [candidate for candidate in candidates if candidate.schedule in allowed]


class LayoutConstraint(Enum):
    """The views that an algorithm accepts. A spec may also require any documented layout."""

    DENSE = "dense"  # row-major only
    STRIDES = "strides"  # any view; the first output is best in the first input's layout
    CHANNELS = "channels"  # any view; best with channels innermost


@dataclass(frozen=True)
class Algorithm:
    generate_candidates: Callable[[BoundNode[Any]], Iterable[Candidate]]
    layout_constraint: LayoutConstraint
    prologue: bool  # whether elementwise expressions can be fused into the input, and the output
    epilogue: bool
    # For a data movement operator: returns its output as a view of its input, if possible.
    alias: Callable[[Any, View], View | None] | None


CandidateGenerator = Callable[[BoundNode[OpT]], Iterable[Candidate]]

_ALGORITHMS: dict[type[Op], Algorithm] = {}


def register_schedules(
    op: type[OpT],
    layout_constraint: LayoutConstraint = LayoutConstraint.DENSE,
    *,
    prologue: bool = False,
    epilogue: bool = False,
    alias: Callable[[OpT, View], View | None] | None = None,
) -> Callable[[CandidateGenerator[OpT]], CandidateGenerator[OpT]]:
    def register(generator: CandidateGenerator[OpT]) -> CandidateGenerator[OpT]:
        _ALGORITHMS[op] = Algorithm(generator, layout_constraint, prologue, epilogue, alias)
        return generator

    return register


def get_algorithm(op: Op) -> Algorithm:
    _import_kernel_modules()
    return next(_ALGORITHMS[op_class] for op_class in type(op).__mro__ if op_class in _ALGORITHMS)


@cache
def _import_kernel_modules() -> None:
    for module in pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}."):
        importlib.import_module(module.name)
