"""The identity of a candidate: an algorithm and its parameters."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from kernelmill.ir.tensor import Shape

Parameter = bool | int | str | Shape


@dataclass(frozen=True)
class Schedule:
    """Tuning records store the algorithm, the parameter names and the string values, so renaming
    one needs a migration. The order of `parameters`, most significant first, does not affect
    equality."""

    algorithm: str
    parameters: Mapping[str, Parameter] = field(default_factory=dict)

    def __hash__(self) -> int:
        return hash((self.algorithm, frozenset(self.parameters.items())))

    def with_parameters(self, **parameters: Parameter) -> "Schedule":
        """Omits flags that are False, so that a new flag does not invalidate stored schedules."""
        added = {name: value for name, value in parameters.items() if value is not False}
        return Schedule(self.algorithm, {**self.parameters, **added})

    @property
    def display_name(self) -> str:
        parameters = (
            name if value is True else f"{name}={format_parameter(value)}"
            for name, value in self.parameters.items()
        )
        return " ".join([self.algorithm, *parameters])


def format_parameter(value: Parameter) -> str:
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value)
