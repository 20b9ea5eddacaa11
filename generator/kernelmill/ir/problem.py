"""A frontend's result: one specialization of an operator, or one of a model."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

from kernelmill.ir.graph import Graph, Value

Attribute = bool | int | float | str | tuple[int, ...]


@dataclass(frozen=True)
class Signature:
    """An operator as C and Python call it. `?` marks a tensor that may be absent."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: tuple[str, ...]


def _create_signature(inputs: str, outputs: str, attributes: str) -> Signature:
    return Signature(tuple(inputs.split()), tuple(outputs.split()), tuple(attributes.split()))


_CONV = _create_signature(
    "input weight bias? residual?",
    "output",
    "stride padding_before padding_after dilation groups activation enable_hf32",
)

SIGNATURES = {
    "conv2d": _CONV,
    "conv3d": _CONV,
    "group_norm": _create_signature("input weight? bias?", "output", "groups eps activation"),
    "affine_grid": _create_signature("theta", "grid", "align_corners"),
    "grid_sample": _create_signature("input grid", "output", "mode padding_mode align_corners"),
    "affine_sample": _create_signature("input theta", "output", "mode padding_mode align_corners"),
    "mhc_pre": _create_signature(
        "x phi alpha bias gamma?",
        "h_in h_post h_res inv_rms? h_mix? h_pre?",
        "norm_eps hc_eps sinkhorn_iters sinkhorn_eps",
    ),
    "mhc_sinkhorn": _create_signature("h_res", "output", "eps num_iters"),
    "mhc_post": _create_signature("x h_res h_out h_post", "output", ""),
}

# The values of the enumerated attributes. Their indices are those of the C enumerations.
CHOICES = {
    "activation": ("none", "relu", "relu6", "silu", "gelu", "sigmoid", "tanh", "hard_swish"),
    "mode": ("bilinear", "nearest", "bicubic"),
    "padding_mode": ("zeros", "border", "reflection"),
}

MODEL = "model"


@dataclass(frozen=True, eq=False)
class Problem:
    name: str  # user-supplied text
    operator: str  # a key of SIGNATURES, or MODEL
    graph: Graph
    # In the signature's order, inputs then outputs. A model's are its graph's inputs and outputs.
    tensors: tuple[Value | None, ...]
    attributes: tuple[Attribute, ...] = ()  # in the signature's order
    weights: frozenset[Value] = frozenset()  # the inputs that a caller may pack once
    algorithm: str | None = None  # selects the schedules whose names have this prefix


def get_operator_code(operator: str) -> int:
    """Its value in C's `enum km_operator`."""
    return [*SIGNATURES, MODEL].index(operator)


def serialize_attributes(operator: str, attributes: Sequence[Attribute]) -> tuple[int, ...]:
    """The operator's attribute structure in C, as unsigned 32-bit words."""
    names = () if operator == MODEL else SIGNATURES[operator].attributes
    words: list[int] = []
    for name, value in zip(names, attributes, strict=True):
        if isinstance(value, tuple):
            words += value
        elif isinstance(value, str):
            words.append(CHOICES[name].index(value))
        elif name.endswith("eps"):
            words += struct.unpack("I", struct.pack("f", value))
        else:
            words.append(int(value))
    return tuple(words)
