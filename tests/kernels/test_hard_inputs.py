"""Edge cases that are known to break convolution implementations."""

import numpy as np
import pytest

from kernelmill.errors import Error
from kernelmill.ir.tensor import DType, Layout
from kernelmill.ops.conv import Conv, ConvTranspose, Window
from kernelmill.ops.pooling import MaxPool
from kernelmill.options import Options
from kernelmill.targets.target import TARGETS, get_native_target
from kernelmill.transforms.pipeline import lower_problem, prepare_program
from support import graphs, kernel_runner
from support.graphs import GraphBuilder, create_conv_problem, create_window

CHANNELS_LAST = Layout.CHANNELS_LAST


def test_non_finite_values_stay_in_their_receptive_field():
    problems = [
        create_conv_problem((1, 20, 30, 31), (24, 20, 3, 3), algorithm="winograd"),
        create_conv_problem(
            (2, 16, 19, 20), (16, 16, 3, 3), DType.F16, Layout.PLAIN, "winograd", stride=2
        ),
        create_conv_problem((1, 16, 13, 14, 15), (16, 16, 3, 3, 3), algorithm="winograd"),
        create_conv_problem((1, 8, 24, 24), (8, 8, 3, 3), algorithm="winograd", dilation=2),
        create_conv_problem((1, 16, 12, 12), (16, 16, 3, 3), algorithm="winograd", upsample=(2, 2)),
        create_conv_problem(
            (1, 72, 20, 21), (60, 24, 3, 3), layout=Layout.PLAIN, algorithm="winograd", groups=3
        ),
        create_conv_problem(
            (1, 40, 20, 21), (10, 20, 3, 3), DType.F32, CHANNELS_LAST, "winograd", groups=2
        ),
        create_conv_problem((1, 20, 9, 20), (24, 20, 3, 3), algorithm="direct"),
        create_conv_problem(
            (2, 20, 5, 7, 7),
            (20, 20, 3, 3, 3),
            layout=CHANNELS_LAST,
            algorithm="indirect",
            stride=2,
        ),
        create_conv_problem(
            (1, 16, 9, 20), (3, 16, 3, 3), layout=Layout.PLAIN, algorithm="indirect"
        ),
        create_conv_problem(
            (1, 20, 9, 40), (20, 1, 3, 3), layout=Layout.PLAIN, algorithm="stencil", groups=20
        ),
    ]
    inputs = [kernel_runner.create_random_inputs(problem) for problem in problems]
    random = np.random.default_rng(0)
    for x, _ in inputs:
        x.flat[random.choice(x.size, 3, replace=False)] = np.nan, np.inf, -np.inf
    library = kernel_runner.build_library(problems)
    for index, arrays in enumerate(inputs):
        (y,) = library.run(index, arrays)
        assert 0 < np.isfinite(y).mean() < 1
        kernel_runner.assert_accurate(problems[index], arrays, [y])


def test_inputs_that_overflow_only_in_the_transforms():
    problem = create_conv_problem((1, 16, 24, 24), (16, 16, 3, 3), algorithm="winograd")
    x, weight = kernel_runner.create_random_inputs(problem)
    kernel_runner.check_problems([problem], [[np.sign(x) * 3e38, weight * 1e-6]])


@pytest.mark.parametrize("dtype", [DType.F32, DType.BF16])
def test_1280_input_channels(dtype):
    problems = [
        create_conv_problem((1, 1280, 24, 24), (32, 1280, 3, 3), dtype, algorithm="winograd"),
        create_conv_problem((1, 1280, 8, 12, 12), (16, 1280, 3, 3, 3), dtype, algorithm="winograd"),
        create_conv_problem((1, 1280, 4, 4, 4), (16, 1280, 3, 3, 3), dtype, algorithm="direct"),
        create_conv_problem((1, 1280, 4, 4, 4), (16, 1280, 3, 3, 3), dtype, algorithm="indirect"),
    ]
    inputs = [kernel_runner.create_random_inputs(problem) for problem in problems]
    # After a ReLU the inputs have a non-zero mean, which the transforms must cancel.
    rectified = [[np.maximum(x, 0), weight] for x, weight in inputs]
    library = kernel_runner.build_library(problems)
    kernel_runner.check_library(library, inputs)
    kernel_runner.check_library(library, rectified)


@pytest.mark.parametrize("relaxed_accuracy", [False, True])
def test_shift_kernels_on_unit_magnitude_inputs(relaxed_accuracy):
    """The largest tiles amplify their error most, and no large output masks it."""
    programs, inputs = [], []
    for size, kernel_size in (((170, 170), 3), ((34, 34, 34), 3), ((68, 68), 5), ((70, 70), 7)):
        weight = (16, 16, *[kernel_size] * len(size))
        problem = create_conv_problem(
            (1, 16, *size),
            weight,
            algorithm="winograd",
            padding=0,
            relaxed_accuracy=relaxed_accuracy,
        )
        unscheduled = prepare_program(problem, get_native_target(), Options())
        worst = max(
            unscheduled.layers[0].candidates,
            key=lambda candidate: np.prod(
                [transform.worst_amplification for transform in candidate.kernels[-1].transforms]
            ),
        )
        shifts = np.zeros(weight)
        for channel in range(16):
            shifts[channel, channel, *[-(channel % 2)] * len(size)] = 1
        programs.append(unscheduled.build_program([worst]))
        inputs.append([np.sign(kernel_runner.create_random_inputs(problem)[0]), shifts])
    kernel_runner.check_library(kernel_runner.Library(programs), inputs)


def test_every_tile_remainder():
    sizes = [(25 + i, 41 - 2 * i + i // 4) for i in range(8)]
    assert all(len({size[axis] % 8 for size in sizes}) == 8 for axis in (0, 1))
    kernel_runner.check_problems(
        [
            create_conv_problem((1, 16, *size), (16, 16, 3, 3), algorithm="winograd")
            for size in sizes
        ]
    )


def test_upsampling_with_fewer_products_than_outputs():
    problems = [
        create_conv_problem(
            (1, 32, *size),
            (48, 32, *kernel_size),
            algorithm=f"winograd output_tile={tile}",
            padding=0,
            upsample=upsample,
        )
        for size, kernel_size, upsample, tile in (
            ((3, 12), (2, 3), (3, 3), "1x3x"),
            ((2, 5, 12), (2, 3, 3), (3, 1, 1), "3x"),
        )
    ]
    unscheduled_programs = [
        prepare_program(problem, TARGETS["portable"], Options()) for problem in problems
    ]
    programs = [
        unscheduled.build_program([candidate])
        for unscheduled in unscheduled_programs
        for candidate in unscheduled.layers[0].select_top_candidates(3)
    ]
    kernel_runner.check_library(kernel_runner.Library(programs, flags=["-O1"]))


def test_padding_close_to_kernel_size():
    problems = [
        create_conv_problem(
            (1, 3, 16), (4, 3, kernel_size), layout=Layout.PLAIN, padding=7, algorithm=algorithm
        )
        for kernel_size in (8, 9)
        for algorithm in ("direct", "winograd")
    ]
    assert [problem.graph.outputs[0].type.shape[2] for problem in problems] == [23, 23, 22, 22]
    kernel_runner.check_problems(problems)


def test_bf16_ones():
    problem = create_conv_problem((1, 1, 2, 2), (1, 1, 2, 2), DType.BF16, Layout.PLAIN, padding=0)
    ((y,),) = kernel_runner.run_problems([problem], [[np.ones((1, 1, 2, 2))] * 2])
    assert y.tolist() == [[[[4]]]]


def test_transposed_with_kernel_4_stride_2_padding_1():
    builder = GraphBuilder()
    y = builder(
        ConvTranspose(create_window(2, 2, 1), (0, 0)),
        builder.input((1, 20, 9, 7)),
        builder.constant(20, 5, 4, 4),
    )
    assert y.type.shape == (1, 5, 18, 14)
    kernel_runner.check_problems([builder.problem(y)])


@pytest.mark.parametrize("layout", graphs.LAYOUTS)
def test_relu_and_max_pool_propagate_nan_in_any_lane(layout):
    problems = []
    for channels in (1, 7, 16, 17, 33):
        builder = GraphBuilder()
        builder(
            "relu",
            builder(
                MaxPool(create_window(2, 2, 1), (3, 3)),
                builder.input((1, channels, 5, 37), layout=layout),
            ),
        )
        problems.append(builder.problem(layout=layout, operator="pool"))
    library = kernel_runner.build_library(problems)
    for index, problem in enumerate(problems):
        for column in range(37):
            (x,) = kernel_runner.create_random_inputs(problem)
            x[0, :, column % 5, column] = np.nan
            (y,) = library.run(index, [x])
            assert np.isnan(y[0, :, column % 5 // 2, column // 2]).all()
            kernel_runner.assert_accurate(problem, [x], [y])


def test_dilations_wider_than_the_image_need_little_scratch():
    problems = [
        create_conv_problem((1, 4, 9, 9), (5, 4, 3, 3), layout=layout, dilation=step, padding=step)
        for layout in graphs.LAYOUTS
        for step in (36, 300)
    ]
    kernel_runner.check_problems(problems)
    wide = create_conv_problem((1, 4, 9, 9), (5, 4, 3, 3), dilation=10**8, padding=10**8)
    builder, large_step = GraphBuilder(), (10**6, 1)
    builder(
        Conv(Window((1, 1), large_step, large_step, large_step), 16),
        builder.input((1, 16, 7, 7)),
        builder.constant(16, 1, 3, 3),
    )
    tall = builder.problem(layout=Layout.PLAIN, operator="conv")
    assert all(
        lower_problem(problem, get_native_target()).fixed_bytes < 2**18 for problem in (wide, tall)
    )


def test_images_dominated_by_border_pixels():
    sizes = (8, 64, 2, 2), (2100, 128, 1, 1), (1, 64, 2, 14, 14)
    weights = [(16, size[1], *[3] * (len(size) - 2)) for size in sizes]
    pairs = zip(sizes, weights, strict=True)
    kernel_runner.check_problems(
        [create_conv_problem(*pair, layout=CHANNELS_LAST, algorithm="indirect") for pair in pairs]
    )


def create_problem_above_int32_max():
    builder = GraphBuilder()
    x = builder.input((1, 28, 514, 514, 256), DType.BF16, Layout.BLOCKED)
    builder(Conv(Window.create_unit(3)), x, builder.input((2, 28, 1, 1, 1), DType.BF16))
    return builder.problem(layout=Layout.PLAIN, operator="conv")


def test_32_bit_target_rejects_unaddressable_tensor():
    with pytest.raises(Error, match="32-bit target cortex-m7 cannot address"):
        lower_problem(create_problem_above_int32_max(), TARGETS["cortex-m7"])


@pytest.mark.long
def test_offsets_above_int32_max():
    problem = create_problem_above_int32_max()
    library = kernel_runner.build_library([problem])
    x = np.zeros(problem.graph.inputs[0].type.storage_shape, DType.BF16.numpy)
    assert x.size > 2**31
    x[0, -1, 1, -1, -1, 11] = 3  # channel 27 of the last pixel
    weight = np.arange(56).astype(DType.BF16.numpy)
    y = np.ones(problem.graph.outputs[0].type.shape, DType.BF16.numpy)
    library.call(0, [x, weight, y])
    assert y[0, :, -1, -1, -1].tolist() == [81, 165]
    assert np.count_nonzero(y.view(np.uint16)) == 2


@pytest.mark.parametrize("target", ["avx512", "avx2", "neon"])
@pytest.mark.parametrize("size", [(256, 256), (96, 96, 96)])
@pytest.mark.parametrize(("input_count", "output_count"), [(32, 32), (3, 32), (32, 3)])
def test_scratch_does_not_grow_with_the_image(target, size, input_count, output_count):
    def get_max_scratch_floats(scale):
        problem = create_conv_problem(
            (1, input_count, *(scale * extent for extent in size)),
            (output_count, input_count, *[3] * len(size)),
        )
        (layer,) = prepare_program(problem, TARGETS[target], Options()).layers
        return max(candidate.kernels[-1].scratch_floats for candidate in layer.candidates)

    assert get_max_scratch_floats(16) <= 1.25 * get_max_scratch_floats(1)


def test_relaxed_accuracy_selects_larger_winograd_tile():
    def count_products_per_output(**arguments):
        problem = create_conv_problem((1, 64, 48, 48, 48), (64, 64, 3, 3, 3), **arguments)
        (layer,) = prepare_program(problem, TARGETS["avx2"], Options()).layers
        kernels = [
            candidate.kernels[-1]
            for candidate in layer.candidates
            if candidate.schedule.algorithm.startswith("winograd")
        ]
        return min(
            kernel.weight_layout.point_count
            / np.prod([transform.output_size for transform in kernel.transforms])
            for kernel in kernels
        )

    relaxed_count = count_products_per_output(relaxed_accuracy=True)
    assert relaxed_count == count_products_per_output(dtype=DType.F16) < count_products_per_output()


def test_inapplicable_algorithm_error_lists_alternatives():
    with pytest.raises(Error, match=r"algorithm: expected .*\(direct, indirect\), got 'winograd'"):
        lower_problem(
            create_conv_problem((1, 16, 8, 8), (16, 16, 1, 1), algorithm="winograd"),
            TARGETS["avx2"],
        )


def test_long_sums_of_equal_terms():
    """As in a blur of a constant image, where every addition rounds in the same direction."""
    problems = [
        create_conv_problem(
            (1, 1000, 6, 8), (3, 1000, 1, 1), layout=Layout.PLAIN, algorithm="direct"
        ),
        create_conv_problem(
            (1, 1000, 6, 8), (8, 1000, 1, 1), layout=Layout.PLAIN, algorithm="pointwise_gemm"
        ),
        create_conv_problem(
            (1, 200, 5, 5), (8, 200, 3, 3), layout=CHANNELS_LAST, algorithm="indirect", padding=0
        ),
        create_conv_problem(
            (1, 8, 44, 44), (8, 1, 41, 41), layout=CHANNELS_LAST, groups=8, padding=0
        ),
        create_conv_problem(
            (1, 8, 14, 14, 14), (8, 1, 13, 13, 13), layout=CHANNELS_LAST, groups=8, padding=0
        ),
        create_conv_problem(
            (1, 2000, 7, 7), (32, 2000, 7, 7), layout=CHANNELS_LAST, algorithm="direct", padding=0
        ),
        create_conv_problem(
            (1, 100_003, 1, 2), (5, 100_003, 1, 1), layout=CHANNELS_LAST, algorithm="gemv"
        ),
        create_conv_problem((1, 1, 3100), (8, 1, 3000), layout=Layout.PLAIN, padding=0),
    ]
    library = kernel_runner.build_library(problems, kernel_runner.HOST_TARGETS[0])
    for value in np.random.default_rng(0).uniform(0.5, 1, 12):
        inputs = [
            [np.full(tensor.type.shape, value, np.float32) for tensor in problem.graph.inputs]
            for problem in problems
        ]
        kernel_runner.check_library(library, inputs)
