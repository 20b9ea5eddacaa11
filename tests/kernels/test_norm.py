import itertools

import numpy as np
import pytest

from kernelmill import reference
from kernelmill.ir.tensor import TensorType
from kernelmill.ops.norm import GroupMoments, GroupNorm, LayerNorm
from support import kernel_runner
from support.operators import (
    BF16,
    BLOCKED,
    CHANNELS_LAST,
    F16,
    F32,
    PLAIN,
    create_chain_problem,
    on_each_width,
    on_every_width,
)

LAYOUTS = (PLAIN, CHANNELS_LAST, BLOCKED)
FLT_MAX = float(np.finfo(np.float32).max)


def create_group_norm(
    shape, groups, layout=PLAIN, dtype=F32, *epilogue, output_layout=None, eps=1e-5, batched=False
):
    x, parameter = TensorType(shape, dtype, layout, batched), TensorType(shape[1:2], dtype)
    return create_chain_problem(
        [x, parameter, parameter], GroupNorm(groups, eps), *epilogue, layout=output_layout
    )


def create_non_affine_norm(shape, groups, layout=PLAIN, dtype=F32, eps=1e-5):
    return create_chain_problem(
        [TensorType(shape, dtype, layout)], GroupNorm(groups, eps, False, False)
    )


@on_each_width
def test_group_norm_in_every_layout_and_dtype(target):
    cases = [((2, 48, 5, 7), 16), ((1, 20, 3, 9, 11), 2), ((3, 6, 37), 6), ((1, 90, 33, 23), 3)]
    dtypes = itertools.cycle([F32, F16, BF16, F32, F16])
    kernel_runner.check_problems(
        [
            create_group_norm(shape, groups, layout, next(dtypes), "silu")
            for shape, groups in cases
            for layout in LAYOUTS
        ]
        + [
            create_group_norm((2, 20, 9, 5), 4, layout, output_layout=output_layout)
            for layout, output_layout in itertools.permutations(LAYOUTS, 2)
        ]
        + [create_group_norm((1, 24, 6, 5), 3, layout, batched=True) for layout in LAYOUTS]
        + [
            create_group_norm((2, 6, 33, 20), 2, CHANNELS_LAST, F16, "silu"),
            create_group_norm((1, 3, 900), 3, CHANNELS_LAST),
        ]
        + [create_group_norm((3, 64, 2, 2), 8, PLAIN, BF16, "silu")]
        + [
            create_non_affine_norm((2, 8, 1, 1), 2),
            create_non_affine_norm((2, 1, 40), 1, BLOCKED),
            create_non_affine_norm((3, 12), 2),
        ],
        target=target,
    )


def create_ill_conditioned_inputs(shape):
    rng = np.random.default_rng(0)
    noise = rng.standard_normal(shape)
    spike = np.zeros(shape)
    spike[..., 0, 0] = 1
    ramp = np.arange(noise.size).reshape(shape)
    return {
        "a large mean": 100 + 0.01 * noise,
        "a mean of 1e5": 1e5 + noise,
        "adjacent floats": 2**24 - (noise > 1.0),
        "a constant": np.full(shape, 1234.0),
        "a huge constant": np.full(shape, FLT_MAX),
        "huge values": 1e30 * noise,
        "the largest values": FLT_MAX * np.sign(noise),
        "one opposite extreme": FLT_MAX * (1 - 2 * spike),
        "tiny values": 1e-25 * (3 + noise),
        "subnormal values": 1e-40 * noise,
        "a spike": 1e4 * spike + noise,
        "sparse values": noise * (np.abs(noise) > 3),
        "a ramp": ramp,
        "two values": 0.1 + 0.7 * (ramp % 2),
        "a mean for each channel": noise + 1e3 * np.arange(shape[1]).reshape(-1, 1, 1),
    }


@on_each_width
def test_group_norm_is_within_tolerance_for_any_finite_input(target):
    shape = (1, 32, 64, 64)
    problems = [
        create_non_affine_norm(shape, 8, layout, eps=eps)
        for layout in LAYOUTS
        for eps in (1e-5, 0.0)
    ]
    library = kernel_runner.build_library([*problems, create_non_affine_norm(shape, 2)], target)
    for name, x in create_ill_conditioned_inputs(shape).items():
        print(name)
        kernel_runner.check_library(library, [[x.astype(np.float32)]] * len(library.programs))


@on_every_width
def test_short_groups_are_independent_across_lanes(target):
    """Each lane computes one group, so one vector mixes different input patterns."""
    shapes = (1, 3, 1, 3), (1, 3, 7, 11)
    problems = [
        create_non_affine_norm((17, *shape[1:]), 3, eps=eps)
        for shape in shapes
        for eps in (1e-5, 0.0)
    ]
    library = kernel_runner.build_library(problems, target)
    for index, problem in enumerate(problems):
        assert library.programs[index].run[0].kernel.row_tile == target.vector_length
        shape = shapes[index // 2]
        patterns = list(create_ill_conditioned_inputs(shape).values())
        x = np.concatenate([*patterns, np.ones(shape), np.ones(shape)], dtype=np.float32)
        x[-1, 1, 0, 2], x[-2, 2, 0, 0] = np.nan, -np.inf
        kernel_runner.check_program(library, index, [x])
        (y,), (expected,) = library.run(index, [x]), reference.evaluate_graph(problem.graph, [x])
        np.testing.assert_allclose(y, expected, atol=1e-5)


def test_group_norm_avoids_cancellation_and_f16_overflow():
    checkerboard = 512.0 * (-1) ** np.indices((1, 4, 16, 16)).sum(0)
    weight, bias = np.float32([2, 3, 4, 5]), np.float32([-1, 0.5, 7, 0])
    for layout in LAYOUTS:
        (ramp,), (constant,), (signs,) = kernel_runner.run_problems(
            [
                create_non_affine_norm((1, 2, 2), 1, layout),
                create_group_norm((1, 4, 64), 1, layout),
                create_non_affine_norm((1, 4, 16, 16), 2, layout, F16),
            ],
            [
                [40000 + np.arange(4).reshape(1, 2, 2)],
                [np.full((1, 4, 64), 1234.0), weight, bias],
                [checkerboard],
            ],
        )
        np.testing.assert_allclose(ramp.ravel(), [-1.3416, -0.4472, 0.4472, 1.3416], atol=1e-4)
        assert (constant == bias[:, None]).all()
        assert (signs == checkerboard / 512).all()


@on_each_width
def test_sigmoid_and_silu_are_accurate_where_exp_overflows(target):
    x = np.float32([88, -88, 90, -90, 104, -104, FLT_MAX, -FLT_MAX])
    problems = [create_chain_problem([TensorType(x.shape)], name) for name in ("sigmoid", "silu")]
    (sigmoid,), (silu,) = kernel_runner.run_problems(problems, [[x]] * 2, target)
    expected = np.exp(-np.logaddexp(0, -x.astype(float)))
    np.testing.assert_allclose(sigmoid, expected, rtol=1e-5, atol=2e-38)
    np.testing.assert_allclose(silu, x * expected, rtol=1e-5, atol=2e-38)


@pytest.mark.long
@pytest.mark.parametrize("layout", LAYOUTS)
def test_single_large_group_is_within_tolerance(layout):
    shape = (1, 8, 256, 256, 72)
    x = np.random.default_rng(0).random(shape, np.float32)
    kernel_runner.check_problems([create_non_affine_norm(shape, 1, layout)], [[x]])


def test_nonfinite_input_affects_only_its_group():
    shape = (2, 30, 7, 9)
    x = np.random.default_rng(0).standard_normal(shape).astype(np.float32)
    x[0, 16, 6, 8], x[1, 0, 0, 0] = np.nan, np.inf
    expected_nan_mask = np.zeros(shape, bool)
    expected_nan_mask[0, 15:18] = expected_nan_mask[1, :3] = True
    for (y,) in kernel_runner.run_problems(
        [create_non_affine_norm(shape, 10, layout) for layout in LAYOUTS], [[x]] * 3
    ):
        assert np.array_equal(np.isnan(y), expected_nan_mask)


def test_group_moments_outputs_normalize_the_input():
    shape = (2, 40, 3, 20, 21)
    parameter = TensorType(shape[1:2])
    problems = [
        create_chain_problem(
            [TensorType(shape, layout=layout), parameter, parameter], GroupMoments(4)
        )
        for layout in LAYOUTS
    ]
    x, weight, bias = kernel_runner.create_random_inputs(problems[0])
    inputs = [x / 100 + 100, weight, bias]
    (expected,) = GroupNorm(4).compute_reference([array.astype(float) for array in inputs])
    for unit, offset, scale, shift in kernel_runner.run_problems(problems, [inputs] * 3):
        np.testing.assert_allclose((inputs[0] * unit + offset) * scale + shift, expected, atol=1e-5)


@on_each_width
def test_layer_norm(target):
    def create_layer_norm(shape, axis, weight=None, bias=None, dtype=F32, batched=False):
        parameters = [TensorType(extents, dtype) for extents in (weight, bias) if extents]
        op = LayerNorm(axis, 1e-5, bool(weight), bool(bias))
        return create_chain_problem(
            [TensorType(shape, dtype, batched=batched), *parameters], op, "relu"
        )

    kernel_runner.check_problems(
        [
            create_layer_norm((2, 5, 77), -1, (77,), (77,)),
            create_layer_norm((1, 3, 9001), 2, (9001,), dtype=F16, batched=True),
            create_layer_norm((3, 4, 5, 6), 1, (4, 1, 1), (5, 6), BF16),
            create_layer_norm((4, 9), 0, bias=(9,)),
            create_layer_norm((13,), 0),
        ],
        target=target,
    )
