"""`verify` on structured inputs and on the user's own."""

import re

import numpy as np
import pytest

from kernelmill import project
from kernelmill.execution import harness
from kernelmill.execution.input_files import load_input_files
from kernelmill.execution.sensitivity import is_explained_by_rounding
from kernelmill.input_patterns import create_input
from kernelmill.ir.tensor import DType
from support import models
from support.command import run_cli

SPEC = """
[[kernel]]
operator = "conv2d"
input = ["N", 2, 16, 12]
weight = [3, 2, 3, 3]
layout = "NHWC"
algorithm = "direct"
"""
ARRAYS = {"input": np.ones((2, 16, 12, 2), np.float32), "weight": np.ones((3, 3, 3, 2), np.float32)}
IMAGE_MODEL = "(float[1, 3, 20, 20] x) => (float[1, 4, 18, 18] y) {{ {} }}"


@pytest.fixture
def spec_path(tmp_path):
    path = tmp_path / "spec.toml"
    path.write_text(SPEC)
    return path


def append_statement(statement, monkeypatch):
    """Inserts the C `statement` after the kernel, with the input as `x` and the output as `y`."""

    def create_files(*arguments, library_files=harness.generate_library_files):
        files = library_files(*arguments)
        (name,) = (name for name in files if name.endswith("_programs.c"))
        body, _, rest = files[name].rpartition("}")
        declarations = "const float *x = call->tensors[0]; float *y = call->tensors[4]; (void)x;"
        return files | {name: f"{body} {declarations} {statement} }}{rest}"}

    monkeypatch.setattr(harness, "generate_library_files", create_files)


def test_error_in_a_zero_window_fails_on_the_structured_input(spec_path, monkeypatch):
    append_statement("y[0] += 1e-9f;", monkeypatch)
    result = run_cli("verify", spec_path, "-t", "portable", status=1)
    assert "N=3: input 'zero outside a sphere': outside the locality bound" in result.err
    assert "2 of 3 passed" in result.out


def test_failure_names_the_input_file(spec_path, tmp_path, monkeypatch):
    append_statement("if (x[1] == 7) y[0] = 0;", monkeypatch)
    good, bad = tmp_path / "good.npz", tmp_path / "bad.npz"
    with_nan, trigger = ARRAYS["input"].astype(">f4"), np.asfortranarray(ARRAYS["input"])
    with_nan[1, 5, 5, 0], trigger[0, 0, 0, 1] = np.nan, 7
    np.savez_compressed(good, **ARRAYS | {"input": with_nan})
    np.savez(bad, **ARRAYS | {"input": trigger})
    files = ["--input", good, "--input", bad]
    result = run_cli("verify", spec_path, "-t", "portable", "--batch", 1, *files, status=1)
    assert re.search(r"^ok .*N=2 .*good\.npz", result.out, re.M)
    assert "bad.npz': outside the" in result.err and "2 of 3 passed" in result.out


def test_file_is_assigned_to_the_specializations_that_it_matches(spec_path, tmp_path):
    spec_path.write_text(SPEC + 'dtype = ["f32", "f16", "bf16"]')
    np.savez(tmp_path / "a.npz", **{k: x.astype(DType.BF16.numpy) for k, x in ARRAYS.items()})
    f32, f16, (bf16,) = load_input_files(
        [tmp_path / "a.npz"], project.read_source(spec_path)[1]
    ).values()
    assert f32 == f16 == []
    assert [(x.shape, x.max()) for x in bf16.arrays.values()] == [
        ((2, 2, 16, 12), 1),
        ((3, 2, 3, 3), 1),
    ]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (
            {"x": np.ones(1)},
            "array names: expected ['input', 'weight'], got ['input', 'weight', 'x']",
        ),
        ({"input": np.ones((2, 16, 12, 2))}, "input: expected dtype float32, got float64"),
        ({"input": np.float32(1)}, "input: expected shape [1, 16, 12, 2], got []"),
        ({"input": ARRAYS["input"][:0]}, "input: expected shape [1, 16, 12, 2], got [0, 16"),
        ({"weight": ARRAYS["weight"][1:]}, "weight: expected shape [3, 3, 3, 2], got [2, 3, 3, 2]"),
        ({"input": np.array([{}])}, "cannot read it as an .npz file of numeric arrays: Object"),
    ],
)
def test_mismatch_error_names_the_array(arrays, message, spec_path, tmp_path):
    np.savez(tmp_path / "a.npz", **ARRAYS | arrays)
    result = run_cli("verify", spec_path, "--input", tmp_path / "a.npz", status=1)
    assert f"a.npz: {message}" in result.err


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "corrupt",
    [
        None,
        lambda data: b"",
        lambda data: data[:-30],
        lambda data: data[:90] + bytes(40) + data[130:],
    ],
)
def test_read_error_names_the_missing_or_corrupt_file(corrupt, save, spec_path, tmp_path):
    path = tmp_path / "a.npz"
    if corrupt:
        save(path, **ARRAYS)
        path.write_bytes(corrupt(path.read_bytes()))
    assert "a.npz: cannot read" in run_cli("verify", spec_path, "--input", path, status=1).err


def test_model_that_overflows_skips_patterns_but_not_input_files(tmp_path):
    source, path = tmp_path / "net.onnx", tmp_path / "large.npz"
    text = "(float[1, 40] x) => (float[1, 40] y) { h = Mul(x, s)\n e = Exp(h)\n y = Log(e) }"
    source.write_bytes(models.parse_model(text, s=np.float32([0.5])).SerializeToString())
    np.savez(path, x=np.full((1, 40), 1000, np.float32))
    result = run_cli("verify", source, "--input", path, status=1)
    assert re.search(r"not compared on .*'offset 1000'", result.out)
    assert "1 of 2 passed" in result.out and "large.npz': outside the accuracy" in result.err


@pytest.mark.parametrize(
    ("nodes", "pattern", "storage", "l2_error", "expected"),
    [
        ("c = Conv(x, w)\n y = Sin(c)", "offset 1000", None, 3e-4, True),
        ("c = Conv(x, w)\n y = Sin(c)", "offset 1000", None, 0.1, False),
        ("c = Conv(x, w)\n y = Mul(c, c)", "offset 1000", DType.F16, np.inf, True),
        ("c = Conv(x, w)\n y = Mul(c, c)", "offset 1000", None, np.inf, False),
        ("c = Conv(x, w)\n y = Tanh(c)", "zero outside a sphere", None, 1e-4, False),
    ],
)
def test_rounding_explains_only_amplification_and_overflow(
    nodes, pattern, storage, l2_error, expected
):
    graph = models.parse_problem(IMAGE_MODEL.format(nodes), w=(4, 3, 3, 3)).graph
    inputs = [create_input(pattern, graph.inputs[0].type, 0)]
    assert is_explained_by_rounding(graph, inputs, storage, [l2_error]) == expected
