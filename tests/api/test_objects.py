"""Prepared functions, the recorder, and compiled specs and models."""

import pickle
import re
import weakref
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

import kernelmill as km
from kernelmill.execution import native
from kernelmill.frontends import spec
from support.tensors import (
    assert_within_bound,
    create_conv_case,
    create_random_tensor,
    start_python,
    to_numpy,
    wait_for_process,
)


def test_prepared_packs_once_and_copies_its_weights(monkeypatch):
    packs, pack = [], native.Plan.pack
    monkeypatch.setattr(native.Plan, "pack", lambda *args: packs.append(args) or pack(*args))
    x, weight, bias, expected = create_conv_case()
    prepared = km.prepare(km.conv2d, torch.nn.Parameter(weight), bias=bias, padding=[1, 1])
    weight.zero_()
    for inputs in (x, x, x.repeat(1, 1, 1, 2)[..., :11]):
        assert_within_bound(prepared(inputs), expected)
    assert len(packs) == 1
    assert_within_bound(pickle.loads(pickle.dumps(prepared))(x), expected)


def test_prepared_frees_the_least_recently_used_packed_weights(monkeypatch):
    copies, pack = [], native.Plan.pack

    def record_pack(*arguments):
        packed = pack(*arguments)
        copies.append(weakref.ref(packed))
        return packed

    monkeypatch.setattr(native.Plan, "pack", record_pack)
    monkeypatch.setattr("kernelmill.api.prepared.MAX_PACKED_COPIES", 2)
    weight = create_random_tensor(16, 8, 3, 3)
    layer = km.prepare(km.conv2d, weight)
    for size in (3, 4, 3, 5, 3, 4):
        x = create_random_tensor(1, 8, size, size)
        assert_within_bound(layer(x), torch.conv2d(x.double(), weight.double()))
    assert [copy() is not None for copy in copies] == [True, False, False, True]


def test_prepared_mhc_accepts_any_token_count():
    weights = [
        to_numpy(tensor)
        for tensor in (
            create_random_tensor(24, 160) / 12,
            create_random_tensor(3),
            create_random_tensor(24),
            create_random_tensor(4, 40),
        )
    ]
    prepared = km.prepare(km.mhc_pre, *weights)
    for token_count in (1, 33):
        x = to_numpy(create_random_tensor(token_count, 4, 40))
        results = prepared(x)
        assert results[3:] == (None,) * 3
        for actual, expected in zip(results[:3], km.ref_mhc_pre(x, *weights), strict=False):
            assert_within_bound(actual, expected)


def test_recorded_spec_compiles_the_recorded_calls(tmp_path):
    path = tmp_path / "recorded.toml"
    *inputs, expected = create_conv_case()
    km.conv2d(*inputs, padding=1)  # a warm call is recorded too
    with km.record(path):
        km.conv2d(*inputs, padding=(1, 1))
        km.conv2d(*map(to_numpy, inputs), padding=1)
        for token_count in (2, 3):
            km.mhc_sinkhorn(create_random_tensor(token_count, 4, 4), num_iters=5)
    assert [problem.operator for problem in spec.load(path).problems] == ["conv2d", "mhc_sinkhorn"]
    compiled, h_res = km.compile(path), create_random_tensor(7, 4, 4)
    assert_within_bound(compiled(*inputs), expected)
    assert_within_bound(compiled(h_res), km.ref_mhc_sinkhorn(h_res, num_iters=5))

    original = path.read_text()
    with pytest.raises(ZeroDivisionError), km.record(path):
        _ = 1 / 0
    assert path.read_text() == original
    assert list(tmp_path.iterdir()) == [path]
    with pytest.raises(km.Error, match="cannot write the spec"), km.record(tmp_path / "no" / "a"):
        pytest.fail("the program should not start")


def test_compiled_spec_takes_arrays_in_storage_layout(tmp_path):
    entry = """[[kernel]]
        name = "{0}"
        operator = "conv3d"
        input = ["N", 20, 3, 4, 5]
        weight = [18, 20, 1, 1, 1]
        layout = "NDC1HWC0"
        activation = "{0}"
    """
    (tmp_path / "a.toml").write_text(entry.format("relu") + entry.format("tanh"))
    compiled = km.compile(tmp_path / "a.toml", target=["portable", "native"], threads=2)
    x, weight = create_random_tensor(2, 20, 3, 4, 5), create_random_tensor(18, 20, 1, 1, 1) / 4
    inputs = km.ncdhw_to_ndc1hwc0(x), km.ncdhw_to_fz3d(weight)
    expected = torch.conv3d(x.double(), weight.double())
    assert len(compiled) == 2
    assert_within_bound(km.ndc1hwc0_to_ncdhw(compiled["relu"](*inputs), 18), expected.relu())
    second = pickle.loads(pickle.dumps(compiled[1]))
    assert_within_bound(km.ndc1hwc0_to_ncdhw(second(*inputs), 18), expected.tanh())
    with pytest.raises(km.Error, match=r"expected one matching kernel, got 2 \('relu', 'tanh'\)"):
        compiled(*inputs)


def save_model(path, weight):
    """Saves a model with a symbolic batch size, external data and two outputs."""
    nodes = [
        helper.make_node("Conv", ["image", "w"], ["y"]),
        helper.make_node("Relu", ["y"], ["z"]),
    ]
    image = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["batch", 6, 9, 11])
    outputs = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "yz"]
    graph = helper.make_graph(nodes, "g", [image], outputs, [numpy_helper.from_array(weight, "w")])
    path.with_name("data").unlink(missing_ok=True)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)])
    onnx.save(model, path, save_as_external_data=True, location="data", size_threshold=0)
    return path


def test_model_dispatches_by_shape_and_reloads_changed_weights(tmp_path):
    x, weight, *_ = create_conv_case()
    for scale in (1, -2):
        path = save_model(tmp_path / "net.onnx", scale * weight.numpy())
        model = km.compile(str(path), dims={"batch": [1, 2]})
        for inputs in (x, x[:1], x.to(memory_format=torch.channels_last)):
            expected = scale * torch.conv2d(inputs.double(), weight.double())
            y, z = model(inputs)
            assert_within_bound(y, expected)
            assert_within_bound(z, expected.relu())
    assert isinstance(model._kernels[0].library.constants.array, np.memmap)
    compiled = torch.compile(lambda x: model(x)[1], fullgraph=True, backend="eager")
    assert torch.equal(compiled(x), z)

    message = "image: expected float32[1, 6, 9, 11], got float64[2, 6, 9, 11]\nor image: expected"
    with pytest.raises(km.Error, match=re.escape(message)):
        model(x.double())
    with pytest.raises(km.Error, match=re.escape("inputs: expected 1 (image), got 2")):
        model(x, x)


def test_storage_rounds_the_weights(tmp_path):
    path = save_model(tmp_path / "net.onnx", np.full((16, 6, 1, 1), 1 + 2**-10, np.float32))
    y, _ = km.compile(path, dims={"batch": 1}, storage="bf16")(np.ones((1, 6, 9, 11), np.float32))
    assert y.dtype == np.float32
    np.testing.assert_array_equal(y, 6)


def test_pickled_model_loads_without_source_file_or_cache(tmp_path):
    path = save_model(tmp_path / "net.onnx", np.ones((10, 6, 3, 3), np.float32))
    model = km.compile(path, dims={"batch": [1, 2]})
    path.unlink()
    (tmp_path / "pickle").write_bytes(pickle.dumps(model))
    program = """
        import pathlib, pickle, sys, numpy
        model = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
        print(round(model(numpy.ones((2, 6, 9, 11), numpy.float32))[0].max()))
    """
    process = start_python(program, tmp_path / "pickle", KERNELMILL_CACHE=tmp_path / "empty")
    assert wait_for_process(process) == "54"


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (b"x", {}, "source: expected the path of"),
        ("missing.onnx", {}, "missing.onnx: .*No such file"),
        ("missing.toml", {}, "missing.toml: No such file"),
        (".", {}, "source: expected a .toml spec or an .onnx model"),
        (__file__, {}, "source: expected a .toml spec or an .onnx model"),
        ("a.toml", {"target": "z80"}, "target: expected one of native"),
        ("a.toml", {"target": "cortex-m4"}, "target: expected one that this CPU can run"),
        ("a.toml", {"threads": 0}, "threads: expected a number of threads"),
        ("a.onnx", {"dims": {"batch": "4"}}, "dims: expected integers by name"),
        ("a.onnx", {"storage": "int8"}, "storage: expected one of f32, f16, bf16"),
    ],
)
def test_compile_error_names_the_invalid_argument(source, options, message):
    with pytest.raises(km.Error, match=message):
        km.compile(source, **options)


def read_manual_page(name):
    return (Path(__file__).parents[2] / "docs" / name).read_text()


def test_manual_documents_every_export():
    assert [
        name
        for name in km.__all__
        if name.removeprefix("ref_") not in read_manual_page("python.md")
    ] == []


@pytest.mark.parametrize("name", ["python.md", "operators.md"])
def test_manual_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    original, namespace = km.get_num_threads(), {}
    examples = re.findall(r"```python\n(.*?)```", read_manual_page(name), re.DOTALL)
    assert examples
    for example in examples:
        exec(example, namespace)
    km.set_num_threads(original)
