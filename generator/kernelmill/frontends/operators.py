"""Creates a problem from an operator's name, input types and attributes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Integral, Real
from reprlib import repr as abbreviate
from typing import Any

import numpy as np

from kernelmill import limits
from kernelmill.errors import Error, create_mismatch_error
from kernelmill.ir.graph import Graph, Op, Value, create_node
from kernelmill.ir.problem import CHOICES, SIGNATURES, Attribute, Problem
from kernelmill.ir.tensor import DType, Layout, Shape, TensorType
from kernelmill.ops.conv import Conv, Window
from kernelmill.ops.grid import AffineGrid, AffineSample, GridSample
from kernelmill.ops.mhc import MhcPost, MhcPre, MhcSinkhorn
from kernelmill.ops.norm import GroupNorm
from kernelmill.ops.pointwise import Pointwise

Types = Mapping[str, TensorType]
Settings = dict[str, Any]

_CONV_DEFAULTS: Settings = {
    "stride": 1,
    "padding": None,
    "padding_before": None,
    "padding_after": None,
    "dilation": 1,
    "groups": 1,
    "activation": "none",
    "enable_hf32": False,
    "output_layout": None,
}
_SAMPLE_DEFAULTS: Settings = {
    "mode": "bilinear",
    "padding_mode": "zeros",
    "align_corners": False,
    "output_layout": None,
}

# The signature's attributes, and the settings that a C caller implies by its output tensors.
DEFAULTS: dict[str, Settings] = {
    "conv2d": _CONV_DEFAULTS,
    "conv3d": _CONV_DEFAULTS,
    "group_norm": {"groups": None, "eps": 1e-5, "activation": "none", "output_layout": None},
    "affine_grid": {"size": None, "align_corners": False},
    "grid_sample": _SAMPLE_DEFAULTS,
    "affine_sample": {"size": None, **_SAMPLE_DEFAULTS},
    "mhc_pre": {
        "norm_eps": 1e-6,
        "hc_eps": 1e-6,
        "sinkhorn_iters": 0,
        "sinkhorn_eps": 1e-6,
        "out_flag": 0,
    },
    "mhc_sinkhorn": {"eps": 1e-6, "num_iters": 20},
    "mhc_post": {},
}

_PARAMETER_NAMES = ("weight", "bias", "phi", "alpha", "gamma")  # inputs without a batch axis
_PREPACKED_OPERATORS = ("conv2d", "conv3d", "mhc_pre")  # these benefit from packed parameters

_F32_MAX = float(np.finfo(np.float32).max)


def create_problem(
    operator: str,
    types: Mapping[str, TensorType | None],
    attributes: Mapping[str, object] | None = None,
    *,
    name: str | None = None,
    algorithm: str | None = None,
    constant_weights: bool = True,
) -> Problem:
    """`types` has the input types. If not `constant_weights`, weights may change in every call."""
    signature = SIGNATURES[operator]
    name = name or operator
    inputs = _create_inputs(operator, types)
    settings = _parse_settings(operator, attributes or {})
    op = _OP_FACTORIES[operator]({key: value.type for key, value in inputs.items()}, settings)

    nodes = [create_node(op, *(v for key, v in inputs.items() if key != "residual"), name=name)]
    if residual := inputs.get("residual"):
        result = nodes[-1].outputs[0]
        if residual.type.shape != result.type.shape:
            raise create_mismatch_error("residual", f"the shape of {result.type}", residual.type)
        nodes.append(create_node(Pointwise("add"), result, residual, name=name))
    if settings.get("activation", "none") != "none":
        nodes.append(
            create_node(Pointwise(settings["activation"]), nodes[-1].outputs[0], name=name)
        )

    layout = settings.get("output_layout")
    outputs = {
        key: Value(key, replace(value.type, layout=layout or value.type.layout))
        for key, value in zip(
            _strip_optional_markers(signature.outputs), nodes[-1].outputs, strict=False
        )
    }
    nodes[-1] = replace(nodes[-1], outputs=tuple(outputs.values()))
    weights = _PARAMETER_NAMES if constant_weights and operator in _PREPACKED_OPERATORS else ()
    return Problem(
        name,
        operator,
        Graph(tuple(inputs.values()), tuple(outputs.values()), tuple(nodes)),
        (
            *map(inputs.get, _strip_optional_markers(signature.inputs)),
            *map(outputs.get, _strip_optional_markers(signature.outputs)),
        ),
        tuple(settings[key] for key in signature.attributes),
        frozenset(value for key, value in inputs.items() if key in weights),
        algorithm,
    )


def get_tensor_types(problem: Problem) -> dict[str, TensorType]:
    return {value.name: value.type for value in problem.tensors if value}


def get_attributes(problem: Problem) -> dict[str, Attribute]:
    return dict(zip(SIGNATURES[problem.operator].attributes, problem.attributes, strict=True))


def get_selection_key(problem: Problem) -> object:
    """Returns the properties of `problem` by which a call selects its specialization."""
    attributes = (float(np.float32(a)) if isinstance(a, float) else a for a in problem.attributes)
    return problem.operator, *(value and value.type for value in problem.tensors), *attributes


def _strip_optional_markers(tensors: tuple[str, ...]) -> list[str]:
    return [name.removesuffix("?") for name in tensors]


def _create_inputs(operator: str, types: Mapping[str, TensorType | None]) -> dict[str, Value]:
    names = SIGNATURES[operator].inputs
    if unknown := types.keys() - set(_strip_optional_markers(names)):
        raise create_mismatch_error(
            operator, f"tensors among {', '.join(_strip_optional_markers(names))}", sorted(unknown)
        )
    inputs = {}
    for key, declared_name in zip(_strip_optional_markers(names), names, strict=True):
        if (type := types.get(key)) is None:
            if key == declared_name:
                raise create_mismatch_error(key, "a tensor", None)
            continue
        if type.layout is not Layout.PLAIN and type.rank < 3:
            raise create_mismatch_error(
                key, f"at least 3 axes in the layout {type.layout}", list(type.shape)
            )
        is_batched = key not in _PARAMETER_NAMES and (types[names[0]] or type).batched
        if type.batched != is_batched:
            raise create_mismatch_error(
                key, f"a {'run-time' if is_batched else 'fixed'} leading extent", type
            )
        inputs[key] = Value(key, type)
    return inputs


def _parse_settings(operator: str, attributes: Mapping[str, object]) -> Settings:
    defaults = DEFAULTS[operator]
    if unknown := attributes.keys() - defaults.keys():
        raise create_mismatch_error(
            operator, f"attributes among {', '.join(defaults)}", sorted(unknown)
        )
    settings = {**defaults, **attributes}
    for key, value in settings.items():
        if key in CHOICES and not (isinstance(value, str) and value in CHOICES[key]):
            raise create_mismatch_error(key, f"one of {', '.join(CHOICES[key])}", abbreviate(value))
        if key.endswith("eps"):
            if not isinstance(value, Real) or not 0 <= value <= _F32_MAX:  # type: ignore[operator]
                raise create_mismatch_error(key, "a finite number of at least 0", abbreviate(value))
            settings[key] = float(value)
        elif key in ("groups", "num_iters", "sinkhorn_iters"):
            settings[key] = _parse_integer(key, value, minimum=0 if key == "sinkhorn_iters" else 1)
        elif key in ("align_corners", "enable_hf32", "out_flag"):
            if not isinstance(value, Integral | np.bool_) or value not in (0, 1):
                expected = "0 or 1" if key == "out_flag" else "True or False"
                raise create_mismatch_error(key, expected, abbreviate(value))
            settings[key] = bool(value)
    return settings


def _parse_integer(name: str, value: object, minimum: int) -> int:
    if not isinstance(value, Integral) or not minimum <= int(value) <= limits.MAX_EXTENT:
        raise create_mismatch_error(
            name, f"an integer from {minimum} to {limits.MAX_EXTENT}", abbreviate(value)
        )
    return int(value)


def _parse_per_axis(name: str, value: object, rank: int, minimum: int) -> Shape:
    values = value if isinstance(value, tuple | list) else (value,)
    if len(values) not in (1, rank):
        raise create_mismatch_error(name, f"1 or {rank} integers", abbreviate(value))
    return tuple(_parse_integer(name, v, minimum) for v in values) * (rank // len(values))


def _check_dtype(types: Types, name: str, *allowed: DType) -> None:
    if name in types and types[name].dtype not in allowed:
        expected = " or ".join(dict.fromkeys(map(str, allowed)))
        raise create_mismatch_error(name, f"dtype {expected}", types[name].dtype)


def _parse_padding(settings: Settings, kernel_size: Shape) -> tuple[Shape, Shape]:
    rank, padding = len(kernel_size), settings["padding"]
    sides = {key: settings[key] for key in ("padding_before", "padding_after")}
    if padding is None:
        before, after = (
            _parse_per_axis(k, 0 if v is None else v, rank, 0) for k, v in sides.items()
        )
        return before, after
    if any(side is not None for side in sides.values()):
        raise Error("padding: cannot be combined with padding_before or padding_after")
    if not isinstance(padding, str):
        return (_parse_per_axis("padding", padding, rank, 0),) * 2
    if padding == "valid":
        return ((0,) * rank,) * 2
    if padding != "same":
        raise create_mismatch_error("padding", 'numbers, "same" or "valid"', abbreviate(padding))
    if math.prod(settings["stride"]) > 1:
        raise create_mismatch_error("stride", '1 with padding "same"', list(settings["stride"]))
    total = [(k - 1) * d for k, d in zip(kernel_size, settings["dilation"], strict=True)]
    return tuple(n // 2 for n in total), tuple(n - n // 2 for n in total)


def _create_conv(rank: int, types: Types, settings: Settings) -> Op:
    for name in ("input", "weight"):
        if types[name].rank != rank + 2:
            raise create_mismatch_error(name, f"{rank + 2} axes", list(types[name].shape))
    dtype = types["input"].dtype
    _check_dtype(types, "weight", dtype)
    _check_dtype(types, "bias", dtype, DType.F32)
    _check_dtype(types, "residual", dtype)
    stride = settings["stride"] = _parse_per_axis("stride", settings["stride"], rank, 1)
    dilation = settings["dilation"] = _parse_per_axis("dilation", settings["dilation"], rank, 1)
    before, after = _parse_padding(settings, types["weight"].shape[2:])
    settings.update(padding_before=before, padding_after=after)
    return Conv(
        Window(stride, before, after, dilation), settings["groups"], settings["enable_hf32"]
    )


def _create_group_norm(types: Types, settings: Settings) -> Op:
    if not 3 <= types["input"].rank <= 5:
        raise create_mismatch_error("input", "3 to 5 axes", list(types["input"].shape))
    for name in ("weight", "bias"):
        _check_dtype(types, name, types["input"].dtype, DType.F32)
    return GroupNorm(settings["groups"], settings["eps"], "weight" in types, "bias" in types)


def _parse_spatial_size(types: Types, value: object) -> Shape:
    """Validates the full output shape `value`, and returns its spatial extents."""
    if not isinstance(value, tuple | list) or len(value) not in (4, 5):
        raise create_mismatch_error("size", "(N, C, H, W) or (N, C, D, H, W)", abbreviate(value))
    size = _parse_per_axis("size", value, len(value), 1)
    if types["theta"].shape != (expected := (size[0], len(size) - 2, len(size) - 1)):
        shape = f"shape {list(expected)} for the size {list(size)}"
        raise create_mismatch_error("theta", shape, list(types["theta"].shape))
    if "input" in types and size[:2] != (leading := types["input"].shape[:2]):
        raise create_mismatch_error(
            "size", f"the input's batch and channels, {list(leading)}", list(size[:2])
        )
    return size[2:]


def _parse_sampling(types: Types, settings: Settings) -> tuple[str, str, bool]:
    for name in ("grid", "theta"):
        _check_dtype(types, name, types["input"].dtype, DType.F32)
    return settings["mode"], settings["padding_mode"], settings["align_corners"]


def _create_mhc_pre(types: Types, settings: Settings) -> Op:
    return MhcPre(
        norm_eps=settings["norm_eps"],
        hc_eps=settings["hc_eps"],
        sinkhorn_iters=settings["sinkhorn_iters"],
        sinkhorn_eps=settings["sinkhorn_eps"],
        out_flag=settings["out_flag"],
    )


def _create_mhc_post(types: Types, settings: Settings) -> Op:
    _check_dtype(types, "h_out", types["x"].dtype)
    for name in ("h_res", "h_post"):
        _check_dtype(types, name, DType.F32, types["x"].dtype)
    return MhcPost()


# Each factory also normalizes `settings` in place to the form of the signature's attributes.
_OP_FACTORIES: dict[str, Callable[[Types, Settings], Op]] = {
    "conv2d": lambda types, settings: _create_conv(2, types, settings),
    "conv3d": lambda types, settings: _create_conv(3, types, settings),
    "group_norm": _create_group_norm,
    "affine_grid": lambda types, settings: AffineGrid(
        _parse_spatial_size(types, settings["size"]), settings["align_corners"]
    ),
    "grid_sample": lambda types, settings: GridSample(*_parse_sampling(types, settings)),
    "affine_sample": lambda types, settings: AffineSample(
        _parse_spatial_size(types, settings["size"]), *_parse_sampling(types, settings)
    ),
    "mhc_pre": _create_mhc_pre,
    "mhc_sinkhorn": lambda types, settings: MhcSinkhorn(settings["eps"], settings["num_iters"]),
    "mhc_post": _create_mhc_post,
}
