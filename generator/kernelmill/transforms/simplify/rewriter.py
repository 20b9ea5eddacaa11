"""Applies one rewrite to every node of a graph, in time linear in its size."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from math import isclose
from typing import TypeVar

import numpy as np

from kernelmill.ir.graph import Graph, Node, Op, Value, create_node
from kernelmill.ir.tensor import Array, DType, TensorType
from kernelmill.ops.pointwise import Pointwise

OpT = TypeVar("OpT", bound=Op)

COPY = Pointwise("identity")


@dataclass
class GraphRewriter:
    """The graph under construction. A rewrite matches a node's producers and adds a replacement."""

    graph: Graph
    nodes: list[Node] = field(default_factory=list)
    producer: dict[Value, Node] = field(default_factory=dict)
    layer_name: str = ""

    def __post_init__(self) -> None:
        self._outputs = set(self.graph.outputs)

    def append(self, node: Node) -> None:
        self.nodes.append(node)
        self.producer.update(dict.fromkeys(node.outputs, node))

    def add_op(self, op: Op, *inputs: Value) -> Value:
        self.append(create_node(op, *inputs, name=self.layer_name))
        return self.nodes[-1].outputs[0]

    def create_constant(self, data: Array, dtype: DType = DType.F32) -> Value:
        return Value(
            self.layer_name, TensorType(data.shape, dtype), data.astype(dtype.numpy, copy=False)
        )

    def match_producer(
        self, value: Value, op_type: type[OpT]
    ) -> tuple[OpT, tuple[Value, ...]] | None:
        """Returns the operator and the inputs of `value`'s producer, if it is an `op_type`."""
        node = self.producer.get(value)
        return (node.op, node.inputs) if node and isinstance(node.op, op_type) else None

    def match_single_use_producer(
        self, value: Value, op_type: type[OpT]
    ) -> tuple[OpT, tuple[Value, ...]] | None:
        """As `match_producer`, if `value` has one use: replacing that use removes the producer."""
        is_shared = value in self._outputs or len(self.graph.consumers.get(value, ())) > 1
        return None if is_shared else self.match_producer(value, op_type)

    def match_pointwise(self, value: Value, function: str) -> Iterator[tuple[Value, ...]]:
        """Yields the inputs of `value`'s producer if it is `function`, in each commuted order."""
        matched = self.match_producer(value, Pointwise)
        if matched and matched[0] == Pointwise(function):
            yield matched[1]
            if function in ("add", "mul"):
                yield matched[1][::-1]

    def split_scale(self, value: Value) -> tuple[Value, float]:
        """Returns (x, factor) with `value` = x * factor and x of the same type; factor may be 1."""
        for function, power in (("mul", 1), ("div", -1)):
            for x, other in self.match_pointwise(value, function):
                if x.type == value.type and (factor := get_scalar(other)) and np.isfinite(factor):
                    return x, factor**power
        return value, 1.0


# Returns a value equal to the node's first output, or None to keep the node.
Rewrite = Callable[[GraphRewriter, Node], Value | None]


def get_scalar(value: Value) -> float | None:
    """Returns the element of a one-element constant, else None."""
    return float(value.data.item()) if value.data is not None and value.data.size == 1 else None


def get_epsilon(dtype: DType) -> float:
    return float(np.spacing(np.ones((), dtype.numpy)))


def is_close(actual: float | None, expected: float, dtype: DType) -> bool:
    """Whether `actual` equals `expected` within the rounding error of `dtype`."""
    return actual is not None and isclose(actual, expected, rel_tol=get_epsilon(dtype))


def apply_rewrite(graph: Graph, rule: Rewrite) -> Graph:
    rewriter = GraphRewriter(graph)
    for node in graph.nodes:
        rewriter.append(node)
        rewriter.layer_name = node.name
        node_index = len(rewriter.nodes) - 1
        result = rule(rewriter, node)
        if result is None or result.type != node.outputs[0].type:
            continue
        del rewriter.nodes[node_index]
        if rewriter.nodes[node_index:] and rewriter.nodes[-1].outputs == (result,):
            rewriter.append(replace(rewriter.nodes.pop(), outputs=node.outputs))
        else:
            rewriter.append(Node(COPY, (result,), node.outputs, node.name))
    return prune_graph(replace(graph, nodes=tuple(rewriter.nodes)))


def prune_graph(graph: Graph) -> Graph:
    """Eliminates dead nodes and redundant copies."""
    live_values, live_nodes = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if live_values.intersection(node.outputs):
            live_values.update(node.inputs)
            live_nodes.append(node)

    outputs = set(graph.outputs)
    copy_sources: dict[Value, Value] = {}  # the input of each eliminated copy, by its output
    renamed: dict[Value, Value] = {}  # the graph output that replaces each copied value
    nodes = []
    for node in reversed(live_nodes):
        inputs = tuple(copy_sources.get(value, value) for value in node.inputs)
        x, y = inputs[0], node.outputs[0]
        if node.op == COPY and y not in outputs:
            copy_sources[y] = x
        elif node.op == COPY and x in graph.producer and x not in outputs and x not in renamed:
            renamed[x] = y
        else:
            nodes.append(node if inputs == node.inputs else replace(node, inputs=inputs))

    def rename_values(node: Node) -> Node:
        inputs, results = (
            tuple(renamed.get(value, value) for value in values)
            for values in (node.inputs, node.outputs)
        )
        return replace(node, inputs=inputs, outputs=results)

    return replace(graph, nodes=tuple(map(rename_values, nodes) if renamed else nodes))
