"""Specializes a model's symbolic dimensions."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from math import prod

from kernelmill import limits
from kernelmill.errors import Error, create_mismatch_error
from kernelmill.frontends.onnx.model import Input
from kernelmill.ir.graph import Value
from kernelmill.ir.tensor import TensorType


def generate_specializations(
    inputs: Sequence[Input], dims: Mapping[str, Sequence[int]]
) -> Iterator[tuple[dict[str, int], tuple[Value, ...]]]:
    """Yields each combination of the values in `dims`, with the resulting input values."""
    names = list(dict.fromkeys(n for input in inputs for n in input.shape if isinstance(n, str)))
    for name in dims:
        if name not in names:
            raise create_mismatch_error(
                "dimension", f"one of the model's symbolic ones, {names}", repr(name)
            )
    if missing := [name for name in names if not dims.get(name)]:
        example = " ".join(f"--dim {name}=1" for name in missing)
        raise Error(f"the symbolic dimensions {missing} need values, as in {example} (or dims=)")
    values = [list(dict.fromkeys(dims[name])) for name in names]
    if (count := prod(map(len, values))) > limits.MAX_SPECIALIZATIONS:
        raise create_mismatch_error(
            "dimensions", f"at most {limits.MAX_SPECIALIZATIONS} combinations", count
        )
    for extents in product(*values):
        dim_values = dict(zip(names, extents, strict=True))
        yield dim_values, tuple(_specialize_input(input, dim_values) for input in inputs)


def _specialize_input(input: Input, dim_values: Mapping[str, int]) -> Value:
    shape = tuple(dim_values[n] if isinstance(n, str) else n for n in input.shape)
    try:
        return Value(input.name, TensorType(shape, input.dtype))
    except Error as error:
        raise Error(f"input {input.name!r}: {error}") from None
