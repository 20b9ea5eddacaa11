"""Selects each value's dtype and layout. Kernels convert on load and store: no node is added."""

from collections.abc import Mapping
from dataclasses import replace

from kernelmill.ir.graph import Graph, Node, Value
from kernelmill.ir.tensor import C0, DType, Layout, TensorType
from kernelmill.kernels.common.registry import LayoutConstraint, get_algorithm
from kernelmill.ops.matmul import MatMul
from kernelmill.targets.target import Target


def assign_types(
    graph: Graph, target: Target, dtypes: Mapping[Value, DType]
) -> dict[Value, TensorType]:
    """`dtypes` overrides the storage type of the weights and activations that it contains."""
    outputs = set(graph.outputs)
    types = {value: value.type for value in (*graph.outputs, *graph.consumers)}
    for value in (types.keys() & dtypes.keys()) - outputs:
        types[value] = replace(value.type, dtype=dtypes[value])
    for node in graph.nodes:
        y = node.outputs[0]
        if y not in outputs:
            types[y] = replace(types[y], layout=_select_layout(graph, node, types, target))
    return types


def _select_layout(
    graph: Graph, node: Node, types: dict[Value, TensorType], target: Target
) -> Layout:
    y = node.outputs[0]
    constraint = get_algorithm(node.op).layout_constraint
    if (
        constraint is LayoutConstraint.DENSE
        or not 3 <= y.type.rank <= 5
        or y.type.size == y.type.shape[0] * y.type.shape[1]
    ):
        return Layout.PLAIN
    if any(requires_plain_layout(consumer, y) for consumer in graph.consumers[y]):
        return Layout.PLAIN
    if constraint is LayoutConstraint.CHANNELS:
        layout = target.layout
    else:
        same_rank_types = (types[value] for value in node.reads if value.type.rank == y.type.rank)
        layout = next(
            (type.layout for type in same_rank_types if type.layout is not Layout.PLAIN),
            Layout.PLAIN,
        )
    # With few channels most of a block would be padding.
    return Layout.PLAIN if layout is Layout.BLOCKED and y.type.shape[1] < C0 // 2 else layout


def requires_plain_layout(node: Node, value: Value) -> bool:
    """Whether `node` can read `value` only in row-major order."""
    constraint = get_algorithm(node.op).layout_constraint
    # Only input 0 has a channel axis; the other inputs are weights.
    if value in {
        LayoutConstraint.DENSE: node.inputs,
        LayoutConstraint.CHANNELS: node.inputs[1:],
    }.get(constraint, ()):
        return True
    # Broadcasting to a higher rank would move the channel axis.
    return value.type.rank < node.outputs[0].type.rank or isinstance(node.op, MatMul)
