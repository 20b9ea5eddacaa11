"""Every algorithm is within tolerance on random problems, for any selected candidate."""

from collections import Counter
from functools import lru_cache

import pytest

from kernelmill.ops.conv import ConvTranspose
from kernelmill.transforms.pipeline import lower_problem
from support import compilers, graphs, kernel_runner

PROBLEMS_PER_LIBRARY = 25


@lru_cache(maxsize=1)  # consecutive tests differ only in the compiler
def create_programs(first_seed):
    target = kernel_runner.select_target(first_seed // PROBLEMS_PER_LIBRARY)
    seeds = range(first_seed, first_seed + PROBLEMS_PER_LIBRARY)
    problems, seen = map(graphs.create_random_window_problem, seeds), Counter()
    return [
        graphs.create_random_program(problem, target, seed, seen=seen)
        for problem, seed in zip(problems, seeds, strict=True)
    ]


@pytest.mark.parametrize(
    ("first_seed", "compiler"),
    compilers.pair_with_compilers(range(0, 150, PROBLEMS_PER_LIBRARY)),
    ids=str,
)
def test_random_windows(first_seed, compiler):
    kernel_runner.check_structured_inputs(
        compiler.build_library(create_programs(first_seed)), first_seed
    )


@pytest.mark.long
@pytest.mark.parametrize("compiler", compilers.ALL, ids=str)
@pytest.mark.parametrize("first_seed", range(1000, 5500, PROBLEMS_PER_LIBRARY))
def test_many_random_windows(first_seed, compiler):
    kernel_runner.check_structured_inputs(
        compiler.build_library(create_programs(first_seed)), first_seed
    )


@pytest.mark.parametrize("compiler", compilers.CLANG, ids=str)
@pytest.mark.parametrize("target", kernel_runner.HOST_TARGETS, ids=lambda target: target.name)
def test_offset_table_padding_under_clang(target, compiler):
    """clang 19.1 miscompiled `table[row] = table[row - 1]`: avx2 stored out of bounds."""
    builder = graphs.GraphBuilder()
    op = ConvTranspose(graphs.create_window(2, stride=3, padding=2), (0, 0))
    x = builder.input((1, 4, 192, 16))
    y = builder(op, x, builder.constant(4, 1, 5, 5), builder.constant(1))
    kernel_runner.check_library(compiler.build_library([lower_problem(builder.problem(y), target)]))
