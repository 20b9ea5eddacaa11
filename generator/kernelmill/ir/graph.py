"""Values, the nodes that compute them, and graphs of nodes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

from kernelmill.ir.expr import IDENTITY, Expr
from kernelmill.ir.tensor import Array, TensorType


class Op(ABC):
    """An operator with its attributes. Subclasses are frozen dataclasses in `ops`."""

    is_elementwise: ClassVar[bool] = False

    @abstractmethod
    def infer_types(self, inputs: Sequence[TensorType]) -> tuple[TensorType, ...]:
        """The outputs' types. Raises `Error` for inputs that the operator does not take."""

    @abstractmethod
    def compute_reference(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        """The outputs in float64, from float64 inputs in their logical shapes."""

    def compute_magnitudes(self, inputs: Sequence[Array]) -> tuple[Array, ...] | None:
        """For outputs that are sums: the sums of their terms' magnitudes."""
        return None

    def compute_locality_scale(self, inputs: Sequence[Array]) -> Array | None:
        """For a convolution: sum|w| * max|x| of each output, with max|x| over its own window."""
        return None


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    type: TensorType
    data: Array | None = field(default=None, repr=False)  # a constant, in its logical shape


@dataclass(frozen=True)
class Fusion:
    """An expression of a node's first input or output (operand 0) and of `fused_operands`."""

    expr: Expr = IDENTITY
    fused_operands: tuple[Value, ...] = ()


@dataclass(frozen=True, eq=False)
class Node:
    op: Op
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    name: str = ""
    prologue: Fusion = Fusion()
    epilogue: Fusion = Fusion()

    @property
    def reads(self) -> tuple[Value, ...]:
        return self.inputs + self.prologue.fused_operands + self.epilogue.fused_operands


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in topological order. The types and layouts of inputs and outputs are fixed."""

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    nodes: tuple[Node, ...]

    @cached_property
    def producer(self) -> dict[Value, Node]:
        return {value: node for node in self.nodes for value in node.outputs}

    @cached_property
    def consumers(self) -> dict[Value, list[Node]]:
        """The nodes that read each input and each computed value, once for each use."""
        consumers: dict[Value, list[Node]] = {value: [] for value in (*self.inputs, *self.producer)}
        for node in self.nodes:
            for value in node.reads:
                consumers.setdefault(value, []).append(node)
        return consumers


def create_node(op: Op, *inputs: Value, name: str = "") -> Node:
    """A node with fresh outputs of the inferred types."""
    types = op.infer_types([value.type for value in inputs])
    outputs = tuple(Value(f"{name}.{i}" if i else name, type) for i, type in enumerate(types))
    return Node(op, inputs, outputs, name)
