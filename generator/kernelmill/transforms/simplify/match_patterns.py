"""Matches the operators that exporters decompose into several nodes."""

from math import prod, sqrt

import numpy as np

from kernelmill.ir.graph import Node, Value
from kernelmill.ir.tensor import Shape
from kernelmill.ops.attention import Attention
from kernelmill.ops.grid import AffineGrid, AffineSample, GridSample
from kernelmill.ops.matmul import MatMul
from kernelmill.ops.movement import Gather, Reshape, Transpose
from kernelmill.ops.norm import GroupNorm
from kernelmill.ops.pointwise import Pointwise
from kernelmill.ops.reduce import Reduce, Softmax
from kernelmill.ops.resize import Resize
from kernelmill.transforms.simplify.rewriter import GraphRewriter, get_epsilon, get_scalar, is_close


def match_group_norm(rewriter: GraphRewriter, node: Node) -> Value | None:
    """Reshape, instance norm, reshape, where the first reshape maps each group to one channel."""
    if not isinstance(node.op, Reshape):
        return None
    if not (matched := rewriter.match_single_use_producer(node.inputs[0], GroupNorm)):
        return None
    (norm, (grouped, *parameters)), shape = matched, node.op.shape
    batch, group_count = grouped.type.shape[:2]
    reshaped = rewriter.match_producer(grouped, Reshape)
    arrays = [value.data for value in parameters if value.data is not None]
    if not reshaped or len(arrays) < len(parameters):
        return None
    if len(shape) < 2 or shape[0] != batch or shape[1] % group_count:
        return None
    rewriter.layer_name = rewriter.producer[node.inputs[0]].name
    repeated = (rewriter.create_constant(array.repeat(shape[1] // group_count)) for array in arrays)
    return rewriter.add_op(norm, rewriter.add_op(node.op, *reshaped[1]), *repeated)


def match_silu(rewriter: GraphRewriter, node: Node) -> Value | None:
    for x, gate in rewriter.match_pointwise(node.outputs[0], "mul"):
        if (x,) in rewriter.match_pointwise(gate, "sigmoid"):
            return rewriter.add_op(Pointwise("silu"), x)
    return None


def match_gelu(rewriter: GraphRewriter, node: Node) -> Value | None:
    """x * (erf(x / sqrt(2)) + 1) / 2, with the factor 1/2 on either operand or on the product."""
    product, outer_scale = rewriter.split_scale(node.outputs[0])
    for left, right in rewriter.match_pointwise(product, "mul"):
        (x, x_scale), (gate, gate_scale) = rewriter.split_scale(left), rewriter.split_scale(right)
        for erf, one in rewriter.match_pointwise(gate, "add"):
            for (argument,) in rewriter.match_pointwise(erf, "erf"):
                inner, factor = rewriter.split_scale(argument)
                is_match = (
                    inner is x
                    and get_scalar(one) == 1
                    and outer_scale * x_scale * gate_scale == 0.5
                )
                if is_match and is_close(factor, sqrt(0.5), x.type.dtype):
                    return rewriter.add_op(Pointwise("gelu"), x)
    return None


def match_affine_grid(rewriter: GraphRewriter, node: Node) -> Value | None:
    """A constant grid of points times the transposed theta, as a Mul and a ReduceSum."""
    if not isinstance(node.op, Reshape) or len(node.op.shape) not in (4, 5):
        return None
    batch, *size, rank = node.op.shape
    total = node.inputs[0]
    while reshaped := rewriter.match_producer(total, Reshape):
        (total,) = reshaped[1]
    matched = rewriter.match_producer(total, Reduce)
    if rank != len(size) or not matched or matched[0] != Reduce("sum", (2,)):
        return None
    for points, matrix in rewriter.match_pointwise(matched[1][0], "mul"):
        shapes = (1, prod(size), rank + 1, 1), (batch, 1, rank + 1, rank)
        if points.data is None or (points.type.shape, matrix.type.shape) != shapes:
            continue
        for align_corners in (False, True):
            op = AffineGrid(tuple(size), align_corners)
            (basis,) = op.compute_reference([np.eye(rank + 1)[None]])
            error = np.abs(points.data.astype(float).ravel() - basis.ravel()).max()
            if error <= 2 * get_epsilon(points.type.dtype):
                theta = rewriter.add_op(Reshape((batch, rank + 1, rank)), matrix)
                return rewriter.add_op(op, rewriter.add_op(Transpose.swap_last_axes(3), theta))
    return None


def match_affine_sample(rewriter: GraphRewriter, node: Node) -> Value | None:
    op = node.op
    if not isinstance(op, GridSample) or not (
        matched := rewriter.match_producer(node.inputs[1], AffineGrid)
    ):
        return None
    grid, (theta,) = matched
    if grid.align_corners != op.align_corners:
        return None
    fused = AffineSample(grid.size, op.mode, op.padding_mode, op.align_corners)
    return rewriter.add_op(fused, node.inputs[0], theta)


def match_attention(rewriter: GraphRewriter, node: Node) -> Value | None:
    """softmax(q k' [+ mask]) v, with a scale on any of q, k' and their product."""
    if not isinstance(node.op, MatMul):
        return None
    weights, v = node.inputs
    rank = weights.type.rank
    matched = rewriter.match_single_use_producer(weights, Softmax)
    if not matched or matched[0] != Softmax(rank - 1):
        return None
    (scores,) = matched[1]
    for scaled, *masks in [(scores,), *rewriter.match_pointwise(scores, "add")]:
        product, scale = rewriter.split_scale(scaled)
        if product.type != scores.type or not (
            pair := rewriter.match_single_use_producer(product, MatMul)
        ):
            continue
        (q, q_scale), (k_transposed, k_scale) = map(rewriter.split_scale, pair[1])
        batch = q.type.shape[:-2]
        if rank > 4 or any(x.type.shape[:-2] != batch for x in (k_transposed, v)):
            continue
        k = rewriter.add_op(Transpose.swap_last_axes(rank), k_transposed)
        inputs = [
            rewriter.add_op(Reshape(_pad_to_rank_4(x.type.shape)), x) for x in (q, k, v, *masks)
        ]
        y = rewriter.add_op(Attention(scale * q_scale * k_scale), *inputs)
        return rewriter.add_op(Reshape(node.outputs[0].type.shape), y)
    return None


def _pad_to_rank_4(shape: Shape) -> Shape:
    return (1,) * (4 - len(shape)) + shape


def match_upsampling(rewriter: GraphRewriter, node: Node) -> Value | None:
    """A gather that only repeats elements, as nearest-exact interpolation is exported."""
    if not isinstance(node.op, Gather):
        return None
    input_shape, shape = node.inputs[0].type.shape, node.outputs[0].type.shape
    scales = tuple(m // n for n, m in zip(input_shape, shape, strict=True))
    for axis, indices in node.op.indices.items():
        if not np.array_equal(indices, np.arange(input_shape[axis]).repeat(scales[axis])):
            return None
    return rewriter.add_op(
        Resize(shape, scales, input_shape, "nearest", "asymmetric", "floor"), *node.inputs
    )
