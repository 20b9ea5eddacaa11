"""Small ONNX models for tests, from ONNX's text form."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from kernelmill.frontends import onnx as frontend


def parse_model(text, opset=20, **constants):
    """`text` is `(inputs) => (outputs) { nodes }`. A tuple is a shape of random floats."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> model {text}')
    rng = np.random.default_rng(0)
    for name, data in constants.items():
        array = rng.standard_normal(data) if isinstance(data, tuple) else np.asarray(data)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def load_model(model, name="model", dims=None):
    """Writes `model` to a temporary file and returns the problems that the frontend loads."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / f"{name}.onnx"
        path.write_bytes(model.SerializeToString())
        return frontend.load(path, dims or {})


def parse_problem(text, opset=20, **constants):
    (problem,) = load_model(parse_model(text, opset, **constants))
    return problem


def compute_relative_l2(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
