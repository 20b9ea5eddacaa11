"""Arithmetic, activations and casts."""

from functools import partial, reduce

import ml_dtypes
import numpy as np

from kernelmill.errors import Error
from kernelmill.frontends.onnx.builder import Builder, Tensor, get_dtype, is_float
from kernelmill.frontends.onnx.call import NodeContext, register_rule
from kernelmill.frontends.onnx.model import get_numpy_dtype
from kernelmill.frontends.onnx.rules.constants import INTEGER_FUNCTIONS, broadcast_constants
from kernelmill.ir.graph import Value

_SAME_NAME_OPERATORS = (
    "Abs Add Ceil Cos Div Erf Exp Expm1 Floor Log Log1p Mul Neg Pow Reciprocal Relu Round Sigmoid "
    "Sin Softplus Sqrt Sub Tanh"
)

# Each operator's function, then the attributes that are its parameters.
_FUNCTIONS: dict[str, tuple[str, ...]] = {
    **{operator: (operator.lower(),) for operator in _SAME_NAME_OPERATORS.split()},
    "Elu": ("elu", "alpha"),
    "HardSigmoid": ("hard_sigmoid", "alpha", "beta"),
    "HardSwish": ("hard_swish",),
    "LeakyRelu": ("leaky_relu", "alpha"),
    "PRelu": ("leaky_relu",),
}

_ONE = np.ones((), np.float32)


def _apply_function(builder: Builder, function: str, *inputs: Tensor) -> Tensor:
    """`inputs` are floating-point tensors or integer constants."""
    if is_float(inputs[0]):
        # Only an exponent can have another type.
        return builder.add_pointwise(
            function, *(x if is_float(x) else builder.cast(x, _ONE.dtype) for x in inputs)
        )
    arrays = [x for x in inputs if not isinstance(x, Value)]
    if function not in INTEGER_FUNCTIONS or len(arrays) < len(inputs):
        raise Error(f"type {get_dtype(inputs[0])} is not supported here")
    return broadcast_constants(builder, INTEGER_FUNCTIONS[function], *arrays)


@register_rule(*_FUNCTIONS)
def _convert_pointwise(builder: Builder, node: NodeContext) -> Tensor:
    function, *attributes = _FUNCTIONS[node.onnx_node.operator]
    inputs = [node.get_input(i) for i in range(len(node.inputs))]
    if attributes:
        return builder.add_pointwise(
            function, *inputs, parameters=[node[name] for name in attributes]
        )
    if function == "pow" and is_float(node.x) and np.array_equal(inputs[1], 2):  # type: ignore[arg-type]
        return builder.add_pointwise("mul", node.x, node.x)
    return _apply_function(builder, function, *inputs)


@register_rule("Max", "Min")
def _convert_min_max(builder: Builder, node: NodeContext) -> Tensor:
    return reduce(
        partial(_apply_function, builder, node.onnx_node.operator.lower()), node.present_inputs
    )


@register_rule("Sum", "Mean")
def _convert_sum(builder: Builder, node: NodeContext) -> Tensor:
    total = reduce(
        partial(builder.add_pointwise, "add"), map(builder.cast_to_f32, node.present_inputs)
    )
    count = len(node.present_inputs) if node.onnx_node.operator == "Mean" else 1
    return builder.cast(builder.scale(total, 1 / count), get_dtype(node.x))


@register_rule("Clip")
def _convert_clip(builder: Builder, node: NodeContext) -> Tensor:
    x, dtype = node.x, get_dtype(node.x)
    # An omitted bound is the type's finite limit, so it still clips an infinity.
    info = ml_dtypes.finfo(dtype) if is_float(x) else np.iinfo(dtype)  # type: ignore[no-untyped-call]
    limits = {1: np.array(info.min, dtype), 2: np.array(info.max, dtype)}
    if is_float(x) and not any(isinstance(bound, Value) for bound in node.inputs[1:]):
        bounds = [node.get_scalar(i) if node.has_input(i) else limits[i].item() for i in limits]
        return builder.add_pointwise("clip", x, parameters=bounds)
    for i, function in ((1, "max"), (2, "min")):
        x = _apply_function(
            builder, function, x, node.get_input(i) if node.has_input(i) else limits[i]
        )
    return x


@register_rule("Gelu")
def _convert_gelu(builder: Builder, node: NodeContext) -> Tensor:
    is_exact = node.get_enum_attribute("approximate", ("none", "tanh")) == "none"
    return builder.add_pointwise("gelu" if is_exact else "gelu_tanh", node.x)


@register_rule("Swish")
def _convert_swish(builder: Builder, node: NodeContext) -> Tensor:
    x = builder.cast_to_f32(node.x)
    gate = builder.add_pointwise("sigmoid", builder.scale(x, node["alpha"]))
    return builder.cast(builder.add_pointwise("mul", x, gate), get_dtype(node.x))


@register_rule("Mish")
def _convert_mish(builder: Builder, node: NodeContext) -> Tensor:
    softplus = builder.add_pointwise("softplus", builder.cast_to_f32(node.x))
    return builder.add_pointwise("mul", node.x, builder.add_pointwise("tanh", softplus))


@register_rule("Softsign")
def _convert_softsign(builder: Builder, node: NodeContext) -> Tensor:
    return builder.add_pointwise(
        "div", node.x, builder.add_pointwise("add", _ONE, builder.add_pointwise("abs", node.x))
    )


@register_rule("Selu")
def _convert_selu(builder: Builder, node: NodeContext) -> Tensor:
    y = builder.add_pointwise("elu", builder.cast_to_f32(node.x), parameters=[node["alpha"]])
    return builder.cast(builder.scale(y, node["gamma"]), get_dtype(node.x))


@register_rule("Celu")
def _convert_celu(builder: Builder, node: NodeContext) -> Tensor:
    x, alpha = builder.cast_to_f32(node.x), node["alpha"]
    negative = builder.scale(builder.add_pointwise("expm1", builder.scale(x, 1 / alpha)), alpha)
    return builder.add_pointwise("where_positive", node.x, negative, x)


@register_rule("Where")
def _convert_where(builder: Builder, node: NodeContext) -> Tensor:
    condition, if_true, if_false = node.get_constant(0), node.get_input(1), node.get_input(2)
    if isinstance(if_true, Value) or isinstance(if_false, Value):
        return builder.add_pointwise(
            "where_positive", if_true, if_false, builder.cast(condition, _ONE.dtype)
        )
    return broadcast_constants(builder, np.where, condition, if_true, if_false)


@register_rule("Cast", "CastLike")
def _convert_cast(builder: Builder, node: NodeContext) -> Tensor:
    node.ignore_attributes("saturate", "round_mode")  # Both apply only to 8-bit floats.
    target = node.get_optional_input(1)
    return builder.cast(
        node.x, get_numpy_dtype(node["to"]) if target is None else get_dtype(target)
    )


@register_rule("Identity")
def _convert_identity(builder: Builder, node: NodeContext) -> Tensor:
    return node.x


@register_rule("Dropout")
def _convert_dropout(builder: Builder, node: NodeContext) -> Tensor:
    node.ignore_attributes("seed")
    if node.has_input(2) and node.get_scalar(2):
        raise Error("training mode is not supported")
    return node.x
