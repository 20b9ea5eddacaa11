"""`algorithm=` and `--algorithm`."""

import numpy as np
import pytest

import kernelmill as km
from kernelmill import project
from kernelmill.frontends import spec
from kernelmill.kernels.convolution import ALGORITHM_NAMES
from kernelmill.options import Options
from kernelmill.targets.target import TARGETS
from kernelmill.transforms.pipeline import lower_problem, prepare_program
from support import kernel_runner, models
from support.command import run_cli
from support.tensors import assert_within_bound, create_conv_case, create_random_tensor

AVX2 = TARGETS["avx2"]
MODEL = """(float[1, 32, 24, 24] x) => (float[1, 32, 46, 46] y) {
    a = Conv(x, w3)
    b = Conv(a, w1)
    y = ConvTranspose <strides = [2, 2]> (b, w4)
}"""
WEIGHTS = {f"w{size}": (32, 32, size, size) for size in (1, 3, 4)}
SPEC = """
[[kernel]]
operator = "conv2d"
input = [1, 16, 12, 12]
weight = [16, 16, 3, 3]
algorithm = "winograd"

[[kernel]]
operator = "mhc_sinkhorn"
h_res = [1, 4, 4]
"""


@pytest.fixture
def model_path(tmp_path):
    path = tmp_path / "net.onnx"
    path.write_bytes(models.parse_model(MODEL, **WEIGHTS).SerializeToString())
    return path


@pytest.fixture
def spec_path(tmp_path):
    path = tmp_path / "spec.toml"
    path.write_text(SPEC)
    return path


@pytest.mark.parametrize(("algorithm", "winograd_count"), [("direct", 0), ("winograd", 1 + 4)])
def test_algorithm_applies_to_each_layer_that_it_supports(algorithm, winograd_count):
    problem, options = models.parse_problem(MODEL, **WEIGHTS), Options(algorithm=algorithm)
    program = lower_problem(problem, kernel_runner.HOST_TARGETS[1], options)
    templates = [step.kernel.template for step in program.run]
    assert sum("winograd" in template for template in templates) == winograd_count
    kernel_runner.check_library(kernel_runner.Library([program]))


def test_algorithm_names_cover_the_candidates():
    layers = prepare_program(models.parse_problem(MODEL, **WEIGHTS), AVX2, Options()).layers[:2]
    names = [candidate.schedule.algorithm for layer in layers for candidate in layer.candidates]
    assert names and set(names) <= set(ALGORITHM_NAMES)


def test_option_overrides_only_the_convolutions_of_a_spec(spec_path):
    programs = project.load_project(spec_path, [AVX2], Options(algorithm="direct")).programs
    assert [p.run[-1].schedule.algorithm for p in programs] == ["direct", "mhc_sinkhorn"]


def test_compile_caches_each_algorithm_separately(spec_path):
    for algorithm in (None, "direct"):
        kernel = km.compile(spec_path, algorithm=algorithm)._kernels[0]
        assert kernel.algorithms.startswith(algorithm or "winograd")


@pytest.mark.parametrize("command", ["generate", "build", "verify", "bench", "tune", "report"])
def test_command_rejects_an_unknown_algorithm(command, spec_path, tmp_path):
    output = ["-o", tmp_path / "out.html"] * (command in ("generate", "build", "report"))
    message = run_cli(command, spec_path, *output, "--algorithm", "fft", status=1).err
    assert "algorithm: expected one" in message and "direct" in message and "'fft'" in message


@pytest.mark.parametrize(
    ("algorithm", "expected"),
    [
        ("fft", "one of depthwise, direct"),
        ("winograd 99x99", "one that serves"),
        ("", "None"),
        (3, "None"),
    ],
)
def test_compile_rejects_an_unknown_algorithm(algorithm, expected, model_path):
    with pytest.raises(km.Error, match=f"algorithm: expected {expected}"):
        km.compile(model_path, algorithm=algorithm)


def test_functions_use_and_record_the_algorithm(tmp_path):
    x, weight, bias, expected = create_conv_case()
    with km.record(tmp_path / "spec.toml"):
        assert_within_bound(km.conv2d(x, weight, bias, padding=1, algorithm="direct"), expected)
    assert [p.algorithm for p in spec.load(tmp_path / "spec.toml").problems] == ["direct"]
    np.testing.assert_allclose(km.ref_conv2d(x, weight, bias, 1, 1, algorithm="direct"), expected)


@pytest.mark.parametrize(
    ("function", "rank", "arguments"),
    [
        (km.conv2d, 4, ()),
        (km.conv2d_nhwc, 4, ()),
        (km.conv3d, 5, ()),
        (km.conv3d_custom, 5, (1, 0, 1)),
    ],
)
def test_function_rejects_an_unsupported_algorithm(function, rank, arguments):
    x = create_random_tensor(*[1] * rank)
    with pytest.raises(km.Error, match=r"algorithm: expected one that serves .*direct.*'winograd'"):
        function(x, x, *arguments, algorithm="winograd")
    with pytest.raises(km.Error, match=r"algorithm: expected one that serves .*'fft'"):
        km.prepare(function, x, *arguments, algorithm="fft")(x)
