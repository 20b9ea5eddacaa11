"""Norms, reductions and softmax."""

from collections.abc import Sequence
from math import prod

import numpy as np

from kernelmill.errors import Error, create_mismatch_error
from kernelmill.frontends.onnx.builder import (
    Builder,
    Tensor,
    get_dtype,
    get_rank,
    get_shape,
    is_float,
)
from kernelmill.frontends.onnx.call import NodeContext, register_rule
from kernelmill.ir.tensor import Shape
from kernelmill.ops.norm import GroupNorm, LayerNorm
from kernelmill.ops.reduce import Reduce, Softmax


def _get_channel_count(node: NodeContext) -> int:
    if get_rank(node.x) < 2:
        raise create_mismatch_error("input", "at least 2 axes", list(get_shape(node.x)))
    return get_shape(node.x)[1]


@register_rule("BatchNormalization")
def _convert_batch_norm(builder: Builder, node: NodeContext) -> Tensor:
    node.ignore_attributes("momentum")
    # Before the training_mode attribute of opset 14, the output count selects the mode.
    output_count = sum(map(bool, node.onnx_node.outputs))
    if node.opset < 14 and output_count > 1:
        raise Error(f"training mode, which {output_count} outputs select, is not supported")
    shape = (_get_channel_count(node), *[1] * (get_rank(node.x) - 2))
    weight, bias, mean, variance = (
        builder.cast_to_f32(builder.reshape(node.get_input(i), shape)) for i in range(1, 5)
    )
    epsilon = np.array(node["epsilon"], np.float32)
    deviation = builder.add_pointwise("sqrt", builder.add_pointwise("add", variance, epsilon))
    centered = builder.add_pointwise("sub", builder.cast_to_f32(node.x), mean)
    y = builder.add_pointwise("mul", centered, builder.add_pointwise("div", weight, deviation))
    return builder.cast(builder.add_pointwise("add", y, bias), get_dtype(node.x))


@register_rule("InstanceNormalization")
def _convert_instance_norm(builder: Builder, node: NodeContext) -> Tensor:
    return builder.add_op(
        GroupNorm(_get_channel_count(node), node["epsilon"]), *map(node.get_input, range(3))
    )


@register_rule("GroupNormalization")
def _convert_group_norm(builder: Builder, node: NodeContext) -> Tensor:
    node.ignore_attributes("stash_type")
    channel_count, group_count = _get_channel_count(node), node["num_groups"]
    parameters = [node.get_input(1), node.get_input(2)]
    if node.opset < 21 and get_shape(parameters[0]) == (group_count,):  # one value for each group
        columns = (builder.reshape(x, (group_count, 1)) for x in parameters)
        expanded = (builder.expand(x, (group_count, channel_count // group_count)) for x in columns)
        parameters = [builder.reshape(x, [channel_count]) for x in expanded]
    return builder.add_op(GroupNorm(group_count, node["epsilon"]), node.x, *parameters)


@register_rule("LayerNormalization")
def _convert_layer_norm(builder: Builder, node: NodeContext) -> list[Tensor]:
    node.ignore_attributes("stash_type")
    op = LayerNorm(node.axis, node["epsilon"], has_bias=node.has_input(2))
    y = builder.add_op(op, *map(node.get_input, range(2 + op.has_bias)))
    if len(node.onnx_node.outputs) == 1:
        return [y]
    x = builder.cast_to_f32(node.x)
    mean = builder.add_op(Reduce("mean", tuple(range(node.axis, get_rank(x)))), x)
    deviation = _add_root_mean_square(builder, node, builder.add_pointwise("sub", x, mean))
    return [y, mean, builder.add_pointwise("reciprocal", deviation)]


def _add_root_mean_square(builder: Builder, node: NodeContext, x: Tensor) -> Tensor:
    """Scales `x` by its maximum magnitude, so that no square overflows."""
    axes = tuple(range(node.axis, get_rank(x)))
    max_magnitude = builder.add_op(Reduce("max", axes), builder.add_pointwise("abs", x))
    scale = builder.add_pointwise("max", max_magnitude, np.array(1, np.float32))
    scale = builder.add_pointwise("min", scale, np.array(1e38, np.float32))
    scaled, epsilon = builder.add_pointwise("div", x, scale), np.array(node["epsilon"], np.float32)
    mean_square = builder.add_op(Reduce("mean", axes), builder.add_pointwise("mul", scaled, scaled))
    epsilon_over_scale = builder.add_pointwise("div", epsilon, scale)
    scaled_epsilon = builder.add_pointwise("div", epsilon_over_scale, scale)
    root = builder.add_pointwise("sqrt", builder.add_pointwise("add", mean_square, scaled_epsilon))
    return builder.add_pointwise("mul", scale, root)


@register_rule("RMSNormalization")
def _convert_rms_norm(builder: Builder, node: NodeContext) -> Tensor:
    node.ignore_attributes("stash_type")
    x = builder.cast_to_f32(node.x)
    normalized = builder.add_pointwise("div", x, _add_root_mean_square(builder, node, x))
    return builder.add_pointwise("mul", node.get_input(1), normalized)


@register_rule("Softmax", "LogSoftmax")
def _convert_softmax(builder: Builder, node: NodeContext) -> Tensor:
    return builder.add_op(Softmax(node.axis, log=node.onnx_node.operator == "LogSoftmax"), node.x)


def _add_reduction(builder: Builder, kind: str, x: Tensor, axes: Shape) -> Tensor:
    if kind in ("l1", "sumsquare"):
        terms = (
            builder.add_pointwise("abs", builder.cast_to_f32(x))
            if kind == "l1"
            else builder.add_pointwise("mul", builder.cast_to_f32(x), x)
        )
        return builder.cast(_add_reduction(builder, "sum", terms, axes), get_dtype(x))
    if not axes:
        return builder.add_pointwise("abs", x) if kind == "l2" else x
    return builder.add_op(Reduce(kind, axes), x)


def _reduce_constant(builder: Builder, node: NodeContext, kind: str, axes: Sequence[int]) -> Tensor:
    functions = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
    x = node.get_constant(0)
    if kind not in functions:
        raise Error(f"type {x.dtype} is not supported here")
    builder.reserve_array([prod(n for axis, n in enumerate(x.shape) if axis not in axes)])
    return np.asarray(functions[kind].reduce(x, tuple(axes), keepdims=True), x.dtype)


@register_rule(
    *(f"Reduce{kind}" for kind in ("L1", "L2", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"))
)
def _convert_reduction(builder: Builder, node: NodeContext) -> Tensor:
    kind, shape = node.onnx_node.operator.removeprefix("Reduce").lower(), get_shape(node.x)
    axes = node.normalize_axes(node.get_integers(1) if node.has_input(1) else node["axes"] or ())
    if not node["noop_with_empty_axes"]:
        axes = axes or tuple(range(len(shape)))
    if is_float(node.x) and kind != "prod":
        y = _add_reduction(builder, kind, node.x, axes)
    else:
        y = _reduce_constant(builder, node, kind, axes)
    if node["keepdims"]:
        return y
    return builder.reshape(y, [n for axis, n in enumerate(shape) if axis not in axes])


@register_rule("GlobalAveragePool", "GlobalMaxPool")
def _convert_global_pool(builder: Builder, node: NodeContext) -> Tensor:
    kind = "max" if node.onnx_node.operator == "GlobalMaxPool" else "mean"
    return _add_reduction(builder, kind, node.x, tuple(range(2, get_rank(node.x))))
