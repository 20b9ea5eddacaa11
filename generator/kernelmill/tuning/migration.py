"""Tuning format 1: a workload is a string with the operator's repr, and a schedule is a name."""

import ast
import re
from collections.abc import Mapping

from kernelmill.ir.tensor import DType, Layout
from kernelmill.tuning.schedule import Parameter, Schedule, format_parameter
from kernelmill.tuning.workload import Workload, WorkloadTensor, freeze_attributes, to_snake_case

# The convolution algorithms that format 2 names differently.
VERSION_1_ALGORITHM_NAMES = ("dots", "stencil", "stencil comb", "strips", "winograd lines")

_RENAMED = {
    "MatMul": "matmul",
    "after": "padding_after",
    "before": "padding_before",
    "extra": "output_padding",
    "horizon": "causal_offset",
    "kernel": "kernel_size",
    "loose": "relaxed_accuracy",
    "picks": "indices",
}

_TILES = "tile {register_tile} box {spatial_tile}"

# Each name template, with its algorithm and the parameters that it implies. A name that is not
# listed is an algorithm without parameters. The first template that applies is used.
_TEMPLATES: dict[str, Schedule] = {
    "direct {vectorized_axis} " + _TILES + " slab {n_block} chunk {k_block}"
    " staging {input_packing}{constant_row_stride}": Schedule("direct"),
    "indirect pairs " + _TILES + " chunk {k_block}": Schedule(
        "indirect", {"vectorized_axis": "output_channels", "kr": 2}
    ),
    "indirect {vectorized_axis} " + _TILES + " chunk {k_block}": Schedule("indirect"),
    "winograd {output_tile}{merge_phases}{exact_channel_block} tile {register_tile}"
    " block {m_block} run {width_tile_count} slab {n_block} chunk {k_block}"
    " weights {weights}{transpose_layout}": Schedule("winograd"),
    "winograd lines {vectorized_axis} " + _TILES + " chunk {k_block}{transpose_layout}": Schedule(
        "winograd_1d"
    ),
    "winograd lines {vectorized_axis} " + _TILES + "{transpose_layout}": Schedule("winograd_1d"),
    "strips tile {register_tile}": Schedule("pointwise_gemm"),
    "dots": Schedule("gemv"),
    "direct for each item": Schedule("gemm_per_batch"),
    "stencil comb {tiled_axis} {output_tile}": Schedule(
        "depthwise", {"input_layout": "channels_last"}
    ),
    "stencil comb {input_layout} {output_tile}": Schedule("depthwise"),
    "stencil planes band {height_tile} runs {row_tile}": Schedule(
        "sliding_window", {"input_layout": "channels_first"}
    ),
    "stencil planes band {height_tile}": Schedule(
        "sliding_window", {"input_layout": "channels_first"}
    ),
    "stencil {input_layout} band {width_tile} runs {row_tile}": Schedule("sliding_window"),
    "stencil {input_layout} band {width_tile}": Schedule("sliding_window"),
    "phases {objective}": Schedule("phase_decomposition"),
    "blocked {register_tile}": Schedule("attention_blocked"),
    "few queries": Schedule("attention_decode"),
    "map": Schedule("elementwise"),
    "runs": Schedule("normalize_contiguous"),
    "tiles": Schedule("normalize_two_pass"),
    "sample": Schedule("grid_sample"),
}

# The format 1 text of each value of an enum or a flag. Other parameters are integers or `_SHAPES`.
_ENUM_VALUES: dict[str, Mapping[str, Parameter]] = {
    "vectorized_axis": {
        "outputs": "output_channels",
        "inputs": "input_channels",
        "width": "width",
        "groups": "depthwise",
    },
    "input_packing": {
        "pixels": "channels_last",
        "planes": "channels_first",
        "chunks": "k_blocked",
        "none": "none",
    },
    "input_layout": {"channels": "channels_last", "planes": "channels_first", "staged": "packed"},
    "tiled_axis": {"d": "depth", "h": "height", "w": "width"},
    "weights": {"stored": "pretransformed", "streamed": "on_the_fly"},
    "objective": {"fastest": "min_cycles", "smallest": "min_scratch"},
    "constant_row_stride": {" adjacent": True, "": False},
    "merge_phases": {" summed": True, "": False},
    "exact_channel_block": {" snug": True, "": False},
    "transpose_layout": {" transposed": True, "": False},
}
_SHAPES = ("register_tile", "spatial_tile", "output_tile")
_FIELD = re.compile(r"\{(\w+)\}")
_TENSOR = re.compile(r"(\w+)\[([N\d, ]*)\](?: (blocked|channels_last))?( fused)?")


def parse_version_1_name(name: str) -> Schedule:
    for template, implied in _TEMPLATES.items():
        if match := re.fullmatch(_FIELD.sub(_create_field_pattern, template), name):
            parameters = {key: _parse_field(key, text) for key, text in match.groupdict().items()}
            return implied.with_parameters(**parameters)
    return Schedule(name)


def format_version_1_name(schedule: Schedule) -> str:
    """The inverse of `parse_version_1_name`, for the prefixes that a spec's `algorithm` holds."""
    for template, implied in _TEMPLATES.items():
        if implied.algorithm == schedule.algorithm:
            keys = _FIELD.findall(template)
            texts = {key: _format_field(key, schedule.parameters.get(key, False)) for key in keys}
            is_implied = implied.parameters.items() <= schedule.parameters.items()
            if is_implied and None not in texts.values():
                return template.format_map(texts)
    return schedule.algorithm


def _create_field_pattern(field: re.Match[str]) -> str:
    key = field[1]
    numbers = r"\d+(?:x\d+)*" if key in _SHAPES else r"\d+"
    return f"(?P<{key}>{'|'.join(_ENUM_VALUES.get(key, [numbers]))})"


def _parse_field(key: str, text: str) -> Parameter:
    if key in _ENUM_VALUES:
        return _ENUM_VALUES[key][text]
    return tuple(map(int, text.split("x"))) if key in _SHAPES else int(text)


def _format_field(key: str, value: Parameter) -> str | None:
    if key in _ENUM_VALUES:
        return next(
            (text for text, enum_value in _ENUM_VALUES[key].items() if enum_value == value), None
        )
    return None if value is False else format_parameter(value)


def parse_version_1_key(key: str) -> Workload:
    """Parses `target: inputs -> outputs: Operator(attributes)`, or raises ValueError."""
    match = re.fullmatch(r"([\w-]+): ([^:]+) -> ([^:]+): ((\w+)\(.*\))", key, re.DOTALL)
    if match:
        target, inputs, outputs, call, class_name = match.groups()
        call = re.sub(r"<DType\.\w+: ('\w+')>", r"\1", call)
        try:
            attributes = _evaluate_keywords(ast.parse(call, mode="eval").body)
        except (SyntaxError, TypeError):
            raise ValueError(f"invalid operator in workload {key!r}") from None
        operator = _RENAMED.get(class_name) or to_snake_case(class_name)
        tensors = _parse_tensors(inputs), _parse_tensors(outputs)
        if all(tensors):
            return Workload(target, operator, freeze_attributes(attributes), *tensors)
    raise ValueError(f"invalid workload {key!r}")


def _parse_tensors(text: str) -> tuple[WorkloadTensor, ...]:
    return tuple(
        WorkloadTensor(
            DType(dtype),
            tuple(map(int, re.findall(r"\d+", extents.replace("N", "1")))),
            Layout(layout or "plain"),
            extents.startswith("N"),
            bool(fused),
        )
        for dtype, extents, layout, fused in _TENSOR.findall(text)
    )


def _evaluate_keywords(call: ast.expr) -> dict[str, object]:
    if not isinstance(call, ast.Call):
        raise TypeError("expected a call")
    attributes: dict[str, object] = {}
    for keyword in call.keywords:
        name = str(keyword.arg)
        if name == "window":
            attributes |= _evaluate_keywords(keyword.value)
        else:
            attributes[_RENAMED.get(name, name)] = _evaluate_literal(keyword.value)
    return attributes


def _evaluate_literal(node: ast.expr) -> object:
    match node:
        case ast.Tuple(elements) | ast.List(elements):
            return [_evaluate_literal(element) for element in elements]
        case ast.Dict(keys, values):
            pairs = zip(keys, values, strict=True)
            return {_evaluate_literal(key): _evaluate_literal(value) for key, value in pairs if key}
        case ast.Call(ast.Name("range"), arguments):
            return range(*map(ast.literal_eval, arguments))
        case ast.Call(_, [argument]):  # a NumPy array or scalar
            return _evaluate_literal(argument)
    text = ast.unparse(node)
    # NumPy abbreviates a long array with an ellipsis.
    return text if text in ("inf", "-inf", "nan", "...") else ast.literal_eval(node)
