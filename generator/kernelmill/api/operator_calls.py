"""Resolves the arguments of each public function to an `OperatorCall`.

Each resolver has the name of its public function. Tensors are positional and settings are
keyword-only, in the order in which the public function passes them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from kernelmill.api.array_descriptors import ArrayDescriptor, DenseArraySpec
from kernelmill.errors import Error, create_mismatch_error
from kernelmill.frontends import operators
from kernelmill.ir.problem import Problem
from kernelmill.ir.tensor import Layout, Shape, TensorType


@dataclass(frozen=True)
class OperatorCall:
    problem: Problem  # with constant weights
    inputs: Sequence[DenseArraySpec]
    outputs: Sequence[DenseArraySpec]
    batch: int = 1  # used if the problem has a run-time batch size


Operand = tuple[TensorType, DenseArraySpec] | None


def validate_algorithm(algorithm: object) -> str | None:
    """Validates only the type. The planner validates the name."""
    if algorithm is None or (isinstance(algorithm, str) and algorithm):
        return algorithm
    raise create_mismatch_error("algorithm", 'None or a name such as "direct"', repr(algorithm))


def _create_plain_operand(descriptor: ArrayDescriptor | None) -> Operand:
    return (descriptor.get_tensor_type(), descriptor.get_dense_spec()) if descriptor else None


def _create_image_operand(descriptor: ArrayDescriptor | None) -> Operand:
    """An operand of shape (N, C, ...), read in place whether channels-first or channels-last."""
    if descriptor is None or not descriptor.is_channels_last:
        return _create_plain_operand(descriptor)
    return descriptor.get_tensor_type(layout=Layout.CHANNELS_LAST), descriptor.get_dense_spec(
        is_channels_last=True
    )


def _create_nhwc_operand(descriptor: ArrayDescriptor | None) -> Operand:
    if descriptor is None:
        return None
    if descriptor.rank != 4:
        raise create_mismatch_error(descriptor.name, "4 axes", list(descriptor.shape))
    n, h, w, c = descriptor.shape
    type = descriptor.get_tensor_type((n, c, h, w), Layout.CHANNELS_LAST)
    return type, descriptor.get_dense_spec()


def _create_call(
    operator: str,
    operands: Mapping[str, Operand],
    attributes: Mapping[str, Any],
    public_names: Mapping[str, str] | None = None,
) -> OperatorCall:
    """`public_names` maps attribute names to the public parameter names, for error messages."""
    types = {name: operand and operand[0] for name, operand in operands.items()}
    attributes = dict(attributes)
    algorithm = validate_algorithm(attributes.pop("algorithm", None))
    try:
        problem = operators.create_problem(operator, types, attributes, algorithm=algorithm)
    except Error as error:
        name, colon, cause = str(error).partition(": ")
        raise Error((public_names or {}).get(name, name) + colon + cause) from None
    outputs = [
        DenseArraySpec(
            value.type.shape, value.type.dtype.numpy, value.type.layout is Layout.CHANNELS_LAST
        )
        for value in problem.graph.outputs
    ]
    return OperatorCall(problem, [operand[1] for operand in operands.values() if operand], outputs)


def _use_nhwc_output(call: OperatorCall) -> OperatorCall:
    output = call.problem.graph.outputs[0].type
    return replace(call, outputs=[DenseArraySpec(output.storage_shape, output.dtype.numpy)])


def _create_conv_call(
    operator: str,
    rank: int,
    input: ArrayDescriptor,
    weight: ArrayDescriptor | None,
    bias: ArrayDescriptor | None,
    **settings: Any,
) -> OperatorCall:
    operands = {
        "input": _create_image_operand(input),
        "weight": _create_image_operand(weight),
        "bias": _create_plain_operand(bias),
    }
    if input.rank != rank + 1:
        return _create_call(operator, operands, settings)
    # PyTorch also takes one image with no batch axis.
    operands["input"] = input.get_tensor_type((1, *input.shape)), input.get_dense_spec()
    call = _create_call(operator, operands, settings | {"output_layout": Layout.PLAIN})
    return replace(call, outputs=[replace(spec, shape=spec.shape[1:]) for spec in call.outputs])


def conv2d(
    input: ArrayDescriptor,
    weight: ArrayDescriptor | None,
    bias: ArrayDescriptor | None,
    *,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    algorithm: Any,
) -> OperatorCall:
    layout = Layout.CHANNELS_LAST if weight and weight.is_channels_last else Layout.PLAIN
    window = {"stride": stride, "padding": padding, "dilation": dilation}
    settings = {"groups": groups, "algorithm": algorithm, "output_layout": layout}
    return _create_conv_call("conv2d", 2, input, weight, bias, **window, **settings)


def conv2d_nhwc(
    input: ArrayDescriptor,
    weight: ArrayDescriptor | None,
    bias: ArrayDescriptor | None,
    *,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    algorithm: Any,
) -> OperatorCall:
    operands = {
        "input": _create_nhwc_operand(input),
        "weight": _create_nhwc_operand(weight),
        "bias": _create_plain_operand(bias),
    }
    attributes = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return _use_nhwc_output(_create_call("conv2d", operands, attributes | {"algorithm": algorithm}))


def conv3d(
    input: ArrayDescriptor,
    weight: ArrayDescriptor | None,
    bias: ArrayDescriptor | None,
    *,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    algorithm: Any,
) -> OperatorCall:
    attributes = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    attributes |= {"algorithm": algorithm, "output_layout": Layout.PLAIN}
    return _create_conv_call("conv3d", 3, input, weight, bias, **attributes)


def conv3d_custom(
    input: ArrayDescriptor,
    weight: ArrayDescriptor | None,
    bias: ArrayDescriptor | None,
    *,
    strides: Any,
    pads: Any,
    dilations: Any,
    enable_hf32: Any,
    algorithm: Any,
) -> OperatorCall:
    operands = {
        "input": _create_image_operand(input),
        "weight": _create_image_operand(weight),
        "bias": _create_plain_operand(bias),
    }
    window = {"stride": strides, "padding": pads, "dilation": dilations}
    attributes = window | {"enable_hf32": enable_hf32, "output_layout": Layout.PLAIN}
    public_names = {"stride": "strides", "padding": "pads", "dilation": "dilations"}
    return _create_call("conv3d", operands, attributes | {"algorithm": algorithm}, public_names)


def _create_group_norm_call(
    input: Operand, weight: ArrayDescriptor | None, bias: ArrayDescriptor | None, **settings: Any
) -> OperatorCall:
    operands = {
        "input": input,
        "weight": _create_plain_operand(weight),
        "bias": _create_plain_operand(bias),
    }
    return _create_call("group_norm", operands, settings, {"groups": "num_groups"})


def group_norm(
    input: ArrayDescriptor,
    weight: ArrayDescriptor | None,
    bias: ArrayDescriptor | None,
    *,
    num_groups: Any,
    eps: Any,
) -> OperatorCall:
    settings = {"groups": num_groups, "eps": eps, "output_layout": Layout.PLAIN}
    return _create_group_norm_call(_create_image_operand(input), weight, bias, **settings)


def fused_group_norm_silu(
    input: ArrayDescriptor,
    weight: ArrayDescriptor | None,
    bias: ArrayDescriptor | None,
    *,
    num_groups: Any,
    eps: Any,
) -> OperatorCall:
    settings = {"groups": num_groups, "eps": eps, "output_layout": Layout.PLAIN}
    return _create_group_norm_call(
        _create_image_operand(input), weight, bias, **settings, activation="silu"
    )


def fused_group_norm_silu_nhwc(
    input: ArrayDescriptor,
    weight: ArrayDescriptor | None,
    bias: ArrayDescriptor | None,
    *,
    num_groups: Any,
    eps: Any,
    act_type: Any,
) -> OperatorCall:
    if not isinstance(act_type, int | np.integer) or act_type not in (0, 1):
        raise create_mismatch_error("act_type", "0 (none) or 1 (SiLU)", repr(act_type))
    settings = {"groups": num_groups, "eps": eps, "activation": "silu" if act_type else "none"}
    return _use_nhwc_output(
        _create_group_norm_call(_create_nhwc_operand(input), weight, bias, **settings)
    )


def _get_align_corners_attribute(align_corners: Any) -> dict[str, Any]:
    """None selects the default, as in PyTorch."""
    return {} if align_corners is None else {"align_corners": align_corners}


def affine_grid(theta: ArrayDescriptor, *, size: Any, align_corners: Any) -> OperatorCall:
    attributes = {"size": size, **_get_align_corners_attribute(align_corners)}
    return _create_call("affine_grid", {"theta": _create_plain_operand(theta)}, attributes)


def grid_sample(
    input: ArrayDescriptor,
    grid: ArrayDescriptor | None,
    *,
    mode: Any,
    padding_mode: Any,
    align_corners: Any,
) -> OperatorCall:
    attributes = {"mode": mode, "padding_mode": padding_mode, "output_layout": Layout.PLAIN}
    operands = {"input": _create_image_operand(input), "grid": _create_plain_operand(grid)}
    return _create_call(
        "grid_sample", operands, attributes | _get_align_corners_attribute(align_corners)
    )


def affine_sample(
    input: ArrayDescriptor,
    theta: ArrayDescriptor | None,
    *,
    size: Any,
    mode: Any,
    padding_mode: Any,
    align_corners: Any,
) -> OperatorCall:
    attributes = {"mode": mode, "padding_mode": padding_mode, "output_layout": Layout.PLAIN}
    operands = {"input": _create_image_operand(input), "theta": _create_plain_operand(theta)}
    return _create_call(
        "affine_sample",
        operands,
        attributes | _get_align_corners_attribute(align_corners) | {"size": size},
    )


def _get_token_shape(descriptor: ArrayDescriptor, axes: str) -> Shape:
    if descriptor.rank not in (3, 4):
        raise create_mismatch_error(
            descriptor.name, f"shape [T, {axes}] or [B, S, {axes}]", list(descriptor.shape)
        )
    return descriptor.shape[:-2]


def _create_token_operand(
    descriptor: ArrayDescriptor | None, token_shape: Shape, element_shape: Shape
) -> Operand:
    """The token count is the run-time batch size, so that one kernel serves all counts."""
    if descriptor and descriptor.shape != (*token_shape, *element_shape):
        raise create_mismatch_error(
            descriptor.name, f"shape {[*token_shape, *element_shape]}", list(descriptor.shape)
        )
    return (
        (descriptor.get_tensor_type((1, *element_shape), batched=True), descriptor.get_dense_spec())
        if descriptor
        else None
    )


def _apply_token_shape(call: OperatorCall, token_shape: Shape) -> OperatorCall:
    outputs = [replace(spec, shape=(*token_shape, *spec.shape[1:])) for spec in call.outputs]
    return replace(call, outputs=outputs, batch=prod(token_shape))


def mhc_pre(
    x: ArrayDescriptor,
    phi: ArrayDescriptor | None,
    alpha: ArrayDescriptor | None,
    bias: ArrayDescriptor | None,
    gamma: ArrayDescriptor | None,
    *,
    norm_eps: Any,
    hc_eps: Any,
    out_flag: Any,
) -> OperatorCall:
    token_shape = _get_token_shape(x, "N, D")
    operands = {
        "x": _create_token_operand(x, token_shape, x.shape[-2:]),
        "phi": _create_plain_operand(phi),
    }
    operands |= {
        "alpha": _create_plain_operand(alpha),
        "bias": _create_plain_operand(bias),
        "gamma": _create_plain_operand(gamma),
    }
    attributes = {"norm_eps": norm_eps, "hc_eps": hc_eps, "out_flag": out_flag}
    return _apply_token_shape(_create_call("mhc_pre", operands, attributes), token_shape)


def mhc_sinkhorn(h_res: ArrayDescriptor, *, eps: Any, num_iters: Any) -> OperatorCall:
    token_shape = _get_token_shape(h_res, "N, N")
    operands = {"h_res": _create_token_operand(h_res, token_shape, h_res.shape[-1:] * 2)}
    attributes = {"eps": eps, "num_iters": num_iters}
    return _apply_token_shape(_create_call("mhc_sinkhorn", operands, attributes), token_shape)


def mhc_post(
    x: ArrayDescriptor,
    h_res: ArrayDescriptor | None,
    h_out: ArrayDescriptor | None,
    h_post: ArrayDescriptor | None,
) -> OperatorCall:
    token_shape = _get_token_shape(x, "N, D")
    n, d = x.shape[-2:]
    operands = {
        "x": _create_token_operand(x, token_shape, (n, d)),
        "h_res": _create_token_operand(h_res, token_shape, (n, n)),
        "h_out": _create_token_operand(h_out, token_shape, (d,)),
        "h_post": _create_token_operand(h_post, token_shape, (n,)),
    }
    return _apply_token_shape(_create_call("mhc_post", operands, {}), token_shape)
