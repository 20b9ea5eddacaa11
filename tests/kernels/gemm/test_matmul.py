"""Matrix multiplication, which runs as a 1x1 convolution or, with few rows, as GEMV."""

from dataclasses import replace

from kernelmill.ir.tensor import DType, Layout
from kernelmill.ops.matmul import MatMul
from kernelmill.ops.movement import Transpose
from support import graphs, kernel_runner
from support.graphs import GraphBuilder, create_conv_problem

SHAPES = [
    ((1, 1), (1, 1)),
    ((1, 300), (300, 70)),
    ((50, 33), (33, 1)),
    ((3, 17, 40), (40, 48)),
    ((2, 1, 9, 20), (3, 20, 35)),
    ((2, 1, 2, 2, 5, 6), (1, 3, 1, 2, 6, 7)),
]


def test_broadcast_shapes():
    problems = []
    for index, (left, right) in enumerate(SHAPES * 2):
        builder = GraphBuilder()
        if index < len(SHAPES):
            weight = builder.constant(*right)
        else:
            transposed = builder.input((*right[:-2], right[-1], right[-2]))
            weight = builder(Transpose.swap_last_axes(len(right)), transposed)
        problems.append(
            builder.problem(builder("relu", builder(MatMul(), builder.input(left), weight)))
        )
    kernel_runner.check_problems(problems)


def test_gemv_does_not_pack_weights():
    sizes = [(1, 1, (1, 1)), (1, 300, (1, 1)), (3, 64, (1, 1)), (2, 37, (2, 2)), (1, 16, (1, 7))]
    sizes += [(2, 19, (1, 3)), (1, 40, (1, 1))]  # enough output channels for several partitions
    problems = [
        create_conv_problem(
            (batch, input_count, *size), (output_count, input_count, 1, 1), dtype, layout, "gemv"
        )
        for (batch, input_count, size), output_count in zip(
            sizes, (1, 70, 32, 18, 5, 515, 1000), strict=True
        )
        for dtype, layout in zip(DType, graphs.LAYOUTS, strict=True)
    ]
    library = kernel_runner.build_library(problems, kernel_runner.HOST_TARGETS[0])
    assert not any(program.pack for program in library.programs)
    kernel_runner.check_library(library)


def test_gemv_transposes_constant_weights():
    builder = GraphBuilder()
    problem = builder.problem(
        builder("relu", builder(MatMul(), builder.input((2, 90)), builder.constant(90, 600)))
    )
    library = kernel_runner.build_library(
        [replace(problem, algorithm="gemv")], kernel_runner.HOST_TARGETS[0]
    )
    assert [step.algorithm for step in library.programs[0].run] == ["gemv"]
    kernel_runner.check_library(library)


def test_gemv_with_several_k_blocks():
    problem = create_conv_problem(
        (1, 21_003, 1, 3), (9, 21_003, 1, 1), layout=Layout.CHANNELS_LAST, algorithm="gemv"
    )
    kernel_runner.check_library(
        kernel_runner.build_library([problem], kernel_runner.HOST_TARGETS[0])
    )
