"""1x1 convolutions of channels-first images, which the random window tests rarely generate."""

import pytest

from kernelmill.ir.tensor import DType
from kernelmill.ops.conv import Conv, Window
from support import graphs, kernel_runner
from support.graphs import GraphBuilder
from support.operators import F32, PLAIN, on_every_width


def create_random_problem(seed):
    builder = GraphBuilder(seed)
    pick = builder.pick
    rank, groups, dtype = pick(1, 2, 2, 3), pick(1, 1, 3), pick(DType.F32, *DType)
    size = [int(builder.random.integers(3, (200, 40, 12)[rank - 1])) for _ in range(rank)]
    input_count, output_count = groups * pick(2, 7, 16, 36), groups * pick(1, 5, 16, 21)
    batched = pick(False, True)
    x = builder.input((1 if batched else pick(1, 2), input_count, *size), dtype, batched=batched)
    if pick(0, 0, 1):
        x = builder("relu", builder("add", x, builder.constant(input_count, *[1] * rank)))
    stride = (*(pick(1, 1, 2, 3) for _ in range(rank - 1)), pick(1, 2))
    window = Window(stride, (0,) * rank, (0,) * rank, (1,) * rank)
    weight = builder.constant(output_count, input_count // groups, *[1] * rank)
    y = builder(Conv(window, groups), x, weight, builder.constant(output_count))
    if pick(0, 1):
        builder("relu", builder("add", y, builder.input(y.type.shape, dtype, batched=batched)))
    return builder.problem(layout=PLAIN, operator="conv")


@on_every_width
def test_random_problems(target):
    if target.vector_length == 1:
        pytest.skip("pointwise_gemm requires vector_length > 1")
    programs = [
        graphs.create_random_program(
            create_random_problem(seed), target, seed, algorithm="pointwise_gemm"
        )
        for seed in range(20)
    ]
    assert all(
        any(step.schedule.algorithm == "pointwise_gemm" for step in program.run)
        for program in programs
    )
    kernel_runner.check_library(kernel_runner.Library(programs, flags=["-O1"]))


def test_long_reductions_and_prefetching():
    problems = [
        graphs.create_conv_problem(
            (2, input_count, *size),
            (output_count, input_count, 1, 1),
            F32,
            PLAIN,
            "pointwise_gemm",
            stride=stride,
        )
        for input_count, output_count, size, stride in (
            (1024, 20, (13, 15), 1),
            (30, 70, (61, 63), 1),
            (64, 9, (70, 67), 2),
        )
    ]
    kernel_runner.check_problems(problems)
