"""16-bit storage applies to exactly the tensors that are within the range of its dtype."""

import numpy as np
import pytest

from kernelmill import reference
from kernelmill.ir.tensor import DType
from kernelmill.ops.conv import Conv, ConvTranspose
from kernelmill.ops.matmul import MatMul
from kernelmill.options import Options
from kernelmill.targets.target import get_native_target
from kernelmill.transforms.pipeline import lower_problem
from kernelmill.transforms.storage import assign_storage
from support import kernel_runner, models

MATRIX, IMAGE = "float[4,64] x", "float[1,8,9,9] x"

# Each `scaled_*` constant has the magnitude `scale`, and each `inverse_*` has its reciprocal.
GRAPHS = [
    (MATRIX, "y = MatMul(x, scaled_matrix)"),
    (MATRIX, "a = MatMul(x, scaled_matrix) b = Relu(a) y = MatMul(b, inverse_matrix)"),
    (MATRIX, "a = Mul(x, scale) b = MatMul(a, matrix) c = MatMul(b, matrix) y = MatMul(c, matrix)"),
    (MATRIX, "a = MatMul(scaled_matrix, matrix) y = MatMul(x, a)"),
    (IMAGE, "y = ConvTranspose(x, scaled_kernel)"),
    (IMAGE, "a = Conv(x, kernel) b = Mul(a, scale) c = Relu(b) y = Conv(c, inverse_kernel)"),
    (IMAGE, "a = Conv(x, kernel, scaled_vector) y = Conv(a, kernel)"),
    (IMAGE, "a = InstanceNormalization(x, scaled_vector, scaled_vector) y = Conv(a, kernel)"),
    (IMAGE, "a = Pad(x, pads, scale) y = Conv(a, kernel)"),
    (
        IMAGE,
        "a = Conv(x, scaled_kernel) b = AveragePool<kernel_shape=[2,2]>(a) "
        "c = Concat<axis=2>(b, b) d = Transpose<perm=[0,1,3,2]>(c) y = Conv(d, kernel)",
    ),
]


def create_problem(inputs, nodes, scale):
    random = np.random.default_rng(0)
    constants = {"scale": scale, "pads": [0, 0, 1, 1] * 2}
    for name, shape in {"matrix": (64, 64), "kernel": (8, 8, 3, 3), "vector": (8,)}.items():
        for prefix, factor in {"": 1 / 8, "scaled_": scale, "inverse_": 1 / scale}.items():
            constants[prefix + name] = factor * random.standard_normal(shape)
    return models.parse_problem(f"({inputs}) => (y) {{ {nodes} }}", **constants)


def check_f16_storage(problems):
    options = Options(storage=DType.F16)
    library = kernel_runner.Library(
        [lower_problem(problem, get_native_target(), options) for problem in problems]
    )
    for index, problem in enumerate(problems):
        inputs = kernel_runner.create_random_inputs(problem)
        (actual,), (expected,) = (
            library.run(index, inputs),
            reference.evaluate_graph(problem.graph, inputs),
        )
        assert models.compute_relative_l2(actual, expected) < 2e-3, index


@pytest.mark.parametrize("scale", [1e5, 1e-9])
def test_constants_outside_the_range_of_f16(scale):
    check_f16_storage([create_problem(*graph, scale) for graph in GRAPHS])


def test_sampling_coordinates_are_not_rounded():
    inputs = "float[1,2,200,200] x, float[1,9,9,2] flow"
    check_f16_storage([create_problem(inputs, "grid = Tanh(flow) y = GridSample(x, grid)", 1.0)])


def test_gains_that_overflow_f16_only_together():
    layers = " ".join(f"a{i + 1} = MatMul(a{i}, scaled_matrix)" for i in range(8))
    check_f16_storage([create_problem(MATRIX, f"a0 = Relu(x) {layers} y = Relu(a8)", 1.0)])


@pytest.mark.parametrize(("storage", "scale"), [(DType.F16, 1.0), (DType.BF16, 1e9)])
@pytest.mark.parametrize(("inputs", "nodes"), GRAPHS)
def test_tensors_in_range_are_narrowed(inputs, nodes, storage, scale):
    graph = create_problem(inputs, nodes, scale).graph
    products = [node for node in graph.nodes if isinstance(node.op, Conv | ConvTranspose | MatMul)]
    expected = {*graph.producer, *(node.inputs[1] for node in products)}
    assert assign_storage(graph, storage) == dict.fromkeys(expected, storage)
