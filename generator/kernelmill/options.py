"""The user's options for the planner."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from kernelmill.ir.tensor import DType
from kernelmill.tuning.schedule import Schedule
from kernelmill.tuning.workload import Workload


@dataclass(frozen=True)
class Options:
    storage: DType | None = None  # of a model's weights and inner activations
    ram_budget: int | None = None  # bytes of workspace, on one thread
    choices: Mapping[Workload, Schedule] = field(default_factory=dict)  # a tuning record
    algorithm: str | None = None  # for convolutions: a prefix of the schedules' names
