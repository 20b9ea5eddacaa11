"""Winograd with few input or output channels, which the general random tests rarely draw."""

import numpy as np
import pytest

from kernelmill.ir.tensor import DType, Layout
from kernelmill.ops.conv import Conv, Window
from kernelmill.options import Options
from kernelmill.transforms.pipeline import prepare_program
from support import graphs, kernel_runner
from support.graphs import GraphBuilder

TARGETS = [
    target
    for target in kernel_runner.HOST_TARGETS + kernel_runner.SMALL_CACHE_TARGETS
    if target.vector_length > 1
]


def create_random_problem(seed):
    builder = GraphBuilder(seed)
    pick = builder.pick
    rank, dtype, is_batched = pick(2, 2, 3), pick(DType.F32, *DType), pick(False, False, True)
    input_channel_count, output_channel_count = pick(
        (pick(1, 2, 3, 4, 7), pick(5, 16, 20, 24, 33, 48)),
        (pick(9, 16, 24, 32, 80), pick(1, 2, 3, 4, 7, 13)),
    )

    def pick_per_axis(*options):
        return tuple(pick(*options) for _ in range(rank))

    size = [
        pick(1, 3, 6),
        int(builder.random.integers(2, 20)),
        int(builder.random.integers(3, 150)),
    ][-rank:]
    kernel, pads = pick_per_axis(1, 2, 3, 3, 3, 3, 4, 5), (0, 1, 1, 1, 2, 3)
    layout = pick(*graphs.LAYOUTS)
    x = builder.input(
        (1 if is_batched else pick(1, 2), input_channel_count, *size), dtype, layout, is_batched
    )
    if pick(0, 0, 1):
        x = builder("relu", builder("add", x, builder.constant(input_channel_count, *[1] * rank)))
    shape = output_channel_count, input_channel_count, *kernel
    weight_layout = pick(None, *graphs.WEIGHT_LAYOUTS)
    weight = (
        builder.input(shape, dtype, weight_layout) if weight_layout else builder.constant(*shape)
    )
    stride = pick((1,) * rank, pick_per_axis(1, 2, 2)) if input_channel_count < 8 else (1,) * rank
    window = Window(stride, pick_per_axis(*pads), pick_per_axis(*pads), (1,) * rank)
    y = builder(Conv(window), x, weight, builder.constant(output_channel_count))
    layout = pick(layout, layout, *graphs.LAYOUTS)
    if pick(0, 1):
        builder(
            pick("relu", "silu"),
            builder("add", y, builder.input(y.type.shape, dtype, layout, is_batched)),
        )
    return builder.problem(layout=layout, operator="conv")


def check_with_and_without_non_finite_values(programs):
    library = kernel_runner.Library(programs, flags=["-O1"])
    kernel_runner.check_library(library)
    for index, program in enumerate(programs):
        arrays = kernel_runner.create_random_inputs(program.problem)
        arrays[0].flat[np.random.default_rng(index).choice(arrays[0].size, 2)] = np.nan, np.inf
        kernel_runner.assert_accurate(program.problem, arrays, library.run(index, arrays))


def check_random_winograd_1d(index, count):
    target = TARGETS[index % len(TARGETS)]
    programs = graphs.collect_programs_by_template(
        create_random_problem, target, "winograd_1d", 1000 * index, count, 2
    )
    check_with_and_without_non_finite_values(programs)


@pytest.mark.parametrize("index", range(len(TARGETS)))
def test_random_winograd_1d(index):
    check_random_winograd_1d(index, count=5)


@pytest.mark.long
@pytest.mark.parametrize("index", range(10, 22))
def test_many_random_winograd_1d(index):
    check_random_winograd_1d(index, count=12)


@pytest.mark.parametrize("target", TARGETS[: len(TARGETS) // 2], ids=lambda target: target.name)
def test_winograd_vectorized_along_input_channels(target):
    problems = [
        graphs.create_conv_problem((2, 48, 13, 17), (3, 48, 3, 3)),
        graphs.create_conv_problem(
            (1, 160, 14, 15), (2, 160, 3, 3), DType.F16, Layout.CHANNELS_LAST, stride=2
        ),
        graphs.create_conv_problem((1, 32, 5, 9, 10), (1, 32, 3, 3, 3), layout=Layout.PLAIN),
    ]
    programs = []
    for problem in problems:
        unscheduled = prepare_program(problem, target, Options())
        candidates = (
            c for c in unscheduled.layers[0].candidates if c.schedule.algorithm == "winograd"
        )
        untransposed = (c for c in candidates if "transpose_layout" not in c.schedule.parameters)
        candidate = next(c for c in untransposed if c.kernels[-1].tile.reduces_lanes)
        programs.append(unscheduled.build_program([candidate]))
    check_with_and_without_non_finite_values(programs)


@pytest.mark.parametrize("target", TARGETS[: len(TARGETS) // 2], ids=lambda target: target.name)
def test_strided_winograd_1d(target):
    problems = [
        graphs.create_conv_problem((2, 3, 37, 141), (8, 3, 7, 7), layout=Layout.PLAIN, stride=2),
        graphs.create_conv_problem(
            (1, 3, 21, 50), (24, 3, 3, 3), DType.F16, Layout.CHANNELS_LAST, stride=2
        ),
        graphs.create_conv_problem(
            (1, 1, 11, 18, 130), (6, 1, 3, 3, 3), layout=Layout.PLAIN, stride=2
        ),
    ]
    unscheduled_programs = [prepare_program(problem, target, Options()) for problem in problems]
    selected = [
        next(c for c in d.layers[0].candidates if c.schedule.algorithm == "winograd_1d")
        for d in unscheduled_programs
    ]
    programs = [
        unscheduled.build_program([candidate])
        for unscheduled, candidate in zip(unscheduled_programs, selected, strict=True)
    ]
    check_with_and_without_non_finite_values(programs)


def test_blocked_residual_with_channels_last_output():
    builder, channels_last = GraphBuilder(), Layout.CHANNELS_LAST
    y = builder.conv(builder.input((1, 3, 8, 24), layout=channels_last), 48)
    builder("add", y, builder.input(y.type.shape, layout=Layout.BLOCKED))
    unscheduled = prepare_program(
        builder.problem(layout=channels_last, operator="conv"), TARGETS[1], Options()
    )
    candidates = [
        c
        for c in unscheduled.layers[0].candidates
        if c.schedule.algorithm == "winograd_1d" and c.schedule.parameters["spatial_tile"][1] == 4
    ]
    assert candidates
    kernel_runner.check_library(
        kernel_runner.Library([unscheduled.build_program([c]) for c in candidates], flags=["-O1"])
    )
