"""Eliminates identity operations, and merges data movement operations."""

from kernelmill.ir.graph import Node, Value
from kernelmill.ops.movement import Concat, Expand, Gather, Pad, Reshape, Slice, Transpose
from kernelmill.ops.pointwise import Pointwise
from kernelmill.ops.resize import Resize
from kernelmill.transforms.simplify.rewriter import GraphRewriter, get_scalar


def eliminate_identity(rewriter: GraphRewriter, node: Node) -> Value | None:
    op, x, y = node.op, node.inputs[0], node.outputs[0]
    for function, identity_value in (("add", 0), ("sub", 0), ("mul", 1), ("div", 1)):
        for operand, other in rewriter.match_pointwise(y, function):
            if get_scalar(other) == identity_value:
                return operand
    can_be_identity = (
        isinstance(op, Concat | Expand | Pad | Reshape)
        or (isinstance(op, Slice) and all(indices.step > 0 for indices in op.ranges))
        or (isinstance(op, Transpose) and op.order == tuple(sorted(op.order)))
        or (isinstance(op, Resize) and not op.axes)
    )
    return x if can_be_identity and x.type == y.type else None


def eliminate_expand(rewriter: GraphRewriter, node: Node) -> Value | None:
    """A pointwise node broadcasts its inputs implicitly."""
    if not isinstance(node.op, Pointwise):
        return None
    expands = [rewriter.match_producer(x, Expand) for x in node.inputs]
    inputs = [
        matched[1][0] if matched else x for x, matched in zip(node.inputs, expands, strict=True)
    ]
    return rewriter.add_op(node.op, *inputs) if any(expands) else None


def move_gather_before_transpose(rewriter: GraphRewriter, node: Node) -> Value | None:
    """Exporters write indexing as a gather between two transposes, which cancel after this."""
    if not isinstance(node.op, Gather):
        return None
    if not (matched := rewriter.match_single_use_producer(node.inputs[0], Transpose)):
        return None
    transpose, (x,) = matched
    axis_indices = {transpose.order[axis]: indices for axis, indices in node.op.indices.items()}
    return rewriter.add_op(transpose, rewriter.add_op(Gather(axis_indices), x))


def merge_transposes_and_reshapes(rewriter: GraphRewriter, node: Node) -> Value | None:
    op, x = node.op, node.inputs[0]
    if isinstance(op, Transpose):
        if matched := rewriter.match_producer(x, Transpose):
            first, (x,) = matched
            op = Transpose(tuple(first.order[axis] for axis in op.order))
        non_unit_axes = [axis for axis in op.order if x.type.shape[axis] > 1]
        if non_unit_axes != sorted(non_unit_axes):
            return rewriter.add_op(op, x) if matched else None
    elif not isinstance(op, Reshape):
        return None
    # A transpose that moves only axes of extent 1 is a reshape.
    if reshaped := rewriter.match_producer(x, Reshape):
        (x,) = reshaped[1]
    return rewriter.add_op(Reshape(node.outputs[0].type.shape), x)
