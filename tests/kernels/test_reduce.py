import itertools
from dataclasses import replace

import numpy as np

from kernelmill.ir.tensor import TensorType
from kernelmill.ops.attention import Attention
from kernelmill.ops.reduce import Reduce, Softmax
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


@on_each_width
def test_reductions_over_any_axes(target):
    kinds = itertools.cycle(["sum", "max", "mean", "min", "l2"])
    dtypes = itertools.cycle([F32, F16, F32, BF16])
    axis_sets = [(), (0,), (1,), (2,), (-1,), (2, 3), (1, 3), (0, 2), (0, 1, 2, 3)]
    problems = [
        create_chain_problem(
            [TensorType((3, 37, 5, 43), next(dtypes), layout)], Reduce(next(kinds), axes)
        )
        for layout in LAYOUTS
        for axes in axis_sets
    ]
    problems += [
        create_chain_problem(
            [TensorType((1, 20, 3, 30, 31), F32, input_layout, True)],
            Reduce("mean", (2, 3, 4)),
            layout=output_layout,
        )
        for input_layout, output_layout in (
            (BLOCKED, PLAIN),
            (PLAIN, BLOCKED),
            (CHANNELS_LAST, CHANNELS_LAST),
        )
    ]
    problems += [
        create_chain_problem(
            [TensorType((1, 9), batched=True)], "abs", Reduce("sum", (1,)), "sqrt"
        ),
        create_chain_problem([TensorType((1500, 7))], Reduce("max", (0,))),
    ]
    kernel_runner.check_problems(problems, target=target)


@on_each_width
def test_long_sums_stay_within_tolerance(target):
    shapes = [((3_000_000,), 0), ((700_000, 3), 0)]
    problems = [
        create_chain_problem([TensorType(shape)], Reduce("mean", (axis,))) for shape, axis in shapes
    ]
    kernel_runner.check_problems(
        problems, [[np.full(shape, 0.1, np.float32)] for shape, _ in shapes], target
    )


def test_max_and_min_propagate_nan_from_any_lane():
    x = np.ones((35, 35), np.float32)
    np.fill_diagonal(x[:-1], np.nan)
    ops = [Reduce(kind, (axis,)) for kind in ("max", "min") for axis in (0, 1)]
    for (y,) in kernel_runner.run_problems(
        [create_chain_problem([TensorType(x.shape)], op) for op in ops], [[x]] * 4
    ):
        assert np.isnan(y.ravel()).tolist() == [True] * 34 + [False]


@on_each_width
def test_softmax_along_any_axis(target):
    dtypes, logs = (
        itertools.cycle([F32, F16, F32, BF16, F32]),
        itertools.cycle([False, True, False]),
    )
    problems = [
        create_chain_problem(
            [TensorType((2, 21, 3, 19), next(dtypes), input_layout)],
            Softmax(axis, next(logs)),
            layout=output_layout,
        )
        for input_layout, output_layout in (
            (PLAIN, PLAIN),
            (CHANNELS_LAST, CHANNELS_LAST),
            (BLOCKED, BLOCKED),
            (BLOCKED, PLAIN),
        )
        for axis in range(4)
    ]
    problems += [
        create_chain_problem([TensorType((1, 1000), batched=True)], "neg", Softmax(-1), "sqrt"),
        create_chain_problem([TensorType((50, 3))], Softmax(1)),
        create_chain_problem([TensorType((1,))], Softmax(0)),
        create_chain_problem([TensorType((2, 200_001))], Softmax(1)),
    ]
    kernel_runner.check_problems(problems, target=target)


@on_every_width
def test_softmax_of_short_rows(target):
    """The rows of a row tile share their lane reductions, and must not affect each other."""
    problems = [
        create_chain_problem([TensorType((37, length), dtype)], *prologue, Softmax(1, log))
        for length, dtype, prologue, log in [
            (6, F32, [], False),
            (16, F32, [], True),
            (49, F16, [], False),
            (21, F32, ["relu"], True),
            (100, BF16, ["relu"], False),
        ]
    ]
    inputs = [kernel_runner.create_random_inputs(problem) for problem in problems]
    for (x,) in inputs:
        x[1, 0], x[8, -1], x[17, 3], x[18, 1:], x[36] = np.nan, np.nan, np.inf, -np.inf, -np.inf
        x[20] += 1e3
    small_cache_target = replace(target, l2_bytes=4096)  # enables prefetching
    library = kernel_runner.build_library(problems, small_cache_target)
    assert {program.run[-1].kernel.row_tile for program in library.programs} == {
        target.vector_length
    }
    kernel_runner.check_library(library, inputs)


@on_each_width
def test_attention_with_head_size_exceeding_l1_cache(target):
    shapes = (1, 2, 37, 515), (1, 1, 421, 515), (1, 1, 421, 33)
    kernel_runner.check_problems(
        [create_chain_problem(list(map(TensorType, shapes)), Attention(515**-0.5))], target=target
    )


def test_softmax_of_extreme_values():
    x = np.tile(np.linspace(-3, 3, 19, dtype=np.float32), (19, 1))
    x[0] *= 1e38
    x[1] += 1e4
    x[2, ::2] = -np.inf
    x[3] = -np.inf
    x[4, 18], x[5, 0], x[6, 7] = np.nan, np.nan, np.inf
    cases = [(Softmax(1), x), (Softmax(0), x.T), (Softmax(1, log=True), x[1:])]
    kernel_runner.check_problems(
        [create_chain_problem([TensorType(array.shape)], op) for op, array in cases],
        [[array] for _, array in cases],
    )
