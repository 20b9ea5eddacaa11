"""The keys of each operator's entry, and the tensor types that they specify.

Every list field holds alternatives. An omitted key is `None` here, and gets its default from
`frontends.operators`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from math import prod
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field

from kernelmill.errors import Error, create_mismatch_error
from kernelmill.frontends import operators
from kernelmill.frontends.spec import values
from kernelmill.frontends.spec.values import OneOrMore
from kernelmill.ir.problem import Problem
from kernelmill.ir.tensor import DType, Layout, Shape, TensorType

Combination = Mapping[str, Any]  # one alternative for each key that is present
Types = dict[str, TensorType | None]

DEFAULT_WEIGHT_LAYOUTS = {
    Layout.PLAIN: Layout.PLAIN,
    Layout.CHANNELS_LAST: Layout.CHANNELS_LAST,
    Layout.BLOCKED: Layout.FRACTAL_Z,
}


class Entry(BaseModel):
    model_config: ClassVar[ConfigDict] = ConfigDict(extra="forbid", strict=True, defer_build=True)

    operator: str
    name: str | None = None
    algorithm: str | None = None
    dtype: values.DTypes = [DType.F32]

    @property
    def alternatives(self) -> dict[str, list[Any]]:
        return {key: value for key, value in self if isinstance(value, list)}

    @property
    def problem_count(self) -> int:
        return prod(map(len, self.alternatives.values()))

    def generate_problems(self) -> Iterator[Problem]:
        alternatives = self.alternatives
        for selected in product(*alternatives.values()):
            combination = dict(zip(alternatives, selected, strict=True))
            try:
                yield self.create_problem(combination)
            except Error as error:
                is_plain = combination.get("layout", Layout.PLAIN) is Layout.PLAIN
                if is_plain or "channels" not in str(error):
                    raise
                raise Error(
                    f"{error} (shapes are written channels first in every layout)"
                ) from None

    def create_problem(self, combination: Combination, **additional_types: TensorType) -> Problem:
        defaults = operators.DEFAULTS[self.operator]
        return operators.create_problem(
            self.operator,
            self.get_input_types(combination) | additional_types,
            {key: value for key, value in combination.items() if key in defaults},
            name=self.name,
            algorithm=self.algorithm,
            constant_weights=getattr(self, "constant_weights", True),
        )

    def get_input_types(self, combination: Combination) -> Types:
        raise NotImplementedError


class _ImageEntry(Entry):
    input: values.Shapes
    layout: values.Layouts = [Layout.PLAIN]
    output_layout: values.Layouts | None = None

    def get_input_types(self, combination: Combination) -> Types:
        return {
            "input": combination["input"].to_tensor_type(
                combination["dtype"], combination["layout"]
            )
        }


def _get_optional_type(
    combination: Combination, key: str, shape: Shape, dtype: DType
) -> TensorType | None:
    value = combination.get(key, False)
    return TensorType(shape, dtype if value is True else value) if value else None


class Conv(_ImageEntry):
    weight: values.Shapes
    weight_layout: values.WeightLayouts | None = None
    bias: values.OptionalTensors | None = None
    residual: values.OptionalTensors | None = None
    stride: values.PerAxis | None = None
    padding: values.Paddings | None = None
    padding_before: values.PerAxis | None = None
    padding_after: values.PerAxis | None = None
    dilation: values.PerAxis | None = None
    groups: OneOrMore[int] | None = None
    activation: values.Activations | None = None
    enable_hf32: OneOrMore[bool] | None = None
    constant_weights: bool = True

    def get_input_types(self, combination: Combination) -> Types:
        layout = combination.get("weight_layout", DEFAULT_WEIGHT_LAYOUTS[combination["layout"]])
        weight = combination["weight"].to_tensor_type(combination["dtype"], layout)
        bias = _get_optional_type(combination, "bias", weight.shape[:1], combination["dtype"])
        return super().get_input_types(combination) | {"weight": weight, "bias": bias}

    def create_problem(self, combination: Combination, **additional_types: TensorType) -> Problem:
        problem = super().create_problem(combination)
        if not (residual := combination.get("residual")):
            return problem
        output = problem.graph.outputs[0].type
        dtype = output.dtype if residual is True else residual
        return super().create_problem(combination, residual=replace(output, dtype=dtype))


class GroupNorm(_ImageEntry):
    groups: OneOrMore[int]
    weight: values.OptionalTensors | None = None
    bias: values.OptionalTensors | None = None
    eps: OneOrMore[float] | None = None
    activation: values.Activations | None = None

    def get_input_types(self, combination: Combination) -> Types:
        channel_shape = combination["input"].shape[1:2]
        affine = {
            k: _get_optional_type(combination, k, channel_shape, combination["dtype"])
            for k in ("weight", "bias")
        }
        return super().get_input_types(combination) | affine


def _get_theta_type(size: values.ShapeSpec, dtype: DType) -> TensorType:
    if len(size.shape) not in (4, 5):
        raise create_mismatch_error("size", "[N, C, H, W] or [N, C, D, H, W]", list(size.shape))
    rank = len(size.shape) - 2
    return TensorType((size.shape[0], rank, rank + 1), dtype, batched=size.is_batched)


class _SizedEntry(Entry):
    size: values.Shapes
    align_corners: OneOrMore[bool] | None = None

    def create_problem(self, combination: Combination, **additional_types: TensorType) -> Problem:
        theta = _get_theta_type(
            combination["size"], combination.get("theta_dtype", combination["dtype"])
        )
        return super().create_problem(
            {**combination, "size": combination["size"].shape}, theta=theta
        )


class AffineGrid(_SizedEntry):
    def get_input_types(self, combination: Combination) -> Types:
        return {}


class _SampleEntry(_ImageEntry):
    mode: values.Modes | None = None
    padding_mode: values.PaddingModes | None = None
    align_corners: OneOrMore[bool] | None = None


class GridSample(_SampleEntry):
    grid: values.Shapes
    grid_dtype: values.DTypes | None = None

    def get_input_types(self, combination: Combination) -> Types:
        grid = combination["grid"].to_tensor_type(
            combination.get("grid_dtype", combination["dtype"])
        )
        return super().get_input_types(combination) | {"grid": grid}


class AffineSample(_SizedEntry, _SampleEntry):
    theta_dtype: values.DTypes | None = None


def _get_token_type(combination: Combination, key: str) -> TensorType:
    """Flattens the batch and sequence axes of `key` into one token axis."""
    type: TensorType = combination[key].to_tensor_type(combination["dtype"])
    if type.rank not in (3, 4):
        raise create_mismatch_error(
            key, "3 axes, or 4 with a batch before the tokens", list(type.shape)
        )
    return replace(type, shape=(1 if type.batched else prod(type.shape[:-2]), *type.shape[-2:]))


class MhcPre(Entry):
    x: values.Shapes
    gamma: values.OptionalTensors | None = None
    out_flag: values.Flags | None = None
    norm_eps: OneOrMore[float] | None = None
    hc_eps: OneOrMore[float] | None = None
    sinkhorn_iters: OneOrMore[int] | None = None
    sinkhorn_eps: OneOrMore[float] | None = None
    constant_weights: bool = True

    def get_input_types(self, combination: Combination) -> Types:
        x = _get_token_type(combination, "x")
        n, d = x.shape[-2:]
        return {
            "x": x,
            "phi": TensorType((n * n + 2 * n, n * d)),
            "alpha": TensorType((3,)),
            "bias": TensorType((n * n + 2 * n,)),
            "gamma": _get_optional_type(combination, "gamma", (n, d), DType.F32),
        }


class MhcSinkhorn(Entry):
    h_res: values.Shapes
    eps: OneOrMore[float] | None = None
    num_iters: OneOrMore[int] | None = None

    def get_input_types(self, combination: Combination) -> Types:
        return {"h_res": _get_token_type(combination, "h_res")}


class MhcPost(Entry):
    x: values.Shapes

    def get_input_types(self, combination: Combination) -> Types:
        x = _get_token_type(combination, "x")
        token_count, n, d = x.shape
        return {
            "x": x,
            "h_res": replace(x, shape=(token_count, n, n), dtype=DType.F32),
            "h_out": replace(x, shape=(token_count, d)),
            "h_post": replace(x, shape=(token_count, n), dtype=DType.F32),
        }


ENTRIES: dict[str, type[Entry]] = {
    "conv2d": Conv,
    "conv3d": Conv,
    "group_norm": GroupNorm,
    "affine_grid": AffineGrid,
    "grid_sample": GridSample,
    "affine_sample": AffineSample,
    "mhc_pre": MhcPre,
    "mhc_sinkhorn": MhcSinkhorn,
    "mhc_post": MhcPost,
}


class Document(BaseModel):
    model_config: ClassVar[ConfigDict] = Entry.model_config

    version: int = 1
    name: str | None = Field(default=None, min_length=1)
    kernel: OneOrMore[dict[str, Any]]
