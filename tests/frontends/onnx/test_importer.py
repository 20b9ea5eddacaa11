"""Importing files that are corrupt, unsupported or oversized, or have symbolic dimensions."""

import re
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest

from kernelmill import Error, limits, reference
from kernelmill.frontends import onnx as frontend
from kernelmill.frontends.onnx.call import RULES
from support import kernel_runner, models

CONV = "(float[1,2,5,5] x) => (y) { y = Conv(x, w) }"


def get_import_error(text, opset=20, **constants):
    with pytest.raises(Error) as caught:
        models.parse_problem(text, opset, **constants)
    return str(caught.value)


def test_one_message_lists_every_unsupported_node():
    message = get_import_error(
        """(float[1,2,5,5] x) => (y) {
            [first] a = Tan(x) [second] b = Tan(a) c = Relu(b) [mine] d = my.domain.Relu(c)
            [crop] e = Resize<coordinate_transformation_mode="tf_crop_and_resize">(x, , scales)
            [pool] f, where = MaxPool<kernel_shape=[1,1]>(x) g = Cast<to=1>(where)
            [unused] h = Acos(x)
            y = Sum(d, e, f, g) }""",
        scales=[1.0] * 4,
    )
    assert "Tan: the operator is not supported ('first', 'second')" in message
    assert "my.domain.Relu: the operator is not supported ('mine')" in message
    assert re.search(r"Resize: .*got 'tf_crop_and_resize' \('crop'\)", message)
    assert "MaxPool: output 1 is not supported ('pool')" in message
    assert len(message.splitlines()) == 5


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Relu(z)", "reads 'z' before it is defined"),
        ("z = Relu(x)", "output 'y' is not defined"),
        ("y = Relu(x) y = Relu(x)", "'y' is defined twice"),
        ("y = Relu<alpha=1.0>(x)", "attribute 'alpha' is unknown"),
        ("y = Softmax<axis=1.0>(x)", "attribute axis has an invalid or unsupported type"),
        ("y = Softmax<axis=4>(x)", "values from -4 to 3"),
        ("y = Concat(x, x)", "attribute axis is missing"),
        ("y = Add(x)", "input count: expected 2, got 1"),
        ("y = Conv(x, w, w, w)", "input count: expected 2 to 3, got 4"),
        ("y = Add(x, ints)", "B: expected float32, got int64"),
        ("y = Reshape(x, x)", "input shape must be a constant"),
        ("y = Reshape(x, ints)", "expected 50 elements"),
        ("y = Gather(x, ints)", "an index is outside the range -1 to 0"),
        ("y = Conv<kernel_shape=[2,2]>(x, w)", "equal to any kernel_shape"),
        ("y = Conv<group=2>(x, w)", "groups: expected a divisor"),
        ("y = ConvTranspose<strides=[99,99]>(x, w)", "a product of at most 4096"),
        ("y = Cast<to=7>(x)", "at run time, got int64"),
        ("y = Swish(x)", "does not exist in opset 20"),
    ],
)
def test_malformed_nodes(nodes, message):
    assert message in get_import_error(
        f"(float[1,2,5,5] x) => (y) {{ {nodes} }}", w=(3, 2, 3, 3), ints=[7, 3]
    )


@pytest.mark.parametrize("opset", [12, 99])
def test_unsupported_opset_is_rejected(opset):
    assert "opset: expected a version from 13 to" in get_import_error(CONV, opset, w=(3, 2, 3, 3))


@pytest.mark.parametrize("constant", [np.array(["text"], object), np.ones(1, np.complex64)])
def test_non_real_constant_is_rejected(constant):
    text = "(float[1] x) => (y) { c = Div(k, k) d = Cast<to=1>(c) y = Add(x, d) }"
    assert "Div: constants of type" in get_import_error(text, k=constant)


def test_integer_input_is_rejected():
    assert "input 'x': expected float32" in get_import_error(
        "(int64[3] x) => (y) { y = Cast<to=1>(x) }"
    )


def test_file_truncated_at_any_length_is_rejected(tmp_path):
    data, path = models.parse_model(CONV, w=(3, 2, 3, 3)).SerializeToString(), tmp_path / "cut.onnx"
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(Error, match=r"cut\.onnx: not an ONNX model, or a truncated one"):
            frontend.load(path)
    for other in (tmp_path / "absent.onnx", tmp_path):
        with pytest.raises(Error, match="cannot be read"):
            frontend.load(other)


@pytest.fixture
def external_model_path(tmp_path):
    """A model in a subdirectory, with its weights in the file `weights`."""
    path = tmp_path / "directory" / "model.onnx"
    path.parent.mkdir()
    options = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    onnx.save(models.parse_model(CONV, w=(3, 2, 3, 3)), path, **options)
    return path


def test_external_data(external_model_path):
    (problem,), inline = (
        frontend.load(external_model_path),
        models.parse_problem(CONV, w=(3, 2, 3, 3)),
    )
    assert np.array_equal(*(p.graph.nodes[0].inputs[1].data for p in (problem, inline)))
    weights = external_model_path.with_name("weights")
    assert frontend.list_external_data(external_model_path) == ["weights"]
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(Error, match="tensor 'w': external data 'weights' is truncated"):
        frontend.load(external_model_path)
    weights.unlink()
    with pytest.raises(Error, match="external data 'weights' is missing"):
        frontend.load(external_model_path)


@pytest.mark.parametrize("location", ["../outside", "{}/outside", "link"])
def test_external_data_outside_the_model_directory_is_rejected(
    external_model_path, tmp_path, location
):
    external_model_path.with_name("weights").rename(tmp_path / "outside")
    external_model_path.with_name("link").symlink_to(tmp_path / "outside")
    model = onnx.load(external_model_path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location.format(tmp_path)
    external_model_path.write_bytes(model.SerializeToString())
    for function in (frontend.load, frontend.list_external_data):
        with pytest.raises(Error, match="is outside the model's directory"):
            function(external_model_path)


DOUBLING_CONCATS = " ".join(f"c{i + 1} = Concat<axis=0>(c{i}, c{i})" for i in range(40))


@pytest.mark.parametrize(
    "nodes",
    [
        "c = ConstantOfShape(large)",
        "c = Expand(c0, large)",
        "c = Tile(c0, large)",
        "c = Range(zero, many, one)",
        "c = Pad(c0, pads)",
        "t = Transpose(row) c = Add(row, t)",
        "t = Transpose(row) e = Less(row, t) c = Cast<to=1>(e)",
        "c = Gather(row, zeros)",
        "c = AveragePool<kernel_shape=[1000000000], pads=[500000000, 500000000]>(x)",
        f"{DOUBLING_CONCATS} c = Identity(c40)",
    ],
    ids=lambda nodes: nodes[:40],
)
def test_constant_folding_memory_is_limited(nodes, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FOLDED_BYTES", 2**20)
    constants = {"c0": (1, 1), "row": (1, 30000), "zeros": [0] * 30000, "large": [2**19, 2**19]}
    constants |= {"zero": 0.0, "one": 1.0, "many": 1e11, "pads": [2**17] * 4}
    tracemalloc.start()
    message = get_import_error(f"(float[1,1,1] x) => (y) {{ {nodes} y = Add(x, c) }}", **constants)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert "folding constants would add over" in message
    assert peak < 2**23


def test_too_many_nodes(monkeypatch):
    monkeypatch.setattr(limits, "MAX_NODES", 1)
    assert "at most 1 nodes" in get_import_error("(float[1] x) => (y) { a = Relu(x) y = Relu(a) }")


SYMBOLIC = "(float[batch,2,?,side] x) => (y) { v = Neg(w) y = Conv(x, v) }"


def test_specializations_share_their_constants():
    dims = {"batch": [1, 3, 1], "x.2": [4], "side": [5, 6]}
    problems = models.load_model(models.parse_model(SYMBOLIC, w=(3, 2, 3, 3)), dims=dims)
    shapes = [problem.graph.outputs[0].type.shape for problem in problems]
    assert shapes == [(1, 3, 2, 3), (1, 3, 2, 4), (3, 3, 2, 3), (3, 3, 2, 4)]
    assert len({id(problem.graph.nodes[0].inputs[1].data) for problem in problems}) == 1
    assert problems[1].name == "model batch=1 x.2=4 side=6"


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ({"batch": [1]}, r"\['x.2', 'side'\] need values"),
        ({"N": [1]}, r"\['batch', 'x.2', 'side'\], got 'N'"),
        ({"batch": [0], "x.2": [4], "side": [4]}, "input 'x': shape: expected extents from 1"),
        ({"batch": range(1, 99), "x.2": range(3, 99), "side": [3, 4]}, "at most 10000 combin"),
    ],
)
def test_invalid_dims_are_rejected(dims, message):
    with pytest.raises(Error, match=message):
        models.load_model(models.parse_model(SYMBOLIC, w=(3, 2, 3, 3)), dims=dims)


@pytest.mark.parametrize(
    ("size", "attributes", "output_size", "before", "after"),
    [
        ("22,27", 'auto_pad="SAME_UPPER", dilations=[2,2]', (22, 27), (2, 2), (2, 2)),
        ("7,5", 'auto_pad="SAME_UPPER", strides=[2,2]', (4, 3), (1, 1), (1, 1)),
        ("8,5", 'auto_pad="SAME_UPPER", strides=[2,5]', (4, 1), (0, 0), (1, 0)),
        ("8,5", 'auto_pad="SAME_LOWER", strides=[2,5]', (4, 1), (1, 0), (0, 0)),
        ("8,5", "pads=[0,0,1,1], strides=[2,2]", (4, 2), (0, 0), (1, 1)),
    ],
)
def test_padding(size, attributes, output_size, before, after):
    text = f"(float[1,2,{size}] x) => (y) {{ y = Conv<{attributes}>(x, w) }}"
    conv = models.parse_problem(text, w=(3, 2, 3, 3)).graph.nodes[0]
    window = conv.op.window
    assert (conv.outputs[0].type.shape[2:], window.padding_before, window.padding_after) == (
        output_size,
        before,
        after,
    )


def test_group_normalization_of_opset_18_has_weights_for_groups():
    text = "(float[1,4,3] x) => (y) { y = GroupNormalization<num_groups=2>(x, w, w) }"
    old, new = (
        models.parse_problem(text, 18, w=[2.0, 3.0]),
        models.parse_problem(text, 21, w=[2.0, 2, 3, 3]),
    )
    inputs = kernel_runner.create_random_inputs(old)
    assert np.array_equal(
        *(reference.evaluate_graph(problem.graph, inputs) for problem in (old, new))
    )


def test_pad_of_a_scalar_is_the_identity():
    problem = models.parse_problem(
        "(float x) => (y) { y = Pad(x, pads) }", pads=np.zeros(0, np.int64)
    )
    assert reference.evaluate_graph(problem.graph, [np.float32(3)]) == (3,)


def test_outputs_that_are_inputs_constants_or_duplicates():
    text = "(float[3] x, float unused) => (x, w, y, y) { y = Mul(x, w) }"
    problem = models.parse_problem(text, w=(3,))
    assert [value.name for value in problem.tensors] == ["x", "unused", "x", "w", "y", "y"]
    kernel_runner.check_problems([problem])


def test_the_manual_lists_exactly_the_supported_operators():
    page = (Path(__file__).parents[3] / "docs" / "models.md").read_text()
    section = page.split("## Operators\n")[1].split("\n## ")[0]
    cells = [line.split("|")[1] for line in section.splitlines() if line.startswith("| `")]
    assert sorted(re.findall(r"`(\w+)`", " ".join(cells))) == sorted(RULES)


def test_rms_normalization_of_values_whose_squares_overflow():
    text = "(float[3,40] x) => (y) { y = RMSNormalization(x, w) }"
    problem = models.parse_problem(text, 23, w=[1.0] * 40)
    x = kernel_runner.create_random_inputs(problem)[0] * np.float32([[1e-3], [1e20], [5e37]])
    ((y,),) = kernel_runner.run_problems([problem], [[x]])
    exact = x.astype(np.float64)
    assert (
        models.compute_relative_l2(y, exact / np.sqrt((exact**2).mean(1, keepdims=True) + 1e-5))
        < 1e-6
    )
