"""Fuses pointwise nodes into the epilogues and prologues of adjacent nodes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from kernelmill.ir.expr import Expr, make_operand
from kernelmill.ir.graph import Fusion, Graph, Node, Value
from kernelmill.kernels.common.registry import get_algorithm
from kernelmill.ops.pointwise import Pointwise

# A larger fused expression would spill registers and increase compile time.
MAX_FUSED_OPERANDS, MAX_EXPR_SIZE = 8, 120

_COPY = Pointwise("identity")


def create_expr_node(expr: Expr, operands: Sequence[Value], output: Value, name: str) -> Node:
    """Returns the canonical form of a pointwise node: a copy with `expr` as its epilogue."""
    primary = max(operands, key=lambda value: value.type.shape == output.type.shape)
    return Node(
        _COPY, (primary,), (output,), name, epilogue=_create_fusion(primary, expr, operands)
    )


def fuse_epilogues(graph: Graph) -> Graph:
    """A fused node is scheduled at the pointwise node's index, where all operands are computed."""
    use_counts = Counter([*graph.outputs, *(value for node in graph.nodes for value in node.reads)])
    fusible_producers: dict[Value, tuple[int, Node]] = {}  # (node index, node) by output value
    nodes: dict[int, Node] = {}

    def fuse_into_producer(node: Node) -> Node | None:
        """Merges `node` with a single-use producer: a pointwise one, else the latest."""
        single_use = (v for v in node.reads if v in fusible_producers and use_counts[v] == 1)
        producers = [
            fusible_producers[v] for v in single_use if v.type.shape == node.outputs[0].type.shape
        ]
        for producer_index, producer in sorted(
            producers, key=lambda entry: (entry[1].op != _COPY, -entry[0])
        ):
            merged = _merge_nodes(producer, node)
            if (
                len(merged.epilogue.fused_operands) <= MAX_FUSED_OPERANDS
                and merged.epilogue.expr.size <= MAX_EXPR_SIZE
            ):
                use_counts.subtract(producer.reads + node.reads)
                use_counts.update(merged.reads)
                del nodes[producer_index]
                return merged
        return None

    for node_index, node in enumerate(graph.nodes):
        cast_dtype = node.op.dtype if isinstance(node.op, Pointwise) else None
        if isinstance(node.op, Pointwise) and node.epilogue == Fusion():
            use_counts.subtract(node.reads)
            expr = node.op.create_expr(len(node.inputs))
            node = create_expr_node(expr, node.inputs, node.outputs[0], node.name)
            use_counts.update(node.reads)
        while node.op == _COPY and (merged := fuse_into_producer(node)):
            node = merged
        if cast_dtype and cast_dtype.size == 2:  # Fusing past this cast would skip its rounding.
            node = replace(node, op=replace(_COPY, dtype=cast_dtype)) if node.op == _COPY else node
        elif get_algorithm(node.op).epilogue and len(node.outputs) == 1:
            fusible_producers[node.outputs[0]] = node_index, node
        nodes[node_index] = node
    return replace(graph, nodes=tuple(nodes.values()))


def fuse_prologues(graph: Graph) -> Graph:
    outputs = set(graph.outputs)
    nodes = {node: node for node in graph.nodes}
    for node in graph.nodes:
        x = node.inputs[0] if node.inputs else None
        if x is None or x in outputs or len(graph.consumers[x]) > 1:
            continue
        producer = graph.producer.get(x)
        if not producer or producer.op != _COPY or not get_algorithm(node.op).prologue:
            continue
        if producer.inputs[0].type.shape == x.type.shape:
            inputs = producer.inputs + node.inputs[1:]
            nodes[node] = replace(node, inputs=inputs, prologue=producer.epilogue)
            del nodes[producer]
    return replace(graph, nodes=tuple(nodes.values()))


def _merge_nodes(producer: Node, consumer: Node) -> Node:
    (intermediate,), (output,) = producer.outputs, consumer.outputs
    # Operand 0 of a copy is its input; that of any other node is its result, `intermediate`.
    primary = producer.inputs[0] if producer.op == _COPY else intermediate
    operands = [
        primary,
        *producer.epilogue.fused_operands,
        *(v for v in consumer.reads if v is not intermediate),
    ]
    expr = consumer.epilogue.expr.substitute(
        [
            producer.epilogue.expr if value is intermediate else make_operand(operands.index(value))
            for value in consumer.reads
        ]
    )
    if producer.op == _COPY:
        return create_expr_node(expr, operands, output, producer.name)
    return replace(
        producer, outputs=(output,), epilogue=_create_fusion(intermediate, expr, operands)
    )


def _create_fusion(primary: Value, expr: Expr, operands: Sequence[Value]) -> Fusion:
    """Renumbers `expr` so that `primary` is operand 0 and `operands` has no duplicates."""
    distinct = list(dict.fromkeys([primary, *operands]))
    renumbered = [make_operand(distinct.index(value)) for value in operands]
    return Fusion(expr.substitute(renumbered), tuple(distinct[1:]))
