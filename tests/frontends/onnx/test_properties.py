"""Random nodes, corrupt files and random graphs give either an `Error` or a correct result."""

from functools import partial
from math import prod

import numpy as np
import onnx
import pytest
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from kernelmill import Error, reference
from kernelmill.codegen.library import generate_library_files
from kernelmill.frontends import onnx as frontend
from kernelmill.frontends.onnx.call import RULES
from kernelmill.ops import resize
from kernelmill.targets.target import get_native_target
from kernelmill.transforms.pipeline import lower_problem
from support import fuzzing, kernel_runner, models

integers = st.integers(-2, 4) | st.sampled_from([-(2**63), 2**31 - 1, 2**40, 2**63 - 1])
floats = st.sampled_from([0, 0.5, 1, 2, -1, 1e-30, 1e30, np.inf, np.nan]).map(float)
shapes = st.sampled_from([(), (1,), (2,), (2, 2), (1, 2, 3), (2, 2, 1, 1), (1, 2, 4, 4)])
ENUM_VALUES = [
    *resize.MODES,
    *resize.COORDINATES,
    "SAME_LOWER",
    "VALID",
    "CRD",
    "reflect",
    "not_larger",
]
ATTRIBUTES = {
    "INT": integers,
    "INTS": st.lists(integers, min_size=1, max_size=4),
    "FLOAT": floats,
    "STRING": st.sampled_from(ENUM_VALUES),
}
constants = st.one_of(
    st.lists(integers, max_size=8).map(lambda values: np.array(values, np.int64)),
    st.lists(floats, max_size=4).map(lambda values: np.array(values, np.float32)),
    shapes.map(lambda shape: np.ones(shape, np.float32)),
    shapes.map(lambda shape: np.zeros(shape, np.int64)),
    shapes.map(lambda shape: np.ones(shape, bool)),
    st.just(np.array(["text"], object)),
)


@st.composite
def draw_single_node_model(draw):
    operator, opset = draw(st.sampled_from(sorted(RULES))), draw(st.sampled_from([13, 18, 24]))
    schema = onnx.defs.get_schema(operator)
    graph, names = helper.make_graph([], "graph", [], [onnx.ValueInfoProto(name="y")]), []
    for i in range(draw(st.integers(schema.min_input, min(schema.max_input, 5)))):
        kind = draw(st.sampled_from(["input"] * (1 if i else 6) + ["constant"] * 3 + [""]))
        names.append(kind and f"x{i}")
        if kind == "input":
            graph.input.append(helper.make_tensor_value_info(names[-1], 1, draw(shapes)))
        elif kind:
            graph.initializer.append(numpy_helper.from_array(draw(constants), names[-1]))
    attributes = {
        name: draw(ATTRIBUTES[item.type.name])
        for name, item in sorted(schema.attributes.items())
        if item.type.name in ATTRIBUTES and (item.required or draw(st.integers(0, 3)) == 3)
    }
    graph.node.append(helper.make_node(operator, names, ["y"], **attributes))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])


def try_generate_library(load):
    try:
        (problem,) = load()
        values = [value for node in problem.graph.nodes for value in node.outputs]
        if max(value.type.size for value in values) < 10_000:
            generate_library_files("fuzzed", [lower_problem(problem, get_native_target())])
    except Error:
        return None
    return problem


def check_single_node(model):
    problem = try_generate_library(lambda: models.load_model(model))
    # Padding can be huge where the output is small, and the reference would store it.
    attribute_values = [n for item in model.graph.node[0].attribute for n in item.ints]
    if (
        problem
        and problem.graph.outputs[0].type.size < 10_000
        and max(attribute_values, default=0) < 9
    ):
        (y,) = reference.evaluate_graph(problem.graph, kernel_runner.create_random_inputs(problem))
        assert y.shape == problem.graph.outputs[0].type.shape


def test_random_single_nodes():
    fuzzing.check_property(check_single_node, draw_single_node_model(), 600)


VALID_MODEL = models.parse_model(
    """(float[1,2,6,6] x) => (y) {
        a = Conv<pads=[1,1,1,1]>(x, w) b = MaxPool<kernel_shape=[2,2]>(a) s = Shape(b)
        k = Constant<value=float {0.5}>() c = Mul(b, k) d = Resize<mode="linear">(c, , , s)
        e = Reshape(d, flat) y = Softmax<axis=1>(e) }""",
    w=(2, 2, 1, 1),
    flat=[1, -1],
).SerializeToString()
corruptions = st.dictionaries(st.integers(0, len(VALID_MODEL) - 1), st.integers(0, 255), max_size=3)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("corrupt") / "model.onnx"


def check_corrupt_file(path, corruption):
    path.write_bytes(bytes(corruption.get(i, byte) for i, byte in enumerate(VALID_MODEL)))
    assert try_generate_library(lambda: frontend.load(path)) or corruption


def test_corrupt_files(path):
    fuzzing.check_property(partial(check_corrupt_file, path), corruptions, 300)


@pytest.mark.long
def test_fuzzed_models(path):
    for seed in fuzzing.generate_seeds():
        fuzzing.check_property(check_single_node, draw_single_node_model(), fuzzing.EXAMPLES, seed)
        fuzzing.check_property(
            partial(check_corrupt_file, path), corruptions, fuzzing.EXAMPLES, seed
        )


def create_random_graph(seed):
    """Data movement between convolutions, so that each kernel reads views of every layout."""
    random = np.random.default_rng(seed)
    graph = helper.make_graph([], "graph", [], [])
    value_shapes = {"x": (int(random.integers(1, 3)), int(random.choice([3, 16, 20])), 4, 6)}
    graph.input.append(helper.make_tensor_value_info("x", 1, value_shapes["x"]))

    def add_constant(data, dtype=np.int64):
        name = f"c{len(graph.initializer)}"
        graph.initializer.append(numpy_helper.from_array(np.asarray(data, dtype), name))
        return name

    def add_weights(*shape):
        return add_constant(random.standard_normal(shape) / np.sqrt(prod(shape[1:])), np.float32)

    def draw_node(x, shape):
        axis, (n, c, h, w) = int(random.integers(4)), shape
        other = random.choice([name for name in value_shapes if value_shapes[name] == shape])
        start, stride = random.integers(shape[axis]), random.choice([1, 1, 2, -1])
        slice_inputs = [add_constant([value]) for value in (start, 99 * stride, axis, stride)]
        channel_count = random.choice([5, 16, 24, 32])
        conv = "Conv", [x, add_weights(channel_count, c, 3, 3)], {"pads": [1] * 4}
        options = [
            *[conv] * 4,
            ("Add", [x, other], {}),
            ("Sigmoid", [x], {}),
            ("Concat", [x, other], {"axis": axis}),
            ("Concat", [other, x], {"axis": 1}),
            ("Slice", [x, *slice_inputs], {}),
            ("Transpose", [x], {"perm": random.permutation(4).tolist()}),
            (
                "Reshape",
                [x, add_constant([(n, c, w, h), (n, c * h, 1, w), (1, n * c, h, w)][axis % 3])],
                {},
            ),
            (
                "Pad",
                [x, add_constant(random.integers(0, 2, 8))],
                {"mode": random.choice(["constant", "edge"])},
            ),
            ("Gather", [x, add_constant(random.integers(0, shape[axis], 3))], {"axis": axis}),
            (
                "Resize",
                [x, "", add_constant([1, 1, 2, 2], np.float32)],
                {"mode": resize.MODES[axis % 2]},
            ),
            ("Expand", [x, add_constant([extent if extent > 1 else 2 for extent in shape])], {}),
            ("ReduceMean", [x, add_constant([axis])], {}),
            ("InstanceNormalization", [x, add_weights(c), add_weights(c)], {"epsilon": 0.01}),
            ("Softmax", [x], {"axis": axis}),
            ("MatMul", [x, add_weights(w, 5)], {}),
            ("Attention", [x, other, x], {}),
        ]
        return options[random.integers(len(options))]

    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)])
    graph = model.graph
    while len(graph.node) < 9:
        x = list(value_shapes)[-1 if random.random() < 0.8 else random.integers(len(value_shapes))]
        operator, inputs, attributes = draw_node(x, value_shapes[x])
        name = f"v{len(graph.node)}"
        graph.node.append(helper.make_node(operator, inputs, [name], **attributes))
        graph.output.append(onnx.ValueInfoProto(name=name))
        (problem,) = models.load_model(model, f"graph {seed}")
        value_shapes[name] = problem.graph.outputs[-1].type.shape
        if random.random() < 0.85:
            del graph.output[-1]
    return problem


def test_random_graphs():
    kernel_runner.check_problems([create_random_graph(seed) for seed in range(10)])


@pytest.mark.long
@pytest.mark.parametrize("start", range(100, 400, 50))
def test_many_random_graphs(start):
    kernel_runner.check_problems([create_random_graph(seed) for seed in range(start, start + 50)])
