"""Folds an operation into the weights or attributes of an adjacent layer."""

from dataclasses import replace

import numpy as np

from kernelmill.ir.graph import Node, Op, Value
from kernelmill.ir.tensor import Array, DType
from kernelmill.ops.conv import Conv, ConvTranspose
from kernelmill.ops.matmul import MatMul
from kernelmill.ops.movement import Pad
from kernelmill.ops.norm import GroupNorm
from kernelmill.ops.resize import Resize
from kernelmill.transforms.simplify.rewriter import GraphRewriter
from kernelmill.transforms.storage import is_representable


def fold_scale_and_shift(rewriter: GraphRewriter, node: Node) -> Value | None:
    """Folds arithmetic with a per-channel constant, which includes batch norm."""
    y = node.outputs[0]
    for function in ("add", "sub", "mul", "div"):
        for x, other in rewriter.match_pointwise(y, function):
            matched = rewriter.match_single_use_producer(x, Op)  # type: ignore[type-abstract]
            if not matched or other.data is None or x.type != y.type:
                continue
            op, inputs = matched
            if not _has_constant_weights(op, inputs):
                continue
            axis = y.type.rank - 1 if isinstance(op, MatMul) else 1
            shape = other.type.shape
            if len(shape) != y.type.rank or other.type.size != shape[axis]:
                continue
            channel_values = np.broadcast_to(other.data.astype(float).ravel(), y.type.shape[axis])
            with np.errstate(all="ignore"):
                channel_values = {"sub": -channel_values, "div": 1 / channel_values}.get(
                    function, channel_values
                )
                fold = _fold_shift if function in ("add", "sub") else _fold_scale
                new_inputs = fold(rewriter, op, inputs, channel_values)
            if new_inputs:
                rewriter.layer_name = rewriter.producer[x].name
                return rewriter.add_op(op, *new_inputs)
    return None


def _has_constant_weights(op: Op, inputs: tuple[Value, ...]) -> bool:
    is_affine_norm = isinstance(op, GroupNorm) and op.has_weight and op.has_bias
    is_supported = is_affine_norm or isinstance(op, Conv | ConvTranspose | MatMul)
    return is_supported and all(value.data is not None for value in inputs[1:])


def _fold_shift(
    rewriter: GraphRewriter, op: Op, inputs: tuple[Value, ...], shift: Array
) -> list[Value] | None:
    if isinstance(op, MatMul):  # MatMul has no bias; the addition becomes its epilogue.
        return None
    bias = _create_rounded_constant(
        rewriter, sum((_to_float64(value) for value in inputs[2:]), shift), DType.F32
    )
    return [*inputs[:2], bias] if bias else None


def _fold_scale(
    rewriter: GraphRewriter, op: Op, inputs: tuple[Value, ...], scale: Array
) -> list[Value] | None:
    x, weight, *biases = inputs
    shape = weight.type.shape
    if isinstance(op, ConvTranspose):
        factors = scale.reshape(op.groups, -1).repeat(shape[0] // op.groups, 0)
    else:
        factors = scale
    if not isinstance(op, MatMul):
        factors = factors.reshape(factors.shape + (1,) * (len(shape) - factors.ndim))
    constants = [
        _create_rounded_constant(rewriter, _to_float64(weight) * factors, weight.type.dtype)
    ]
    constants += [
        _create_rounded_constant(rewriter, _to_float64(bias) * scale, DType.F32) for bias in biases
    ]
    return [x, *filter(None, constants)] if all(constants) else None


def _to_float64(value: Value) -> Array:
    return np.asarray(value.data, float)


def _create_rounded_constant(rewriter: GraphRewriter, exact: Array, dtype: DType) -> Value | None:
    """Returns None if `exact` overflows or underflows in `dtype`."""
    is_in_range = np.isfinite(exact).all() and is_representable(exact, dtype)
    return rewriter.create_constant(exact, dtype) if is_in_range else None


def fold_padding(rewriter: GraphRewriter, node: Node) -> Value | None:
    conv = node.op
    if not isinstance(conv, Conv) or not (matched := rewriter.match_producer(node.inputs[0], Pad)):
        return None
    pad, (x,) = matched
    if (
        pad.mode != "constant"
        or pad.value
        or any(pad.padding_before[:2] + pad.padding_after[:2])
        or conv.upsample
    ):
        return None
    before = tuple(map(sum, zip(conv.window.padding_before, pad.padding_before[2:], strict=True)))
    after = tuple(map(sum, zip(conv.window.padding_after, pad.padding_after[2:], strict=True)))
    window = replace(conv.window, padding_before=before, padding_after=after)
    return rewriter.add_op(replace(conv, window=window), x, *node.inputs[1:])


def fold_upsampling(rewriter: GraphRewriter, node: Node) -> Value | None:
    conv = node.op
    if not isinstance(conv, Conv) or not (
        matched := rewriter.match_single_use_producer(node.inputs[0], Resize)
    ):
        return None
    resize, (x,) = matched
    is_simple = {conv.groups, *conv.window.stride, *conv.window.dilation} == {
        1
    } and not conv.upsample
    if not is_simple or not (repeats := resize.repeats):
        return None
    return rewriter.add_op(replace(conv, upsample=repeats), x, *node.inputs[1:])
