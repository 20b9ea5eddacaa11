"""Measures the constants of the error model, with the locality guard disabled.

`pytest -m long -k error_constants -rP` prints each measurement beside its constant.
"""

from dataclasses import replace
from math import inf, prod, sqrt

import numpy as np
import pytest

from kernelmill import reference
from kernelmill.ir.tensor import Layout
from kernelmill.kernels.winograd import accuracy
from kernelmill.kernels.winograd.gains import MeasureGains
from kernelmill.options import Options
from kernelmill.targets.target import get_native_target
from kernelmill.transforms.pipeline import prepare_program
from support import kernel_runner
from support.graphs import create_conv_problem
from support.winograd import create_worst_case_weights

OUTPUT_CHANNEL_COUNT = 16


def build_unguarded_library(problem):
    """Returns the library of the least accurate admitted tile, and its error model."""
    unscheduled = prepare_program(problem, get_native_target(), Options())
    candidate = max(
        unscheduled.layers[0].candidates,
        key=lambda c: prod(t.worst_amplification for t in c.kernels[-1].transforms),
    )
    (model,) = (kernel.model for kernel in candidate.kernels if isinstance(kernel, MeasureGains))
    kernels = tuple(
        replace(kernel, model=replace(model, tolerance=inf))
        if isinstance(kernel, MeasureGains)
        else kernel
        for kernel in candidate.kernels
    )
    program = unscheduled.build_program([replace(candidate, kernels=kernels)])
    return kernel_runner.Library([program]), model


@pytest.mark.long
@pytest.mark.parametrize(
    ("shape", "kernel_size", "relaxed_accuracy"),
    [
        ((3, 200, 200), 3, False),
        ((16, 120, 120), 3, False),
        ((128, 80, 80), 3, False),
        ((64, 100, 100), 3, True),
        ((16, 80, 80), 7, False),
        ((32, 26, 26, 26), 3, False),
    ],
)
def test_error_constants(shape, kernel_size, relaxed_accuracy):
    random, (channel_count, *image_shape) = np.random.default_rng(0), shape
    weight_shape = (OUTPUT_CHANNEL_COUNT, channel_count, *[kernel_size] * len(image_shape))
    problem = create_conv_problem(
        (1, *shape),
        weight_shape,
        layout=Layout.CHANNELS_LAST,
        algorithm="winograd",
        padding=0,
        relaxed_accuracy=relaxed_accuracy,
    )
    library, model = build_unguarded_library(problem)

    def measure_errors(x, weight):
        """Returns the errors and the expected outputs, with a row for each output channel."""
        inputs = [np.broadcast_to(x, (1, *shape)).astype(np.float32), weight.astype(np.float32)]
        (actual,), (expected,) = (
            library.run(0, inputs),
            reference.evaluate_graph(problem.graph, inputs),
        )
        return (
            array.reshape(OUTPUT_CHANNEL_COUNT, -1) for array in (abs(actual - expected), expected)
        )

    def create_signs(signed_channel_count):
        signed_shape = (signed_channel_count, *image_shape)
        return random.choice([-1, 1], signed_shape) * random.uniform(0.9, 1, signed_shape)

    errors, expected = measure_errors(*map(random.standard_normal, (shape, weight_shape)))
    scale = prod(t.amplification for t in model.transforms)
    scale *= sqrt(accuracy.TRANSFORM_TERM_COUNT + model.term_count)
    rounding_error = np.linalg.norm(errors) / np.linalg.norm(expected) / scale

    weights = create_worst_case_weights(weight_shape, random)
    errors, expected = measure_errors(np.sign(create_signs(channel_count)), np.sign(weights[0]))
    scale = prod(t.worst_amplification for t in model.transforms)
    peak_error = errors.max() / abs(expected).max() / scale

    gain_fraction = 0
    for weight in weights:
        norms = accuracy.WeightNorms.from_weights(weight.reshape(*weight_shape[:2], -1))
        predicted = model.compute_error_gains(norms) * norms.l1_norms * model.tolerance
        for signed_channel_count in (channel_count, 1):
            errors, _ = measure_errors(create_signs(signed_channel_count), weight)
            gain_fraction = max(gain_fraction, (errors.max(axis=1) / predicted).max())

    print(f"ROUNDING_ERROR: {rounding_error:.3g} of {accuracy.ROUNDING_ERROR}")
    print(f"PEAK_ROUNDING_ERROR: {peak_error:.3g} of {accuracy.PEAK_ROUNDING_ERROR}")
    print(f"PEAK_OVER_RMS and EQUAL_TERM_ROUNDING_ERROR: {gain_fraction:.2f} of the error gain")
    assert rounding_error <= accuracy.ROUNDING_ERROR / accuracy.L2_TOLERANCE_FRACTION
    assert peak_error <= accuracy.PEAK_ROUNDING_ERROR
    assert gain_fraction <= 1
