"""Models whose later layers amplify an error beside a zero region or a fill value."""

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

import kernelmill
from kernelmill.input_patterns import apply_pattern
from kernelmill.reference import MODEL_L2_TOLERANCE
from support import models

IMAGE = "float[1, 3, 90, 100] x"


def compile_model(directory, text, **constants):
    onnx.save(models.parse_model(text, **constants), directory / "model.onnx")
    return kernelmill.compile(directory / "model.onnx", algorithm="winograd")


def create_image(pattern):
    pixels = np.random.default_rng(0).uniform(1, 255, (1, 3, 90, 100)).astype(np.float32)
    return apply_pattern(pattern, pixels, seed=0)


def convolve(x, weight):
    operands = (torch.from_numpy(array).double() for array in (x, weight))
    return functional.conv2d(*operands, padding="same").numpy()


def test_square_root_of_a_box_filter_on_a_black_background(tmp_path):
    weight, x = np.full((1, 3, 5, 5), 0.04, np.float32), create_image("zero outside a sphere")
    nodes = "squares = Mul(x, x) mean = Conv<pads=[2, 2, 2, 2]>(squares, w) y = Sqrt(mean)"
    model = compile_model(tmp_path, f"({IMAGE}) => (float y) {{ {nodes} }}", w=weight)
    assert (
        models.compute_relative_l2(model(x), np.sqrt(convolve(x * x, weight))) <= MODEL_L2_TOLERANCE
    )


def test_normalized_features_stay_zero_on_a_black_background(tmp_path):
    weight = np.random.default_rng(1).standard_normal((32, 3, 3, 3), np.float32)
    nodes = """features = Conv<pads=[1, 1, 1, 1]>(x, w) norm = ReduceL2(features, axes)
               divisor = Max(norm, epsilon) y = Div(features, divisor)"""
    text = f"({IMAGE}) => (float y) {{ {nodes} }}"
    model = compile_model(tmp_path, text, w=weight, axes=[1], epsilon=1e-12)
    x = create_image("zero outside a sphere")
    expected = functional.normalize(torch.from_numpy(convolve(x, weight))).numpy()
    assert models.compute_relative_l2(model(x), expected) <= MODEL_L2_TOLERANCE


@pytest.mark.parametrize("pattern", ["fill value -9999", "fill value 1e20"])
def test_outputs_beside_a_fill_value(tmp_path, pattern):
    weight = np.random.default_rng(1).standard_normal((32, 3, 3, 3), np.float32)
    text = f"({IMAGE}) => (float y) {{ y = Conv<pads=[1, 1, 1, 1]>(x, w) }}"
    x = apply_pattern(pattern, create_image("noise") / 255, seed=0)
    is_valid = convolve(abs(x) > 1, np.ones_like(weight)) == 0
    actual = compile_model(tmp_path, text, w=weight)(x)
    assert (
        models.compute_relative_l2(actual[is_valid], convolve(x, weight)[is_valid])
        <= MODEL_L2_TOLERANCE
    )
