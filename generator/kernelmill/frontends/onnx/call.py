"""The ONNX node that a conversion rule receives, and the registry of rules."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar

import numpy as np
import onnx

from kernelmill.errors import Error, create_mismatch_error
from kernelmill.frontends.onnx.builder import (
    Builder,
    Tensor,
    check_constant_dtype,
    get_dtype,
    get_rank,
)
from kernelmill.frontends.onnx.model import OnnxNode, convert_attribute
from kernelmill.ir.graph import Value
from kernelmill.ir.tensor import Array, Shape

_AttributeType = onnx.defs.OpSchema.AttrType
_PYTHON_TYPES: dict[object, type] = {
    _AttributeType.FLOAT: float,
    _AttributeType.INT: int,
    _AttributeType.STRING: str,
    _AttributeType.FLOATS: list,
    _AttributeType.INTS: tuple,
    _AttributeType.TENSOR: np.ndarray,
}


@dataclass(frozen=True)
class Schema:
    """An operator as ONNX's specification declares it."""

    input_names: tuple[str, ...]
    type_variables: tuple[str, ...]  # inputs with equal entries have the same element type
    min_input_count: int
    max_input_count: int
    attribute_types: dict[str, type | None]
    defaults: dict[str, object]
    required: frozenset[str]


@cache
def get_schema(operator: str, opset: int) -> Schema:
    if not onnx.defs.has(operator, opset):
        raise Error(f"the operator does not exist in opset {opset}")
    definition = onnx.defs.get_schema(operator, opset)
    attributes = definition.attributes.items()
    return Schema(
        tuple(input.name for input in definition.inputs),
        tuple(input.type_str for input in definition.inputs),
        definition.min_input,
        definition.max_input,
        {name: _PYTHON_TYPES.get(item.type) for name, item in attributes},
        {name: convert_attribute(item.default_value) for name, item in attributes},
        frozenset(name for name, item in attributes if item.required),
    )


@dataclass
class NodeContext:
    """A node with its inputs. It records the attributes read, so that none is silently ignored."""

    onnx_node: OnnxNode
    opset: int
    inputs: Sequence[Tensor | None]
    _read_attributes: set[str] = field(default_factory=set)

    @property
    def schema(self) -> Schema:
        return get_schema(self.onnx_node.operator, self.opset)

    def check_schema(self) -> None:
        schema, attributes = self.schema, self.onnx_node.attributes
        minimum, maximum = schema.min_input_count, schema.max_input_count
        if not minimum <= len(self.inputs) <= maximum:
            expected = minimum if minimum == maximum else f"{minimum} to {maximum}"
            raise create_mismatch_error("input count", expected, len(self.inputs))
        for name in sorted(schema.required - attributes.keys()):
            raise Error(f"attribute {name} is missing")
        for name, value in attributes.items():
            if name not in schema.attribute_types:
                raise Error(f"attribute {name!r} is unknown")
            if type(value) is not schema.attribute_types[name]:
                raise Error(f"attribute {name} has an invalid or unsupported type")
        dtypes: dict[str, np.dtype[Any]] = {}
        for i, x in enumerate(self.inputs):
            if x is None:
                continue
            check_constant_dtype(get_dtype(x))
            type_variable = schema.type_variables[min(i, len(schema.type_variables) - 1)]
            if dtypes.setdefault(type_variable, get_dtype(x)) != get_dtype(x):
                raise create_mismatch_error(
                    self._get_input_name(i), dtypes[type_variable], get_dtype(x)
                )

    def check_unread_attributes(self) -> None:
        for name, value in self.onnx_node.attributes.items():
            default: Any = self.schema.defaults[name]
            if name not in self._read_attributes and not np.array_equal(value, default):
                raise Error(f"attribute {name} = {value} is not supported")

    def __getitem__(self, name: str) -> Any:
        """Returns attribute `name` or its default; None if it has none in this opset."""
        self._read_attributes.add(name)
        return self.onnx_node.attributes.get(name, self.schema.defaults.get(name))

    def ignore_attributes(self, *names: str) -> None:
        self._read_attributes.update(names)

    def get_enum_attribute(self, name: str, choices: Collection[str], default: str = "") -> str:
        value: str = self[name] or default
        if value not in choices:
            raise create_mismatch_error(name, f"one of {', '.join(choices)}", repr(value))
        return value

    def get_optional_input(self, index: int) -> Tensor | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def get_input(self, index: int) -> Tensor:
        if (x := self.get_optional_input(index)) is None:
            raise Error(f"input {self._get_input_name(index)} is missing")
        return x

    @property
    def x(self) -> Tensor:
        return self.get_input(0)

    @property
    def present_inputs(self) -> list[Tensor]:
        return [x for x in self.inputs if x is not None]

    def has_input(self, index: int) -> bool:
        """Exporters may write an omitted input as an empty tensor."""
        x = self.get_optional_input(index)
        return isinstance(x, Value) or (x is not None and x.size > 0)

    def get_constant(self, index: int) -> Array:
        if isinstance(x := self.get_input(index), Value):
            raise Error(f"input {self._get_input_name(index)} must be a constant")
        return x

    def get_integer_array(self, index: int) -> Array:
        if (x := self.get_constant(index)).dtype.kind not in "iu":
            raise create_mismatch_error(self._get_input_name(index), "integers", x.dtype)
        return x

    def get_integers(self, index: int) -> Shape:
        return tuple(self.get_integer_array(index).ravel().tolist())

    def get_scalar(self, index: int) -> Any:
        if (x := self.get_constant(index)).size != 1:
            raise create_mismatch_error(self._get_input_name(index), "one element", list(x.shape))
        return x.item()

    def normalize_axes(self, axes: Sequence[int], rank: int | None = None) -> Shape:
        """Returns non-negative axes. `rank` defaults to that of input 0."""
        rank = get_rank(self.x) if rank is None else rank
        normalized = tuple(axis % rank for axis in axes if -rank <= axis < rank)
        if len(set(normalized)) != len(axes):
            raise create_mismatch_error(
                "axes", f"distinct values from {-rank} to {rank - 1}", list(axes)
            )
        return normalized

    @property
    def axis(self) -> int:
        return self.normalize_axes([self["axis"]])[0]

    def _get_input_name(self, index: int) -> str:
        return self.schema.input_names[min(index, len(self.schema.input_names) - 1)]


# Returns the node's first output, or a list of its leading outputs.
Rule = Callable[[Builder, NodeContext], Tensor | list[Tensor]]
RuleT = TypeVar("RuleT", bound=Rule)

RULES: dict[str, Rule] = {}


def register_rule(*operators: str) -> Callable[[RuleT], RuleT]:
    def register(function: RuleT) -> RuleT:
        RULES.update(dict.fromkeys(operators, function))
        return function

    return register
