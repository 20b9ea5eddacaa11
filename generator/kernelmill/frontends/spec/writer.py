"""Formats problems as spec entries."""

from collections.abc import Iterable, Iterator

import tomli_w

from kernelmill.frontends.operators import DEFAULTS, get_attributes, get_tensor_types
from kernelmill.frontends.spec.entries import DEFAULT_WEIGHT_LAYOUTS, ENTRIES
from kernelmill.frontends.spec.reader import VERSION
from kernelmill.frontends.spec.values import LAYOUT_NAMES, WEIGHT_LAYOUT_NAMES
from kernelmill.ir.problem import SIGNATURES, Problem
from kernelmill.ir.tensor import Layout, TensorType


def format_spec(problems: Iterable[Problem]) -> str:
    return "\n".join([f"version = {VERSION}\n", *map(format_entry, problems)])


def format_entry(problem: Problem) -> str:
    """Omits the keys that have their default value."""
    return "[[kernel]]\n" + "".join(
        _format_line(key, value) for key, value in _generate_items(problem)
    )


def _format_line(key: str, value: object) -> str:
    if isinstance(value, tuple):  # tomli_w would write one line per extent
        items = (f'"{item}"' if isinstance(item, str) else str(item) for item in value)
        return f"{key} = [{', '.join(items)}]\n"
    return tomli_w.dumps({key: value})


def _generate_items(problem: Problem) -> Iterator[tuple[str, object]]:
    yield "operator", problem.operator
    if problem.name != problem.operator:
        yield "name", problem.name
    yield from _generate_tensor_items(problem)
    attributes = get_attributes(problem)
    if (
        "padding_before" in attributes
        and attributes["padding_before"] == attributes["padding_after"]
    ):
        attributes = {
            key.removesuffix("_before"): value
            for key, value in attributes.items()
            if key != "padding_after"
        }
    for key, value in attributes.items():
        if isinstance(value, tuple) and len(set(value)) == 1:
            value = value[0]
        if value != DEFAULTS[problem.operator][key] and (key, value) != ("padding", 0):
            yield key, value
    if "constant_weights" in ENTRIES[problem.operator].model_fields and not problem.weights:
        yield "constant_weights", False
    if problem.algorithm is not None:
        yield "algorithm", problem.algorithm


def _generate_tensor_items(problem: Problem) -> Iterator[tuple[str, object]]:
    keys = ENTRIES[problem.operator].model_fields
    types = get_tensor_types(problem)
    input_type, output_type = problem.graph.inputs[0].type, problem.graph.outputs[0].type
    for name, type in types.items():
        if name in keys and f"{name}?" in SIGNATURES[problem.operator].inputs:
            yield name, type.dtype is input_type.dtype or str(type.dtype)
        elif name in keys:
            yield name, _get_spec_shape(type)
        if f"{name}_dtype" in keys and type.dtype is not input_type.dtype:
            yield f"{name}_dtype", str(type.dtype)
    if "size" in keys:
        size = _get_spec_shape(output_type)
        yield "size", size if "input" in types else (size[0], 1, *size[1:-1])
    yield "dtype", str(input_type.dtype)
    if input_type.layout is not Layout.PLAIN:
        yield "layout", LAYOUT_NAMES[input_type.layout][input_type.rank]
    if output_type.layout is not input_type.layout:
        yield "output_layout", LAYOUT_NAMES[output_type.layout][output_type.rank]
    if (
        "weight_layout" in keys
        and types["weight"].layout is not DEFAULT_WEIGHT_LAYOUTS[input_type.layout]
    ):
        yield "weight_layout", WEIGHT_LAYOUT_NAMES[types["weight"].layout][input_type.rank]
    if "inv_rms" in types:
        yield "out_flag", 1


def _get_spec_shape(type: TensorType) -> tuple[int | str, ...]:
    return ("N", *type.shape[1:]) if type.batched else type.shape
