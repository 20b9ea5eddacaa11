"""Corner cases of ONNX's specification, with expected values independent of the importer."""

from fractions import Fraction
from itertools import product
from math import ceil, floor

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx.reference import ReferenceEvaluator

from kernelmill import Error, reference
from support import kernel_runner, models

HALF = Fraction(1, 2)
SCALES = [Fraction(n, 30) for n in (3, 6, 10, 18, 20, 21, 24, 33, 36, 70)]

# Functions of the output index, the scale, and the input and output extents.
EXACT_COORDINATES = {
    "asymmetric": lambda i, scale, n, m: i / scale,
    "half_pixel": lambda i, scale, n, m: (i + HALF) / scale - HALF,
    "pytorch_half_pixel": lambda i, scale, n, m: (i + HALF) / scale - HALF,
    "half_pixel_symmetric": lambda i, scale, n, m: (
        n * HALF * (1 - m / (n * scale)) + (i + HALF) / scale - HALF
    ),
    "align_corners": lambda i, scale, n, m: Fraction(i * (n - 1), m - 1),
}
EXACT_ROUNDINGS = {
    "floor": floor,
    "ceil": ceil,
    "round_prefer_floor": lambda x: ceil(x - HALF),
    "round_prefer_ceil": lambda x: floor(x + HALF),
}


def run_problem(problem, *inputs):
    ((y,),) = kernel_runner.run_problems([problem], [list(inputs)])
    return y


def evaluate_problem(problem, *inputs):
    (y,) = reference.evaluate_graph(problem.graph, inputs)
    return y


def create_resize(extent, scale, coordinates="asymmetric", rounding="floor", mode="nearest"):
    attributes = f'coordinate_transformation_mode="{coordinates}", nearest_mode="{rounding}"'
    text = f'(float[1,1,{extent}] x) => (y) {{ y = Resize<mode="{mode}", {attributes}>(x, , s) }}'
    return models.parse_problem(text, s=[1, 1, float(scale)])


@pytest.mark.parametrize("coordinates", EXACT_COORDINATES)
@pytest.mark.parametrize("rounding", EXACT_ROUNDINGS)
def test_nearest_resize_by_scales_matches_rational_arithmetic(coordinates, rounding):
    for scale, extent in product(SCALES, (60, 211)):
        problem = create_resize(extent, scale, coordinates, rounding)
        actual = evaluate_problem(problem, np.arange(extent)[None, None]).ravel()
        count = floor(extent * scale)
        exact = (EXACT_COORDINATES[coordinates](i, scale, extent, count) for i in range(count))
        expected = np.clip([EXACT_ROUNDINGS[rounding](x) for x in exact], 0, extent - 1)
        assert np.array_equal(actual, expected), (scale, extent)


def test_nearest_resize_by_scales_matches_pytorch():
    x = np.arange(60, dtype=np.float32)[None, None]
    outputs = kernel_runner.run_problems(
        [create_resize(60, scale) for scale in SCALES], [[x]] * len(SCALES)
    )
    for scale, (y,) in zip(SCALES, outputs, strict=True):
        assert np.array_equal(y, F.interpolate(torch.from_numpy(x), scale_factor=float(scale)))


def test_linear_resize_at_integer_coordinates_ignores_neighbouring_nans():
    x = np.full((1, 1, 60), np.nan)
    x[..., ::5] = 1
    assert (evaluate_problem(create_resize(60, 0.2, mode="linear"), x) == 1).all()


def test_resize_that_keeps_the_aspect_ratio_rounds_halves_up():
    policy = 'keep_aspect_ratio_policy="not_larger"'
    text = f"(float[10,45] x) => (y) {{ y = Resize<{policy}>(x, , , sizes) }}"
    # 45 * 7 / 10 is 31.5, but 45 * 0.7 is less in float64.
    assert models.parse_problem(text, sizes=[7, 99]).graph.outputs[0].type.shape == (7, 32)


ATTENTION = """(float[1,2,5,8] q, float[1,2,5,8] k, float[1,2,5,8] v) => (y) {
    y = Attention(q, k, v, mask) }"""


@pytest.mark.parametrize("mask", [np.zeros((1, 1, 5, 1)), np.ones((5, 1), bool)])
@pytest.mark.parametrize(("opset", "key_count"), [(23, 5), (24, 1)])
def test_attention_mask_is_broadcast_at_opset_23_and_padded_at_24(mask, opset, key_count):
    problem = models.parse_problem(ATTENTION, opset, mask=mask)
    inputs = kernel_runner.create_random_inputs(problem)
    q, k, v = (torch.from_numpy(x).double() for x in inputs)
    expected = F.scaled_dot_product_attention(q, k[:, :, :key_count], v[:, :, :key_count])
    assert models.compute_relative_l2(run_problem(problem, *inputs), expected.numpy()) < 1e-6


def test_short_attention_mask_is_rejected_at_opset_23():
    with pytest.raises(Error, match=r"mask: expected a shape that broadcasts to \[1, 2, 5, 5\]"):
        models.parse_problem(ATTENTION, 23, mask=(5, 3))


def test_batch_normalization_with_training_outputs_is_rejected():
    text = "(float[4,2,6] x) => (y) { y, a, b, c, d = BatchNormalization(x, w, w, w, w) }"
    with pytest.raises(Error, match="training mode, which 5 outputs select"):
        models.parse_problem(text, 13, w=[1.0, 2.0])


@pytest.mark.parametrize(
    ("attribute", "padding"), [("", 0), (", pads=[0,0,0,0]", 0), (", pads=[1,1,1,1]", 1)]
)
@pytest.mark.parametrize("include", [0, 1])
def test_average_pool_with_ceil_mode_matches_pytorch(attribute, padding, include):
    attributes = f"kernel_shape=[3,3], strides=[2,2], ceil_mode=1, count_include_pad={include}"
    text = f"(float[1,2,6,7] x) => (y) {{ y = AveragePool<{attributes}{attribute}>(x) }}"
    problem = models.parse_problem(text)
    (x,) = kernel_runner.create_random_inputs(problem)
    expected = F.avg_pool2d(torch.from_numpy(x).double(), 3, 2, padding, True, bool(include))
    assert models.compute_relative_l2(evaluate_problem(problem, x), expected.numpy()) < 1e-6


def test_conv_transpose_with_stride_above_kernel_matches_onnx_reference():
    cases = [
        'auto_pad="SAME_UPPER", strides=[3,6]',
        'auto_pad="SAME_LOWER", strides=[3,6]',
        'auto_pad="SAME_LOWER", strides=[5,1]',
        'auto_pad="SAME_UPPER", strides=[5,4], output_padding=[1,0]',
        'auto_pad="SAME_UPPER", strides=[5,4], output_shape=[14,16]',
        "strides=[5,4], output_shape=[15,16]",
    ]
    text = "(float[1,2,3,4] x) => (y) {{ y = ConvTranspose<{}>(x, w, b) }}"
    protos = [models.parse_model(text.format(case), w=(2, 9, 2, 3), b=(9,)) for case in cases]
    problems = [models.load_model(proto)[0] for proto in protos]
    (x,) = kernel_runner.create_random_inputs(problems[0])
    outputs = kernel_runner.run_problems(problems, [[x]] * len(cases))
    for case, proto, (y,) in zip(cases, protos, outputs, strict=True):
        (expected,) = ReferenceEvaluator(proto).run(None, {"x": x})
        assert models.compute_relative_l2(y, expected) < 1e-6, case


REFLECT = '(float[5] x) => (y) { y = Pad<mode="reflect">(x, pads) }'


@pytest.mark.parametrize("pads", [[-2, 3], [3, -2], [-4, 1]])
def test_reflect_pad_wider_than_the_cropped_axis_is_rejected(pads):
    with pytest.raises(Error, match="reflect pads: expected less than the cropped extent"):
        models.parse_problem(REFLECT, pads=pads)


@pytest.mark.parametrize(
    ("pads", "expected"),
    [([-2, 2], [2, 3, 4, 3, 2]), ([-4, 0], [4]), ([0, 5], [0, 1, 2, 3, 4, 3, 2, 1, 0, 1])],
)
def test_reflect_pad_values(pads, expected):
    assert (
        evaluate_problem(models.parse_problem(REFLECT, pads=pads), np.arange(5)).tolist()
        == expected
    )


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("float", np.float32), ("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16)],
)
def test_omitted_clip_bounds_are_the_finite_limits(name, dtype):
    nodes = "a = Clip(x) b = Clip(x, one) c = Clip(x, , one) d = Clip(x, bound)"
    text = f"({name}[4] x, {name} bound) => (a, b, c, d) {{ {nodes} }}"
    one, limit = np.ones((), dtype), float(ml_dtypes.finfo(dtype).max)
    x = np.array([-np.inf, 2, np.inf, np.nan], dtype)
    (outputs,) = kernel_runner.run_problems([models.parse_problem(text, one=one)], [[x, one]])
    expected = [[-limit, 2, limit], [1, 2, limit], [-limit, 1, 1], [1, 2, limit]]
    np.testing.assert_array_equal(np.float64(outputs), [[*row, np.nan] for row in expected])


def test_cast_to_bfloat16_rounds():
    problem = models.parse_problem("(float[2] x) => (y) { a = Cast<to=16>(x) y = Cast<to=1>(a) }")
    assert run_problem(problem, np.float32([257, 259])).tolist() == [256, 260]
