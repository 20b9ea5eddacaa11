"""Imports an ONNX file as one problem for each combination of its symbolic dimensions."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from kernelmill.errors import Error
from kernelmill.frontends.onnx.dimensions import generate_specializations
from kernelmill.frontends.onnx.model import list_data_locations, read_model
from kernelmill.frontends.onnx.translate import Translator
from kernelmill.ir.problem import MODEL, Problem


def load(path: Path, dims: Mapping[str, Sequence[int]] = {}) -> tuple[Problem, ...]:
    """The returned problems share the arrays of their constants."""
    problems = []
    with _prefix_errors(path):
        model = read_model(path)
        translator = Translator(model)
        for dim_values, inputs in generate_specializations(model.inputs, dims):
            graph = translator.translate(inputs)
            name = " ".join([path.stem, *(f"{dim}={extent}" for dim, extent in dim_values.items())])
            problems.append(Problem(name, MODEL, graph, graph.inputs + graph.outputs))
    return tuple(problems)


def list_external_data(path: Path) -> list[str]:
    """Returns the external data files of the model at `path`, relative to its directory."""
    with _prefix_errors(path):
        return list_data_locations(path)


@contextmanager
def _prefix_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise Error(f"{path}: {error}") from None
