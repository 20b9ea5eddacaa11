"""Assigns a view to each value. Slices, reshapes and concat inputs alias another buffer."""

from collections.abc import Mapping

from kernelmill.ir.graph import Fusion, Graph, Node, Value
from kernelmill.ir.tensor import TensorType
from kernelmill.ir.view import View
from kernelmill.kernels.common.registry import LayoutConstraint, get_algorithm
from kernelmill.ops.movement import Concat
from kernelmill.transforms.layout import requires_plain_layout


def assign_views(graph: Graph, types: Mapping[Value, TensorType]) -> dict[Value, View]:
    views: dict[Value, View] = {}

    def get_or_create_view(value: Value) -> View:
        if value not in views:
            views[value] = View.from_type(types[value], value.name, value.data)
        return views[value]

    def accepts_view(node: Node, value: Value, view: View) -> bool:
        if view.is_dense:
            return True
        if view.block_stride and requires_plain_layout(node, value):
            return False
        accepts_strides = get_algorithm(node.op).layout_constraint is not LayoutConstraint.DENSE
        return accepts_strides or value not in node.inputs + node.outputs

    def try_alias(value: Value, view: View, users: list[Node]) -> None:
        is_compatible = value not in views and view.dtype is types[value].dtype
        if is_compatible and all(accepts_view(node, value, view) for node in users):
            views[value] = view

    for value in (*graph.inputs, *graph.outputs):
        get_or_create_view(value)

    # In reverse order, so that nested concats share one buffer.
    for node in reversed(graph.nodes):
        if isinstance(node.op, Concat) and node.epilogue == Fusion():
            output_view, axis, start = get_or_create_view(node.outputs[0]), node.op.axis, 0
            for value in node.inputs:
                extent = value.type.shape[axis]
                has_same_layout = types[value].layout is types[node.outputs[0]].layout
                if (
                    value in graph.producer
                    and has_same_layout
                    and output_view.can_slice(axis, start)
                ):
                    users = [graph.producer[value], *graph.consumers[value]]
                    try_alias(value, output_view.slice(axis, start, extent), users)
                start += extent

    for node in graph.nodes:
        inputs = [get_or_create_view(value) for value in node.reads]
        alias = get_algorithm(node.op).alias
        is_unfused = node.prologue == node.epilogue == Fusion()
        if alias and is_unfused and (view := alias(node.op, inputs[0])):
            try_alias(node.outputs[0], view, graph.consumers[node.outputs[0]])
        for value in node.outputs:
            get_or_create_view(value)
    return views
