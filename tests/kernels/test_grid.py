import itertools

import numpy as np

from kernelmill.ir.problem import CHOICES
from kernelmill.ir.tensor import TensorType
from kernelmill.ops.grid import AffineGrid, AffineSample, GridSample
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
)

SETTINGS = list(itertools.product(CHOICES["mode"], CHOICES["padding_mode"], (False, True)))


def create_sample_problem(
    shape,
    size,
    setting,
    layout=PLAIN,
    dtype=F32,
    output_layout=None,
    is_affine=False,
    batched=False,
):
    rank = len(size)
    points_shape = (shape[0], rank, rank + 1) if is_affine else (shape[0], *size, rank)
    types = [
        TensorType(shape, dtype, layout, batched),
        TensorType(points_shape, dtype, PLAIN, batched),
    ]
    return create_chain_problem(
        types,
        AffineSample(size, *setting) if is_affine else GridSample(*setting),
        layout=output_layout,
    )


@on_each_width
def test_affine_grid(target):
    sizes = [(5, 37), (1, 1), (300, 16), (3, 1, 9), (20, 21, 22), (2, 3, 2)]
    dtypes = itertools.cycle([F32, F16, F32, BF16, F32])
    problems = [
        create_chain_problem(
            [
                TensorType(
                    (2 - align_corners, len(size), len(size) + 1),
                    next(dtypes),
                    batched=align_corners,
                )
            ],
            AffineGrid(size, align_corners),
        )
        for size in sizes
        for align_corners in (False, True)
    ]
    kernel_runner.check_problems(problems, target=target)


@on_each_width
def test_every_mode_and_padding(target):
    layouts = itertools.cycle(
        [
            (PLAIN, PLAIN),
            (CHANNELS_LAST, CHANNELS_LAST),
            (BLOCKED, BLOCKED),
            (BLOCKED, PLAIN),
            (PLAIN, BLOCKED),
        ]
    )
    dtypes = itertools.cycle([F32, F16, F32, BF16, F32, F32, F32])
    shapes = itertools.cycle(
        [
            ((2, 19, 7, 10), (9, 13)),
            ((1, 3, 2, 3), (40, 29)),
            ((2, 17, 4, 5, 6), (3, 5, 7)),
            ((1, 2, 5, 1), (1, 3)),
        ]
    )
    problems = []
    for is_affine, setting in itertools.product((False, True), SETTINGS):
        shape, size = next(case for case in shapes if setting[0] != "bicubic" or len(case[1]) == 2)
        (layout, output_layout), dtype = next(layouts), next(dtypes)
        problems.append(
            create_sample_problem(
                shape, size, setting, layout, dtype, output_layout, is_affine, shape[0] == 1
            )
        )
    kernel_runner.check_problems(problems, target=target)


@on_each_width
def test_channels_last_output_with_few_channels(target):
    dtypes, input_layouts = (
        itertools.cycle([F32, F32, F16, F32, BF16]),
        itertools.cycle([CHANNELS_LAST] * 6 + [PLAIN]),
    )
    problems = [
        create_sample_problem(
            (2, channel_count, 6, 9),
            (5, 11),
            (mode, "zeros", False),
            next(input_layouts),
            next(dtypes),
            CHANNELS_LAST,
        )
        for channel_count in (2, 3, 4, 7)
        for mode in CHOICES["mode"]
    ]
    problems += [
        create_sample_problem(
            (1, 3, 4, 1, 5), (3, 20, 23), SETTINGS[i], CHANNELS_LAST, is_affine=True, batched=True
        )
        for i in (1, 8)
    ]
    kernel_runner.check_problems(problems, target=target)


@on_each_width
def test_extreme_coordinates_read_within_bounds(target):
    values = [0, 1e-9, -1e-9, 1, -1, 3, -5, 1e9, 2.5e38, -2.5e38, np.inf, -np.inf, np.nan, 0.3]
    grid = np.float32(list(itertools.product(values, values))).reshape(1, 14, 14, 2)
    shapes = itertools.cycle([(1, 2, 6, 4), (1, 2, 1, 1), (1, 1, 3, 8), (1, 2, 6, 4), (1, 1, 1, 1)])
    problems = [create_sample_problem(next(shapes), (14, 14), setting) for setting in SETTINGS]
    inputs = [[kernel_runner.create_random_inputs(problem)[0], grid] for problem in problems]
    library = kernel_runner.build_library(problems, target)
    kernel_runner.check_library(library, inputs)
    for index, arrays in enumerate(inputs):
        (y,) = library.run(index, arrays)
        assert np.isnan(y[:, :, np.isnan(grid[0]).any(-1)]).all()


def test_extreme_thetas():
    thetas = np.float32(
        [
            [[3e38, 0, 0], [0, -3e38, 0]],
            [[1, 0, 3e38], [0, 1, 0]],
            [[1, 0, 0], [0, np.nan, 0]],
            [[np.inf, 0, 0], [0, 1, 0]],
        ]
    )
    settings = [
        (mode, padding, False) for mode, padding, align_corners in SETTINGS if align_corners
    ]
    problems = [
        create_sample_problem((4, 2, 5, 7), (6, 10), setting, is_affine=True)
        for setting in settings
    ]
    library = kernel_runner.build_library(problems)
    for index, (problem, setting) in enumerate(zip(problems, settings, strict=True)):
        inputs = [kernel_runner.create_random_inputs(problem)[0], thetas]
        (y,) = library.run(index, inputs)
        assert np.isfinite(y[:2]).all() and np.isnan(y[2:]).all()
        if setting[1] != "reflection":  # float64 cannot resolve the phase at this magnitude
            kernel_runner.assert_accurate(problem, inputs, [y])


@on_each_width
def test_large_images_keep_subpixel_precision(target):
    settings = [
        ("bilinear", "zeros", False),
        ("bilinear", "reflection", True),
        ("bicubic", "reflection", False),
        ("nearest", "border", True),
    ]
    kernel_runner.check_problems(
        [
            create_sample_problem((1, 1, 5, 300_001), (30, 101), setting, is_affine=is_affine)
            for setting in settings
            for is_affine in (False, True)
        ],
        target=target,
    )


def test_nonfinite_pixel_affects_only_samples_with_nonzero_weight():
    problems = [
        create_sample_problem((1, 3, 8, 8), (20, 20), (mode, "zeros", False), layout)
        for mode in CHOICES["mode"]
        for layout in (PLAIN, CHANNELS_LAST)
    ]
    x, grid = kernel_runner.create_random_inputs(problems[0])
    x[0, 0, 0, 0], x[0, 1, 7, 6], x[0, 2, 1, 1] = np.nan, np.inf, np.nan
    kernel_runner.check_problems(problems, [[x, grid]] * len(problems))


def test_identity_theta_returns_the_input():
    shape, theta = (1, 2, 8, 16), np.float32([[[1, 0, 0], [0, 1, 0]]])
    problems = [
        create_sample_problem(shape, shape[2:], (mode, "zeros", False), is_affine=True)
        for mode in CHOICES["mode"]
    ]
    x = kernel_runner.create_random_inputs(problems[0])[0]
    x[0, 0, 3, 4] = np.nan
    for (y,) in kernel_runner.run_problems(problems, [[x, theta]] * 3):
        np.testing.assert_array_equal(y, x)
