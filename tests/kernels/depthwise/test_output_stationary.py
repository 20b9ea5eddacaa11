"""Depthwise convolutions and pools with several register tiles per row, and every border case."""

import pytest

from kernelmill.ir.tensor import DType, Layout
from kernelmill.ops.conv import Conv, Window
from kernelmill.ops.pooling import MaxPool, SumPool
from kernelmill.options import Options
from kernelmill.targets.target import TARGETS
from kernelmill.transforms.pipeline import prepare_program
from support import graphs, kernel_runner
from support.graphs import GraphBuilder


def create_random_problem(seed):
    builder = GraphBuilder(seed)
    choose = builder.pick
    rank, channel_count, dtype = (
        choose(1, 2, 2, 2, 3),
        choose(2, 16, 35, 72),
        choose(DType.F32, *DType),
    )
    layout, is_batched = choose(Layout.PLAIN, *graphs.LAYOUTS), choose(False, False, True)

    def choose_per_axis(*options):
        return tuple(choose(*options) for _ in range(rank))

    extents = [
        choose(1, 3, 4),
        int(builder.random.integers(1, 30)),
        int(builder.random.integers(7, 70)),
    ][-rank:]
    kernel_size, paddings = choose_per_axis(1, 2, 3, 3, 3, 3, 5, 7, 9), (0, 1, 1, 1, 2, 2, 3, 4)
    window = Window(
        choose_per_axis(1, 1, 1, 2, 2, 3),
        choose_per_axis(*paddings),
        choose_per_axis(*paddings),
        choose_per_axis(1, 1, 1, 1, 2, 4),
    )
    x = builder.input(
        (1 if is_batched else choose(1, 2), channel_count, *extents), dtype, layout, is_batched
    )
    if choose(0, 0, 1):
        x = builder("relu", builder("add", x, builder.constant(channel_count, *[1] * rank)))
    if choose(0, 0, 0, 1):
        y = builder(choose(MaxPool, SumPool)(window, kernel_size), x)
    else:
        y = builder(
            Conv(window, channel_count),
            x,
            builder.input((channel_count, 1, *kernel_size), dtype),
            builder.constant(channel_count),
        )
    if choose(0, 1):
        builder(
            choose("relu", "silu"),
            builder("add", y, builder.input(y.type.shape, dtype, layout, is_batched)),
        )
    return builder.problem(layout=layout, operator="conv")


def check_seeds(target, first_seed, programs_per_template):
    template_count = 4 if target.vector_length > 1 else 2
    programs = graphs.collect_programs_by_template(
        create_random_problem,
        target,
        "depthwise",
        first_seed,
        programs_per_template,
        template_count,
    )
    kernel_runner.check_library(kernel_runner.Library(programs, flags=["-O1"]))


@pytest.mark.parametrize(
    "target_index", range(len(kernel_runner.HOST_TARGETS + kernel_runner.SMALL_CACHE_TARGETS))
)
def test_random_problems(target_index):
    check_seeds(
        kernel_runner.select_target(target_index), 1000 * target_index, programs_per_template=4
    )


@pytest.mark.long
@pytest.mark.parametrize("target_index", range(10, 22))
def test_many_random_problems(target_index):
    check_seeds(
        kernel_runner.select_target(target_index), 1000 * target_index, programs_per_template=10
    )


def test_tall_kernels_with_width_stride_2():
    programs = []
    for height, kernel_height in ((22, 9), (23, 8)):
        builder, window = GraphBuilder(), Window((1, 2), (0, 0), (0, 0), (1, 1))
        builder(
            Conv(window, 4),
            builder.input((1, 4, height, 64)),
            builder.constant(4, 1, kernel_height, 1),
        )
        problem = builder.problem(layout=Layout.PLAIN, operator="conv")
        unscheduled = prepare_program(problem, kernel_runner.HOST_TARGETS[-2], Options())
        programs += [
            unscheduled.build_program([candidate])
            for candidate in unscheduled.layers[0].candidates
            if candidate.schedule.algorithm == "depthwise"
        ]
    assert programs
    kernel_runner.check_library(kernel_runner.Library(programs, flags=["-O1"]))


@pytest.mark.parametrize("layout", graphs.LAYOUTS)
@pytest.mark.parametrize("stride", [2, 16, 1000])
def test_prefetches_do_not_grow_with_the_stride(layout, stride):
    builder, window = GraphBuilder(), Window((stride, 2), (1, 1), (1, 1), (1, 1))
    builder(
        Conv(window, 32),
        builder.input((1, 32, 8000, 512), layout=layout),
        builder.constant(32, 1, 3, 3),
    )
    problem = builder.problem(layout=layout, operator="conv")
    (layer,) = prepare_program(problem, TARGETS["avx2"], Options()).layers
    kernels = [
        candidate.kernels[-1]
        for candidate in layer.candidates
        if candidate.schedule.algorithm in ("depthwise", "sliding_window")
    ]
    assert max(len(kernel.get_prefetch_offsets(kernel.x)) for kernel in kernels) <= 64
