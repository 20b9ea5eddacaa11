"""The reference's locality bound for convolutions."""

import numpy as np
import pytest

from kernelmill import reference
from kernelmill.input_patterns import create_input, list_patterns
from kernelmill.ir.tensor import DType, TensorType
from kernelmill.ops.conv import Conv, ConvTranspose, Window
from kernelmill.ops.norm import GroupNorm
from support.operators import F32, create_chain_problem

WINDOW = Window((2, 1), (1, 2), (0, 1), (1, 2))


@pytest.mark.parametrize(
    ("op", "weight_shape"),
    [
        (Conv(WINDOW, groups=2), (6, 2, 3, 2)),
        (Conv(WINDOW, upsample=(2, 3)), (3, 4, 3, 2)),
        (ConvTranspose(WINDOW, (1, 0), groups=2), (4, 3, 3, 2)),
    ],
)
def test_scale_matches_the_jacobian(op, weight_shape):
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((1, 4, 5, 6)), rng.standard_normal(weight_shape)
    impulses = np.eye(x.size).reshape(-1, *x.shape[1:])
    is_read = op.compute_reference([impulses, np.ones(weight_shape)])[0] > 0
    window_max = (is_read * np.abs(x).reshape(-1, 1, 1, 1)).max(0)
    if isinstance(op, Conv):
        weight_sums = np.abs(weight).sum((1, 2, 3))
    else:
        weight_sums = np.concatenate([np.abs(half).sum((0, 2, 3)) for half in np.split(weight, 2)])
    expected = window_max * weight_sums[:, None, None]
    np.testing.assert_allclose(op.compute_locality_scale([x, weight])[0], expected)


def create_case(pattern, *epilogue, dtype=F32):
    """A graph, its inputs and its correctly rounded output."""
    types = [TensorType((1, 3, 20, 20), dtype), TensorType((4, 3, 3, 3), dtype), TensorType((4,))]
    graph = create_chain_problem(types, Conv(Window.create_unit(2)), *epilogue).graph
    inputs = [
        create_input(name, t, 0) for name, t in zip((pattern, "noise", "noise"), types, strict=True)
    ]
    with np.errstate(over="ignore"):
        return graph, inputs, reference.evaluate_graph(graph, inputs)[0].astype(dtype.numpy)


@pytest.mark.parametrize("dtype", DType)
def test_rounded_reference_passes(dtype):
    for pattern in list_patterns(dtype):
        assert reference.measure_locality(*create_case(pattern, dtype=dtype)) == 0


@pytest.mark.parametrize("epilogue", [(), ("relu",), ("silu",)])
def test_error_beside_a_fill_value_fails_only_the_locality_bound(epilogue):
    graph, inputs, y = create_case("fill value -9999", *epilogue)
    assert reference.measure_locality(graph, inputs, y * np.float32(1 + 1e-6)) <= 1
    y += np.float32(0.02)
    assert reference.measure_accuracy(
        y, reference.evaluate_graph(graph, inputs)[0], F32
    ).is_within_bound
    assert reference.measure_locality(graph, inputs, y) > 1


def test_zero_window_requires_exactly_the_bias():
    graph, inputs, y = create_case("zero outside a sphere")
    assert y[0, 0, 0, 0] == inputs[2][0]
    y[0, 0, 0, 0] = np.nextafter(y[0, 0, 0, 0], np.float32(0))
    assert reference.measure_locality(graph, inputs, y) == np.inf


def test_bias_rounding_is_allowed_for_small_inputs():
    graph, (x, weight, bias), _ = create_case("noise")
    x, bias = x * np.float32(1e-6), np.full_like(bias, 1.9)
    exact = reference.evaluate_graph(graph, [x, weight, bias])[0]
    assert 0 < reference.measure_locality(graph, [x, weight, bias], exact * (1 + 2.0**-23.5)) <= 1
    assert reference.measure_locality(graph, [x, weight, bias], exact * (1 + 2.0**-21)) > 1


def test_nan_input_does_not_hide_errors_in_other_windows():
    graph, inputs, _ = create_case("noise")
    inputs[0][0, 0, 0, 0] = np.nan
    y = reference.evaluate_graph(graph, inputs)[0].astype(np.float32)
    assert reference.measure_locality(graph, inputs, y) == 0
    assert reference.measure_locality(graph, inputs, y + 1) > 1


def test_bound_does_not_apply_to_other_graphs():
    norm = GroupNorm(1, 1e-5, False, False)
    assert reference.measure_locality(*create_case("noise", norm)) is None
    x = np.ones((1, 2, 3), np.float32)
    assert (
        reference.measure_locality(create_chain_problem([TensorType(x.shape)], norm).graph, [x], x)
        is None
    )
