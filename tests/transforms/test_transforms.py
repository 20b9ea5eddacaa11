"""Each pass has its expected effect on the program, and preserves the result."""

import numpy as np
import pytest

from kernelmill import reference
from kernelmill.errors import Error
from kernelmill.ir.tensor import DType
from kernelmill.kernels.winograd.partial_moments import ReducePartialMoments
from kernelmill.ops.conv import Conv, ConvTranspose, Window
from kernelmill.ops.movement import Concat
from kernelmill.ops.norm import GroupNorm
from kernelmill.ops.pointwise import Pointwise
from kernelmill.ops.resize import Resize
from kernelmill.options import Options
from kernelmill.targets.target import TARGETS, get_native_target
from kernelmill.transforms.pipeline import lower_problem
from support import kernel_runner
from support.graphs import GraphBuilder, create_window


def build_and_check(problem):
    library = kernel_runner.build_library([problem])
    kernel_runner.check_library(library)
    return library.programs[0]


def create_conv_chain(layer_count, size=24):
    builder = GraphBuilder()
    x = builder.input((1, 16, size, size))
    for _ in range(layer_count):
        x = builder("relu", builder.conv(x, 16))
    return builder.problem(x)


def test_residual_block_fuses_into_two_convolutions():
    builder = GraphBuilder()
    x = builder.input((1, 16, 12, 40))
    program = build_and_check(
        builder.problem(
            builder(
                "relu", builder("add", builder.conv(builder("relu", builder.conv(x, 16)), 16), x)
            )
        )
    )
    assert len(program.run) == 2
    assert program.run[0].kernel.y.view.block_stride


def test_concat_and_upsampling_need_no_copy():
    builder = GraphBuilder()
    x = builder.input((1, 16, 20, 20))
    concatenated = builder(Concat(1), builder.conv(x, 16), builder.conv(x, 20, 1))
    upsampled = builder(
        Resize((1, 36, 40, 40), (1, 1, 2, 2), concatenated.type.shape), concatenated
    )
    program = build_and_check(builder.problem(builder.conv(upsampled, 32)))
    assert len(program.run) == 3
    assert program.run[2].kernel.x.view.size == concatenated.type.size


def create_conv_norm_conv(channel_count=32, groups=8):
    builder = GraphBuilder()
    x, weight = builder.input((1, 16, 90, 99)), builder.input((channel_count, 16, 3, 3))
    y = builder(Conv(create_window(2, 1, 1)), x, weight, builder.input((channel_count,)))
    y = builder(
        GroupNorm(groups), y, builder.constant(channel_count), builder.constant(channel_count)
    )
    return builder.problem(builder.conv(builder("silu", y), 16))


@pytest.mark.parametrize("groups", [8, 32])
def test_group_norm_fuses_into_adjacent_convolutions(groups):
    problem = create_conv_norm_conv(groups=groups)
    library = kernel_runner.build_library([problem])
    run = library.programs[0].run
    large_kernels = [step.kernel for step in run if step.kernel.nbytes > 2**19]
    assert [type(kernel).__name__ for kernel in large_kernels] == ["Winograd"] * 2
    assert any(isinstance(step.kernel, ReducePartialMoments) for step in run)

    x, weight, bias = kernel_runner.create_random_inputs(problem)
    spike = np.zeros_like(x)
    spike[0, :, 3, 18] = 1
    for arrays in (
        [x, weight, bias],
        [x * 1e5, weight, bias],
        [x * 1e25, weight, bias],  # the squares overflow f32
        [x, weight, bias * 0 + 1000],
        [x * 0, weight, bias * 0 + 1234],
        [spike, weight, bias * 0],
    ):
        kernel_runner.check_program(library, 0, arrays)


def test_group_norm_after_a_dilated_convolution():
    builder = GraphBuilder()
    y = builder.conv(builder.input((1, 16, 72, 72)), 32, dilation=2)
    problem = builder.problem(
        builder.conv(builder(GroupNorm(8, has_weight=False, has_bias=False), y), 16)
    )
    assert not any(
        isinstance(step.kernel, ReducePartialMoments) for step in build_and_check(problem).run
    )


@pytest.mark.parametrize("op", [Conv(create_window(2)), ConvTranspose(create_window(2, 2), (0, 0))])
def test_weights_computed_at_run_time(op):
    builder = GraphBuilder()
    weight = builder.conv(builder.input((16, 8, 3, 3)), 16)
    build_and_check(builder.problem(builder(op, builder.input((1, 16, 9, 9)), weight)))


def test_arena_size_is_independent_of_depth():
    target = TARGETS["avx2"]
    assert (
        lower_problem(create_conv_chain(12), target).fixed_bytes
        == lower_problem(create_conv_chain(4), target).fixed_bytes
    )


def test_16_bit_storage_halves_the_activations():
    problem, target = create_conv_chain(4, 400), get_native_target()
    wide, narrow = (lower_problem(problem, target, Options(storage=s)) for s in (None, DType.F16))
    activation_count = 2 * 16 * 400 * 400
    assert wide.fixed_bytes > 4 * activation_count > 0.6 * 4 * activation_count > narrow.fixed_bytes
    inputs = kernel_runner.create_random_inputs(problem)
    (y,), (expected,) = (
        kernel_runner.Library([narrow]).run(0, inputs),
        reference.evaluate_graph(problem.graph, inputs),
    )
    assert reference.measure_accuracy(y, expected, DType.F32).relative_l2 < 2e-3


def test_cast_to_16_bits_rounds_between_fused_nodes():
    builder = GraphBuilder()
    x = builder("mul", builder.input((1, 3, 5, 7)), builder.constant(3, 1, 1))
    x = builder(
        Pointwise("identity", dtype=DType.F32), builder(Pointwise("identity", dtype=DType.BF16), x)
    )
    problem = builder.problem(builder("add", x, x))
    ((y,),) = kernel_runner.run_problems([problem], [kernel_runner.create_random_inputs(problem)])
    assert np.array_equal(y, y.astype(DType.BF16.numpy).astype(np.float32))


def test_ram_budget_is_met_or_error_reports_the_minimum():
    problem, target = create_conv_chain(3), TARGETS["cortex-m4"]
    with pytest.raises(Error, match=r"the minimum is (\d+) bytes") as caught:
        lower_problem(problem, target, Options(ram_budget=1000))
    min_bytes = int(caught.value.args[0].split()[-2])
    smallest, larger = (
        lower_problem(problem, target, Options(ram_budget=n)) for n in (min_bytes, 2 * min_bytes)
    )
    assert smallest.arena_bytes == min_bytes < larger.arena_bytes <= 2 * min_bytes
    cycles = [sum(step.kernel.cycles for step in program.run) for program in (smallest, larger)]
    assert cycles[1] < cycles[0]


def test_taps_that_read_only_padding_are_eliminated():
    builder = GraphBuilder()
    causal = Window((1, 1, 1), (2, 1, 12), (0, 1, 12), (1, 1, 12))
    y = builder(Conv(causal), builder.input((1, 8, 1, 9, 10)), builder.constant(20, 8, 3, 3, 3))
    assert (
        sum(step.kernel.flops for step in build_and_check(builder.problem(y)).run)
        == 2 * y.type.size * 8 * 3
    )
