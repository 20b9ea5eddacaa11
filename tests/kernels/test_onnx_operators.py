"""Movement, resampling and attention against their references, between every pair of layouts."""

from dataclasses import replace
from itertools import cycle, permutations, product

import numpy as np
import pytest

from kernelmill.ir.graph import Graph, Node, Value, create_node
from kernelmill.ir.problem import MODEL, Problem
from kernelmill.ir.tensor import DType, Layout, TensorType
from kernelmill.ops.attention import Attention
from kernelmill.ops.movement import Concat, Expand, Gather, Pad, Reshape, Slice, Transpose
from kernelmill.ops.pointwise import Pointwise
from kernelmill.ops.resize import Resize
from kernelmill.targets.target import TARGETS, get_native_target
from kernelmill.transforms.pipeline import lower_problem
from support import kernel_runner

LAYOUTS = (Layout.PLAIN, Layout.CHANNELS_LAST, Layout.BLOCKED)
SHAPE = (2, 20, 3, 11)


def create_problem(
    op, *shapes, layouts=(Layout.PLAIN, Layout.PLAIN), dtype=DType.F32, has_residual=False
):
    inputs = [Value("x", TensorType(shape, dtype, layouts[0])) for shape in shapes]
    nodes = [create_node(op, *inputs)]
    if has_residual:
        inputs.append(Value("residual", replace(nodes[0].outputs[0].type, layout=layouts[1])))
        nodes.append(create_node(Pointwise("add"), *nodes[0].outputs, inputs[-1]))
    y = Value("y", replace(nodes[-1].outputs[0].type, layout=layouts[1]))
    nodes[-1] = Node(nodes[-1].op, nodes[-1].inputs, (y,))
    graph = Graph(tuple(inputs), (y,), tuple(nodes))
    return Problem(f"{op} {shapes} {layouts} {dtype}", MODEL, graph, (*inputs, y))


def create_resize(source, shape, *modes, **options):
    scales = tuple(m / n for n, m in zip(source, shape, strict=True))
    return Resize(shape, scales, source, *modes, **options)


MOVEMENT_CASES = [
    (Reshape((2, 20, 33)), SHAPE),
    (Reshape((2, 30, 11, 2)), SHAPE),
    (Transpose((0, 1, 3, 2)), SHAPE),
    (Transpose((2, 3, 0, 1)), SHAPE),
    (Slice.from_ranges(SHAPE, {1: range(16, 19), 3: range(10, -1, -3)}), SHAPE),
    (Slice.from_ranges(SHAPE, {1: range(3, 20)}), SHAPE),
    (Expand(SHAPE), (2, 1, 3, 1)),
    (Concat(1), (2, 16, 3, 11), SHAPE),
    (Concat(1), SHAPE, (2, 5, 3, 11)),
    (Concat(2), SHAPE, (2, 20, 1, 11)),
    (Pad((0, 0, 2, 0), (0, 0, 1, 9), value=1.5), SHAPE),
    (Pad((1, 3, 0, 0), (0, 14, 0, 1)), SHAPE),
    (Pad((0, 0, 2, 1), (0, 0, 0, 1), "edge"), SHAPE),
    (Pad((0, 2, 0, 13), (0, 1, 2, 0), "reflect"), SHAPE),
    (Pad((1, 0, 4, 0), (0, 0, 0, 0), "wrap"), SHAPE),
    (Gather({1: np.array([19, 0, 17, 17, 3])}), SHAPE),
    (Gather({0: np.array([1, 1, 0]), 3: np.array([10, 2])}), SHAPE),
]

RESIZE_CASES = [
    (SHAPE, (2, 20, 6, 22), "nearest", "asymmetric", "floor"),
    ((1, 17, 2, 3, 5), (1, 17, 4, 6, 10), "linear"),
    (SHAPE, (2, 20, 7, 2), "cubic", "align_corners"),
    (SHAPE, (2, 33, 3, 11), "linear", "pytorch_half_pixel"),
]

# A blocked layout on both sides, on the output only, and on the input only.
LAYOUT_PAIRS = [(Layout.BLOCKED, Layout.BLOCKED), LAYOUTS[::2], LAYOUTS[:0:-1]]


def test_movement_operators_are_exact():
    problems = [
        create_problem(op, *shapes, layouts=pair)
        for op, *shapes in MOVEMENT_CASES
        for pair in LAYOUT_PAIRS
    ]
    problems += [create_problem(op, *shapes, dtype=DType.BF16) for op, *shapes in MOVEMENT_CASES]
    library = kernel_runner.build_library(problems)
    for index, problem in enumerate(problems):
        inputs = kernel_runner.create_random_inputs(problem, index)
        inputs[0].flat[:4] = [np.nan, np.inf, -0.0, -np.inf]
        (expected,) = problem.graph.nodes[0].op.compute_reference(inputs)
        (actual,) = library.run(index, inputs, threads=1 + index % 3, at_end=index % 2)
        assert np.array_equal(actual, expected, equal_nan=True), problem.name
        assert np.array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[expected == 0]))


def test_partial_load_stays_masked_when_its_lanes_are_extracted():
    """GCC 12 drops the mask of such a load, if the mask is a constant."""
    kernel_runner.check_problems(
        [create_problem(Concat(1), (row_count, 3), (row_count, 1)) for row_count in (2, 4, 8, 11)]
    )


@pytest.mark.parametrize("target", kernel_runner.HOST_TARGETS, ids=lambda target: target.name)
def test_transposes_of_few_interleaved_channels(target):
    dtypes = cycle(DType)
    cases = [((2, n, length), (0, 2, 1)) for n, length in ((2, 37), (3, 3001), (4, 1), (7, 5))]
    cases += [((2, length, n), (0, 2, 1)) for n, length in ((2, 4099), (3, 16), (5, 21), (8, 35))]
    cases += [((3, 2, 2, 5, 19), (0, 3, 1, 4, 2)), ((3, 5, 2, 19, 2), (0, 2, 4, 1, 3))]
    problems = [
        create_problem(Transpose(order), shape, dtype=next(dtypes)) for shape, order in cases
    ]
    problems += [
        create_problem(Pointwise("relu"), (2, 3, 5, 11), layouts=pair, has_residual=True)
        for pair in permutations(LAYOUTS[:2])
    ]
    kernel_runner.check_problems(problems, target=target)


@pytest.mark.parametrize("target", kernel_runner.HOST_TARGETS, ids=lambda target: target.name)
def test_resize_along_the_vector_axis(target):
    """Covers windows of one vector up to taps that span too many vectors for a window."""
    modes, dtypes = cycle(("linear", "nearest", "cubic")), cycle((DType.F32, *DType))
    problems = [
        create_problem(
            create_resize((2, 3, 23, 150), (2, 3, 31, width), next(modes)),
            (2, 3, 23, 150),
            layouts=(layout, layout),
            dtype=next(dtypes),
            has_residual=width == 50,
        )
        for layout in LAYOUTS[:2]
        for width in (333, 150, 101, 50, 23, 11, 1)
    ]
    kernel_runner.check_problems(problems, target=target)


def create_resize_problems():
    pairs = product(LAYOUTS[::2], LAYOUTS)
    for i, (pair, case) in enumerate(product(pairs, RESIZE_CASES)):
        dtype = list(DType)[i % 3]
        yield create_problem(
            create_resize(*case), case[0], layouts=pair, dtype=dtype, has_residual=i % 5 < 2
        )
    yield create_problem(
        create_resize((1, 2, 40, 50), (1, 2, 7, 9), "cubic", antialias=True), (1, 2, 40, 50)
    )
    yield create_problem(create_resize((3, 5, 300), (3, 9, 300), "linear"), (3, 5, 300))


def test_resize():
    kernel_runner.check_problems(list(create_resize_problems()))


def test_resize_propagates_nan_only_through_nonzero_weights():
    problem = create_problem(
        create_resize((1, 1, 1, 5), (1, 1, 1, 9), "linear", "align_corners"), (1, 1, 1, 5)
    )
    x = np.array([0, 1, np.nan, 3, 4], np.float32).reshape(1, 1, 1, 5)
    ((y,),) = kernel_runner.run_problems([problem], [[x]])
    np.testing.assert_array_equal(y.ravel(), [0, 0.5, 1, np.nan, np.nan, np.nan, 3, 3.5, 4])


def create_attention_problem(
    op, head_count, group_count, query_count, key_count, head_size, feature_count, *masks, **options
):
    shapes = (
        (2, head_count, query_count, head_size),
        (2, group_count, key_count, head_size),
        (2, group_count, key_count, feature_count),
    )
    return create_problem(op, *shapes, *masks, **options)


def create_attention_problems():
    return [
        create_attention_problem(Attention(0.3), 1, 1, 1, 1, 1, 1),
        create_attention_problem(Attention(0.2), 4, 2, 117, 803, 24, 13, has_residual=True),
        create_attention_problem(Attention(0.2, causal_offset=2), 2, 1, 430, 432, 7, 8),
        create_attention_problem(
            Attention(9.0), 3, 3, 19, 50, 16, 16, (1, 3, 19, 50), dtype=DType.F16
        ),
        create_attention_problem(
            Attention(0.3), 2, 2, 33, 500, 5, 6, (2, 1, 1, 500), dtype=DType.BF16
        ),
    ]


def test_attention():
    kernel_runner.check_problems(create_attention_problems())


@pytest.mark.parametrize("target", kernel_runner.HOST_TARGETS[:-1], ids=lambda target: target.name)
def test_decode_attention(target):
    problems = [
        create_attention_problem(Attention(0.2), 4, 2, 1, 803, 24, 77, has_residual=True),
        create_attention_problem(Attention(0.2, causal_offset=30), 2, 1, 3, 33, 7, 8),
        create_attention_problem(
            Attention(9.0),
            3,
            3,
            target.vector_length - 1,
            50,
            16,
            3,
            (1, 3, 1, 50),
            dtype=DType.F16,
        ),
        create_attention_problem(
            Attention(0.3), 2, 2, 2, 5, 65, 64, (2, 1, 2, 1), dtype=DType.BF16
        ),
        create_attention_problem(Attention(1.0), 1, 1, 1, 8192, 2, 2),
    ]
    inputs = [kernel_runner.create_random_inputs(problem) for problem in problems]
    q, k, v, _ = inputs[0]
    q[0, 0, 0, -1], k[1, 0, -1, 0], v[1, 1, 5, 70] = np.nan, np.nan, np.inf
    inputs[-1][0][:], inputs[-1][2][:] = 0, 0.1  # equal terms, whose rounding errors add up
    library = kernel_runner.build_library(
        [replace(problem, algorithm="attention_decode") for problem in problems], target
    )
    kernel_runner.check_library(library, inputs)
    np.testing.assert_allclose(library.run(len(problems) - 1, inputs[-1])[0], 0.1, rtol=1e-5)


@pytest.mark.parametrize("algorithm", ["attention_blocked", "attention_decode"])
@pytest.mark.parametrize("zero_if_masked", [False, True])
def test_attention_with_masked_keys(zero_if_masked, algorithm):
    problem = create_attention_problem(
        Attention(1.0, None, zero_if_masked), 1, 1, 4, 900, 3, 2, (1, 1, 4, 900)
    )
    inputs = kernel_runner.create_random_inputs(problem)
    mask = inputs[3][0, 0]
    mask[0], mask[1, :800], mask[2, 100:], mask[3, 5] = -np.inf, -np.inf, -np.inf, np.nan
    ((y,),) = kernel_runner.run_problems(
        [replace(problem, algorithm=algorithm)], [inputs], kernel_runner.HOST_TARGETS[0]
    )
    kernel_runner.assert_accurate(problem, inputs, [y])
    assert np.isfinite(y[0, 0, :, 0]).tolist() == [zero_if_masked, True, True, False]


def test_attention_workspace_is_linear_in_token_count():
    def get_workspace_bytes(token_count):
        problem = create_problem(Attention(1.0), *[(1, 1, token_count, 512)] * 3)
        return lower_problem(problem, get_native_target()).fixed_bytes

    assert get_workspace_bytes(16384) < 4 * get_workspace_bytes(4096) < 4 * 18 * 2**20


@pytest.mark.parametrize("name", ["portable", "avx512"])
def test_other_vector_widths(name):
    target = TARGETS[name]
    problems = [*list(create_resize_problems())[::5], *create_attention_problems()[1:4]]
    library = kernel_runner.build_library(problems, target)
    if not target.is_runnable_on_host:
        pytest.skip(f"compiled, but this CPU cannot run {name}")
    kernel_runner.check_library(library)
