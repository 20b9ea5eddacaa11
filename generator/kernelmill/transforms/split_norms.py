"""Splits group norm into moments and normalization, which fuse into the adjacent convolutions."""

from collections.abc import Iterator
from dataclasses import replace

from kernelmill.ir.graph import Graph, Node, create_node
from kernelmill.ops.norm import NORMALIZE, GroupMoments, GroupNorm
from kernelmill.transforms.fuse import create_expr_node


def split_group_norms(graph: Graph) -> Graph:
    return replace(
        graph, nodes=tuple(result for node in graph.nodes for result in _split_group_norm(node))
    )


def _split_group_norm(node: Node) -> Iterator[Node]:
    op = node.op
    if not isinstance(op, GroupNorm):
        yield node
        return
    statistics = GroupMoments(op.groups, op.eps, op.has_weight, op.has_bias)
    moments = create_node(statistics, *node.inputs, name=node.name)
    yield moments
    yield create_expr_node(
        NORMALIZE, (node.inputs[0], *moments.outputs), node.outputs[0], node.name
    )
