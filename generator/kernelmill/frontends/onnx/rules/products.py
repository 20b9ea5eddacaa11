"""Matrix products and attention."""

import numpy as np

from kernelmill.errors import Error, create_mismatch_error
from kernelmill.frontends.onnx.builder import Builder, Tensor, get_dtype, get_rank, get_shape
from kernelmill.frontends.onnx.call import NodeContext, register_rule
from kernelmill.frontends.onnx.rules.constants import broadcast_constants
from kernelmill.ir.graph import Value
from kernelmill.ops.attention import Attention
from kernelmill.ops.matmul import MatMul
from kernelmill.ops.movement import Concat, Pad, Transpose


def _add_matmul(builder: Builder, left: Tensor, right: Tensor) -> Tensor:
    """As numpy.matmul: a vector operand gets a unit axis, which is removed from the result."""
    is_left_vector, is_right_vector = get_rank(left) == 1, get_rank(right) == 1
    left = builder.reshape(left, (1, *get_shape(left))) if is_left_vector else left
    right = builder.reshape(right, (*get_shape(right), 1)) if is_right_vector else right
    y = builder.add_op(MatMul(), left, right)
    *batch, m, n = get_shape(y)
    return builder.reshape(y, batch + [m] * (not is_left_vector) + [n] * (not is_right_vector))


@register_rule("MatMul")
def _convert_matmul(builder: Builder, node: NodeContext) -> Tensor:
    return _add_matmul(builder, node.x, node.get_input(1))


@register_rule("Gemm")
def _convert_gemm(builder: Builder, node: NodeContext) -> Tensor:
    left, right = (
        builder.add_op(Transpose.swap_last_axes(get_rank(x)), x)
        if node[flag] and get_rank(x) > 1
        else x
        for x, flag in ((node.x, "transA"), (node.get_input(1), "transB"))
    )
    y = builder.scale(_add_matmul(builder, left, right), node["alpha"])
    if node["beta"] and node.has_input(2):
        return builder.add_pointwise("add", y, builder.scale(node.get_input(2), node["beta"]))
    return y


@register_rule("Attention")
def _convert_attention(builder: Builder, node: NodeContext) -> list[Tensor]:
    node.ignore_attributes("softmax_precision", "qk_matmul_output_mode")
    if node.has_input(6):
        raise Error("input nonpad_kv_seqlen is not supported")
    q = _split_heads(builder, node.x, node["q_num_heads"])
    k, v = (_split_heads(builder, node.get_input(i), node["kv_num_heads"]) for i in (1, 2))
    past_length = get_shape(node.get_input(4))[2] if node.has_input(4) else 0
    if past_length:
        k, v = (
            builder.add_op(Concat(2), node.get_input(4), k),
            builder.add_op(Concat(2), node.get_input(5), v),
        )
    scale = get_shape(q)[3] ** -0.5 if node["scale"] is None else node["scale"]
    op = Attention(scale, past_length if node["is_causal"] else None, zero_if_masked=True)
    masks = (
        [_create_additive_mask(builder, node.get_input(3), get_shape(k)[2], node.opset)]
        if node.has_input(3)
        else []
    )
    y = builder.add_op(op, q, k, v, *masks)
    if get_rank(node.x) == 3:
        batch, head_count, query_count, head_size = get_shape(y)
        y = builder.reshape(
            builder.transpose(y, 0, 2, 1, 3), (batch, query_count, head_count * head_size)
        )
    return [y, k, v]


def _split_heads(builder: Builder, x: Tensor, head_count: int | None) -> Tensor:
    if get_rank(x) == 4:
        return x
    if get_rank(x) != 3 or not head_count:
        raise create_mismatch_error(
            "inputs", "4 axes, or 3 and the number of heads", list(get_shape(x))
        )
    batch, token_count, hidden_size = get_shape(x)
    return builder.transpose(
        builder.reshape(x, (batch, token_count, head_count, hidden_size // head_count)), 0, 2, 1, 3
    )


def _create_additive_mask(builder: Builder, mask: Tensor, key_count: int, opset: int) -> Tensor:
    """From opset 24, a last axis shorter than `key_count` is padded, not broadcast."""
    if not isinstance(mask, Value) and get_dtype(mask) == np.bool:
        mask = broadcast_constants(builder, np.where, mask, *np.array([0, -np.inf], np.float32))
    mask = builder.expand_rank(mask, 4)
    if opset < 24:
        return mask
    padding = max(key_count - get_shape(mask)[-1], 0)
    return builder.add_op(Pad((0, 0, 0, 0), (0, 0, 0, padding), value=-np.inf), mask)
