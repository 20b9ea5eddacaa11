"""Operators that create constants, and those that are supported only on constants."""

from collections.abc import Callable
from math import ceil, prod
from typing import Any

import numpy as np

from kernelmill.errors import Error
from kernelmill.frontends.onnx.builder import Builder, Tensor, get_shape
from kernelmill.frontends.onnx.call import NodeContext, register_rule
from kernelmill.ir.tensor import Array


def _divide_integers(a: Array, b: Array) -> Any:
    """Rounds towards zero."""
    if not b.all():
        raise Error("an integer is divided by zero")
    return (a - np.fmod(a, b)) // b


# The integer versions of the arithmetic operators. Evaluation in float64 would round.
INTEGER_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide_integers,
    "max": np.maximum,
    "min": np.minimum,
    "pow": lambda a, b: np.power(a, b).astype(a.dtype),
    "neg": np.negative,
    "abs": np.abs,
    "relu": lambda x: np.maximum(x, 0),
}

_LOGICAL_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "And": np.logical_and,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
    "Not": np.logical_not,
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
}


def broadcast_constants(builder: Builder, function: Callable[..., Any], *arrays: Array) -> Array:
    builder.reserve_array(np.broadcast_shapes(*(x.shape for x in arrays)))
    return np.asarray(function(*arrays))


def _get_constant_inputs(node: NodeContext) -> list[Array]:
    return [node.get_constant(i) for i in range(len(node.inputs))]


@register_rule(*_LOGICAL_FUNCTIONS)
def _convert_logical(builder: Builder, node: NodeContext) -> Tensor:
    return broadcast_constants(
        builder, _LOGICAL_FUNCTIONS[node.onnx_node.operator], *_get_constant_inputs(node)
    )


@register_rule("Mod")
def _convert_mod(builder: Builder, node: NodeContext) -> Tensor:
    return broadcast_constants(
        builder, np.fmod if node["fmod"] else np.mod, *_get_constant_inputs(node)
    )


@register_rule("Constant")
def _convert_constant(builder: Builder, node: NodeContext) -> Tensor:
    dtypes = {
        "value": None,
        "value_int": np.int64,
        "value_ints": np.int64,
        "value_float": np.float32,
        "value_floats": np.float32,
    }
    for name, dtype in dtypes.items():
        if node[name] is not None:
            return np.asarray(node[name], dtype)
    raise Error("only a dense tensor of numbers is supported")


@register_rule("ConstantOfShape")
def _convert_constant_of_shape(builder: Builder, node: NodeContext) -> Tensor:
    value = np.zeros((), np.float32) if node["value"] is None else node["value"]
    return builder.expand(value.reshape(()), node.get_integers(0))


@register_rule("Shape")
def _convert_shape(builder: Builder, node: NodeContext) -> Tensor:
    return np.array(get_shape(node.x)[node["start"] : node["end"]], np.int64)


@register_rule("Size")
def _convert_size(builder: Builder, node: NodeContext) -> Tensor:
    return np.array(prod(get_shape(node.x)), np.int64)


@register_rule("Range")
def _convert_range(builder: Builder, node: NodeContext) -> Tensor:
    node.ignore_attributes("stash_type")
    start, limit, delta = map(node.get_scalar, range(3))
    count = max(ceil((limit - start) / delta), 0)
    builder.reserve_array([count])
    return np.asarray(start + np.arange(count) * delta, node.get_constant(0).dtype)


@register_rule("Trilu")
def _convert_trilu(builder: Builder, node: NodeContext) -> Tensor:
    x = node.get_constant(0)
    builder.reserve_array(x.shape)
    return (np.triu if node["upper"] else np.tril)(
        x, node.get_scalar(1) if node.has_input(1) else 0
    )
