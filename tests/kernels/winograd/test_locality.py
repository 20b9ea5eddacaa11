"""Every Winograd variant keeps the rounding error of large pixels out of their neighbours."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from kernelmill import reference
from kernelmill.input_patterns import list_patterns
from kernelmill.ir.tensor import DType, Layout
from kernelmill.ir.view import Buffer
from kernelmill.kernels.winograd.gains import MeasureGains
from kernelmill.ops.norm import GroupNorm
from kernelmill.options import Options
from kernelmill.targets.target import get_native_target
from kernelmill.transforms.pipeline import lower_problem, prepare_program
from support import graphs, kernel_runner
from support.graphs import GraphBuilder, create_conv_problem
from support.winograd import create_worst_case_weights

PLAIN, CHANNELS_LAST = Layout.PLAIN, Layout.CHANNELS_LAST


def check_patterns(library):
    for index, program in enumerate(library.programs):
        graph = program.problem.graph
        for pattern in list_patterns(*(value.type.dtype for value in graph.inputs + graph.outputs)):
            inputs = kernel_runner.create_structured_inputs(program.problem, index, pattern)
            kernel_runner.check_program(library, index, inputs)


def create_winograd_programs(target, first_seed, count):
    """Random problems, each with a Winograd candidate of the variant that was drawn least often."""
    programs, seen, seed = [], Counter(), first_seed
    while len(programs) < count:
        algorithm = (
            "winograd_1d" if len(programs) % 3 == 0 and target.vector_length > 1 else "winograd"
        )
        problem = graphs.create_random_window_problem(seed := seed + 1)
        program = graphs.create_random_program(
            problem, target, seed, seen=seen, algorithm=algorithm
        )
        if any(step.schedule.algorithm == algorithm for step in program.run):
            programs.append(program)
    return programs


@pytest.mark.parametrize("index", range(len(kernel_runner.HOST_TARGETS)))
def test_random_variants_on_every_pattern(index):
    programs = create_winograd_programs(kernel_runner.HOST_TARGETS[index], 100 * index, count=9)
    check_patterns(kernel_runner.Library(programs, flags=["-O1"]))


@pytest.mark.long
@pytest.mark.parametrize("index", range(60))
def test_many_random_variants_on_every_pattern(index):
    programs = create_winograd_programs(
        kernel_runner.select_target(index), 10_000 + 500 * index, count=15
    )
    check_patterns(kernel_runner.Library(programs, flags=["-O1"]))


def test_default_schedules_on_every_pattern():
    """Large enough for several spans, segments and M blocks."""
    problems = [
        create_conv_problem(
            (1, 20, 11, 13, 70), (24, 20, 3, 3, 3), layout=PLAIN, algorithm="winograd"
        ),
        create_conv_problem((2, 72, 30, 50), (136, 72, 3, 3), DType.BF16, algorithm="winograd"),
        create_conv_problem(
            (1, 1, 9, 20, 150), (16, 1, 3, 3, 3), layout=PLAIN, algorithm="winograd"
        ),
        create_conv_problem(
            (1, 32, 20, 150), (3, 32, 3, 3), DType.F16, CHANNELS_LAST, algorithm="winograd"
        ),
        create_conv_problem(
            (1, 3, 60, 140), (16, 3, 7, 7), layout=PLAIN, algorithm="winograd", stride=2
        ),
        create_conv_problem(
            (1, 10_300, 8, 8), (8, 10_300, 3, 3), layout=CHANNELS_LAST, algorithm="winograd"
        ),
    ]
    check_patterns(kernel_runner.build_library(problems))


@pytest.mark.parametrize(
    ("shape", "kernel_size", "relaxed_accuracy"),
    [
        ((128, 44, 44), 3, False),
        ((64, 50, 50), 3, True),
        ((3, 90, 90), 3, False),
        ((16, 14, 14, 14), 3, False),
        ((8, 50, 50), 5, False),
    ],
)
def test_worst_case_weights_at_magnitude_steps(shape, kernel_size, relaxed_accuracy):
    """A step just below the guard's threshold gives the largest unrepaired error."""
    random, rank = np.random.default_rng(0), len(shape) - 1
    weight_shape = (16, shape[0], *[kernel_size] * rank)
    problem = create_conv_problem(
        (1, *shape),
        weight_shape,
        layout=CHANNELS_LAST,
        algorithm="winograd",
        relaxed_accuracy=relaxed_accuracy,
    )
    unscheduled = prepare_program(problem, get_native_target(), Options())
    largest_tile = max(
        unscheduled.layers[0].candidates,
        key=lambda c: np.prod([t.worst_amplification for t in c.kernels[-1].transforms]),
    )
    library = kernel_runner.Library([unscheduled.build_program([largest_tile])], flags=["-O1"])
    is_small = random.random([n // kernel_size + 1 for n in shape[1:]]) < 0.3
    is_small = np.kron(is_small, np.ones([kernel_size] * rank))[tuple(map(slice, shape[1:]))]
    for weight in create_worst_case_weights(weight_shape, random):
        for index, ratio in enumerate([1, 1.5, 2, 3, 5, 8, 12, 20, 35, 60, 100]):
            signs = np.sign(random.standard_normal((1, shape[0] if index % 2 else 1, *shape[1:])))
            x = signs * random.uniform(0.9, 1, shape[1:]) * np.where(is_small, 1 / ratio, 1)
            inputs = [np.broadcast_to(x, (1, *shape)).astype(np.float32), weight.astype(np.float32)]
            (y,) = library.run(0, inputs)
            assert reference.measure_locality(problem.graph, inputs, y) <= 1


def test_dilated_tiles_past_the_last_output_are_not_repaired():
    """With 1 output plane and a dilation of 2, the second plane of tiles has no outputs."""
    problem = create_conv_problem(
        (1, 32, 5, 28, 28), (16, 32, 3, 3, 3), algorithm="winograd", dilation=2, padding=0
    )
    check_patterns(kernel_runner.build_library([problem]))


def test_non_finite_weight_propagates_to_all_zero_windows():
    problems = [
        create_conv_problem((1, 16, 20, 20), (16, 16, 3, 3), algorithm="winograd", padding=0),
        create_conv_problem(
            (1, 1, 20, 40), (16, 1, 3, 3), layout=PLAIN, algorithm="winograd_1d", padding=0
        ),
    ]
    library = kernel_runner.build_library(problems, kernel_runner.HOST_TARGETS[0])
    for index, problem in enumerate(problems):
        x, weight = kernel_runner.create_random_inputs(problem)
        weight[5, 0, 1, 1] = np.inf
        (y,) = library.run(index, [np.zeros_like(x), weight])
        assert np.isnan(y[0, 5]).all() and not np.delete(y, 5, axis=1).any()


@pytest.mark.parametrize("scale", [1, 1e-30, 1e25])
def test_folded_gains_match_compiled_gains(scale):
    problem = create_conv_problem(
        (1, 24, 20, 20), (20, 24, 3, 3), layout=PLAIN, algorithm="winograd"
    )
    program = lower_problem(problem, get_native_target())
    packing, gains_kernel = (step.kernel for step in program.pack[:2])
    assert isinstance(gains_kernel, MeasureGains)
    x, weight = kernel_runner.create_random_inputs(problem)
    weight = (weight + 0.3) * np.float32(scale)

    def bind_constant(kernel, data):
        source = kernel.reads[0].buffer
        buffer = Buffer("constant", source.nbytes, data=data)
        return kernel.with_views(lambda v: replace(v, buffer=buffer) if v.buffer is source else v)

    expected = bind_constant(
        gains_kernel, bind_constant(packing, weight).fold_constants()
    ).fold_constants()
    packed = kernel_runner.Library([program]).call(
        0, [x, weight, np.empty((20, 20, 20), np.float32)]
    )
    offset = program.allocations[gains_kernel.writes[0].buffer].offset
    actual = packed[offset : offset + expected.nbytes].view(np.float32)
    np.testing.assert_allclose(actual, expected.reshape(-1), rtol=1e-4)


def test_norm_statistics_include_the_repaired_outputs():
    """The convolution accumulates the moments of the group norm that follows it."""
    builder = GraphBuilder()
    x = builder.input((1, 16, 40, 40))
    y = builder(GroupNorm(2), builder.conv(x, 16), builder.constant(16), builder.constant(16))
    problem = builder.problem(builder.conv(y, 16), algorithm="winograd 1x4x4")
    library = kernel_runner.build_library([problem], kernel_runner.SMALL_CACHE_TARGETS[0])
    assert any(getattr(step.kernel, "partial_moments", None) for step in library.programs[0].run)
    (x,) = kernel_runner.create_random_inputs(problem)
    # The transforms overflow, and the direct convolution does not.
    kernel_runner.check_library(library, [[np.sign(x) * np.float32(1e37)]])
