"""The key of a tuning entry: an operator with its attributes and tensors, on a target."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from math import isfinite
from typing import Any

import numpy as np

from kernelmill.ir.graph import Op
from kernelmill.ir.tensor import DType, Layout, Shape, format_type
from kernelmill.ir.view import InputOperand, OutputOperand

Attribute = bool | int | float | str | tuple["Attribute", ...] | None

# A record stores an operator's class name in snake case, and its field names, except for these.
# After renaming a class or a field, map the new name to the stored one here.
_SERIALIZED_NAMES = {
    "MatMul": "matmul",
}


@dataclass(frozen=True)
class WorkloadTensor:
    dtype: DType
    shape: Shape  # with a leading extent of 1 if `is_batched`
    layout: Layout
    is_batched: bool
    is_fused: bool  # whether it has a prologue or an epilogue


@dataclass(frozen=True)
class Workload:
    target: str
    operator: str
    attributes: frozenset[tuple[str, Attribute]]
    inputs: tuple[WorkloadTensor, ...]
    outputs: tuple[WorkloadTensor, ...]

    @property
    def display_name(self) -> str:
        x = self.inputs[0]
        operator = f"conv{len(x.shape) - 2}d" if self.operator == "conv" else self.operator
        return f"{operator} {format_type(x.dtype, x.shape, x.is_batched)} on {self.target}"


def create_workload(
    target_name: str, op: Op, inputs: Sequence[InputOperand], outputs: Sequence[OutputOperand]
) -> Workload:
    class_name = type(op).__name__
    return Workload(
        target_name,
        _SERIALIZED_NAMES.get(class_name) or to_snake_case(class_name),
        freeze_attributes(_collect_attributes(op)),
        tuple(map(_describe_operand, inputs)),
        tuple(map(_describe_operand, outputs)),
    )


def to_snake_case(name: str) -> str:
    return re.sub(r"(?<=.)(?=[A-Z])", "_", name).lower()


def freeze_attributes(attributes: Mapping[str, object]) -> frozenset[tuple[str, Attribute]]:
    return frozenset((name, _freeze_value(value)) for name, value in attributes.items())


def _freeze_value(value: object) -> Attribute:
    """Returns a hashable value that a round trip through JSON preserves."""
    match value:
        case np.ndarray() | np.generic():
            return _freeze_value(value.tolist())
        case Enum():
            return _freeze_value(value.value)
        case float() if not isfinite(value):
            return str(value)
        case None | int() | float() | str():
            return value
        case range():
            return value.start, value.stop, value.step
        case Mapping():
            return _freeze_value(sorted(value.items()))
        case tuple() | list():
            return tuple(map(_freeze_value, value))
    raise TypeError(f"unsupported attribute value {value!r}")


def _collect_attributes(instance: Any) -> dict[str, object]:
    """Flattens nested dataclasses, such as a convolution's window."""
    attributes: dict[str, object] = {}
    for field in fields(instance):
        value = getattr(instance, field.name)
        if is_dataclass(value):
            attributes |= _collect_attributes(value)
        else:
            attributes[_SERIALIZED_NAMES.get(field.name, field.name)] = value
    return attributes


def _describe_operand(operand: InputOperand | OutputOperand) -> WorkloadTensor:
    view = operand.view
    return WorkloadTensor(
        view.dtype, view.shape, view.nearest_layout, view.batched, operand.is_fused
    )
