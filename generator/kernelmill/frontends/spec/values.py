"""Parsers and pydantic types for the values of a spec's keys."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import product
from math import prod
from reprlib import repr as abbreviate
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, PlainValidator

from kernelmill import limits
from kernelmill.ir.problem import CHOICES
from kernelmill.ir.tensor import DType, Layout, Shape, TensorType

T = TypeVar("T")

DTYPES = {
    **dict.fromkeys(("f32", "fp32", "float32", "float"), DType.F32),
    **dict.fromkeys(("f16", "fp16", "float16", "half"), DType.F16),
    **dict.fromkeys(("bf16", "bfloat16"), DType.BF16),
}

# By the number of axes.
LAYOUT_NAMES = {
    Layout.PLAIN: {3: "NCL", 4: "NCHW", 5: "NCDHW"},
    Layout.CHANNELS_LAST: {3: "NLC", 4: "NHWC", 5: "NDHWC"},
    Layout.BLOCKED: {3: "NC1LC0", 4: "NC1HWC0", 5: "NDC1HWC0"},
}
WEIGHT_LAYOUT_NAMES = {
    Layout.PLAIN: {4: "OIHW", 5: "OIDHW"},
    Layout.CHANNELS_LAST: {4: "OHWI", 5: "ODHWI"},
    Layout.FRACTAL_Z: {4: "FRACTAL_Z", 5: "FRACTAL_Z_3D"},
}


def normalize_key(name: str) -> str:
    """Keys and keywords are case-insensitive, and "-" and " " equal "_"."""
    return name.strip().lower().replace("-", "_").replace(" ", "_")


def format_suggestion(name: str, known: Iterable[str]) -> str:
    spellings = {normalize_key(name): name for name in known}
    matches = get_close_matches(normalize_key(name[:100]), spellings, n=1)
    return (
        f"did you mean {spellings[matches[0]]}?"
        if matches
        else f"known: {', '.join(spellings.values())}"
    )


def create_keyword_parser(keywords: Mapping[str, T]) -> Callable[[object], T]:
    normalized = {normalize_key(name): value for name, value in keywords.items()}

    def parse_keyword(value: object) -> T:
        if not isinstance(value, str):
            raise ValueError(f"expected one of {', '.join(keywords)}, got {abbreviate(value)}")
        if normalize_key(value) not in normalized:
            raise ValueError(
                f"unknown value {abbreviate(value)}; {format_suggestion(value, keywords)}"
            )
        return normalized[normalize_key(value)]

    return parse_keyword


@dataclass(frozen=True)
class ShapeSpec:
    shape: Shape
    is_batched: bool

    def to_tensor_type(self, dtype: DType, layout: Layout = Layout.PLAIN) -> TensorType:
        return TensorType(self.shape, dtype, layout, self.is_batched)


def _parse_shape(value: object) -> ShapeSpec:
    if not isinstance(value, list) or not value:
        raise ValueError(f"expected a shape such as [1, 64, 56, 56], got {abbreviate(value)}")
    is_batched = isinstance(value[0], str) and value[0].isidentifier()
    shape = (1, *value[1:]) if is_batched else tuple(value)
    if not all(type(extent) is int and 1 <= extent <= limits.MAX_EXTENT for extent in shape):
        raise ValueError(
            f'expected extents from 1 to {limits.MAX_EXTENT}, of which the first may be "N" to '
            f"leave it to run time, got {abbreviate(value)}"
        )
    return ShapeSpec(shape, is_batched)


def _parse_per_axis(value: object) -> int | Shape:
    values: list[Any] = value if isinstance(value, list) else [value]
    if not values or not all(type(v) is int for v in values):
        raise ValueError(f"expected an integer, or one for each axis, got {abbreviate(value)}")
    return int(values[0]) if len(values) == 1 else tuple(values)


def _parse_padding(value: object) -> int | Shape | str:
    return normalize_key(value) if isinstance(value, str) else _parse_per_axis(value)


def _parse_optional_tensor(value: object) -> bool | DType:
    if isinstance(value, bool):
        return value
    if isinstance(value, str):
        return create_keyword_parser(DTYPES)(value)
    raise ValueError(f'expected true, false or a dtype such as "f32", got {abbreviate(value)}')


def _index_layouts_by_name(names: Mapping[Layout, Mapping[int, str]]) -> dict[str, Layout]:
    keywords = {name: layout for layout, ranks in names.items() for name in ranks.values()}
    return keywords | {layout.value: layout for layout in names}


def _list_alternatives(value: object) -> list[Any]:
    if value == []:
        raise ValueError("expected at least one value, got []")
    return value if isinstance(value, list) else [value]


def _list_vector_alternatives(value: object) -> list[Any]:
    """For a value that may be a list itself: a flat list of numbers is one value."""
    is_flat = isinstance(value, list) and all(isinstance(v, int | float) for v in value)
    return [value] if is_flat else _list_alternatives(value)


def _list_shape_alternatives(value: object) -> list[Any]:
    """Expands a shape or a list of shapes, in which any extent may be a list of alternatives."""
    is_shape_list = isinstance(value, list) and all(isinstance(v, list) for v in value)
    shapes: list[Any] = []
    for shape in _list_alternatives(value) if is_shape_list else [value]:
        if not isinstance(shape, list):
            return [shape]
        if len(shape) > limits.MAX_RANK:
            raise ValueError(f"expected at most {limits.MAX_RANK} axes, got {len(shape)}")
        axes = [_list_alternatives(extent) for extent in shape]
        if len(shapes) + prod(map(len, axes)) > limits.MAX_SPECIALIZATIONS:
            raise ValueError(f"expected at most {limits.MAX_SPECIALIZATIONS} shapes, got more")
        shapes += map(list, product(*axes))
    return shapes


def _create_enum_validator(attribute: str, **aliases: str) -> PlainValidator:
    return PlainValidator(
        create_keyword_parser({name: name for name in CHOICES[attribute]} | aliases)
    )


OneOrMore = Annotated[list[T], BeforeValidator(_list_alternatives)]
OneOrMoreLists = Annotated[list[T], BeforeValidator(_list_vector_alternatives)]

Shapes = Annotated[
    list[Annotated[ShapeSpec, PlainValidator(_parse_shape)]],
    BeforeValidator(_list_shape_alternatives),
]
PerAxis = OneOrMoreLists[Annotated[int | Shape, PlainValidator(_parse_per_axis)]]
Paddings = OneOrMoreLists[Annotated[int | Shape | str, PlainValidator(_parse_padding)]]
DTypes = OneOrMore[Annotated[DType, PlainValidator(create_keyword_parser(DTYPES))]]
OptionalTensors = OneOrMore[Annotated[bool | DType, PlainValidator(_parse_optional_tensor)]]
Layouts = OneOrMore[
    Annotated[Layout, PlainValidator(create_keyword_parser(_index_layouts_by_name(LAYOUT_NAMES)))]
]
_WEIGHT_LAYOUTS = _index_layouts_by_name(WEIGHT_LAYOUT_NAMES) | {
    name: layout
    for name, layout in _index_layouts_by_name(LAYOUT_NAMES).items()
    if layout in WEIGHT_LAYOUT_NAMES
}
WeightLayouts = OneOrMore[Annotated[Layout, PlainValidator(create_keyword_parser(_WEIGHT_LAYOUTS))]]
Activations = OneOrMore[
    Annotated[str, _create_enum_validator("activation", swish="silu", hardswish="hard_swish")]
]
Modes = OneOrMore[
    Annotated[str, _create_enum_validator("mode", linear="bilinear", trilinear="bilinear")]
]
PaddingModes = OneOrMore[Annotated[str, _create_enum_validator("padding_mode")]]
Flags = OneOrMore[Annotated[int, BeforeValidator(lambda v: int(v) if isinstance(v, bool) else v)]]
