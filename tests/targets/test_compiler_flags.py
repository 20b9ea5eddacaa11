"""A project's compiler flags preserve the results and the stack bound, or are rejected."""

import re
import sys

import numpy as np
import pytest

from kernelmill import output
from kernelmill.codegen.library import generate_library_files
from kernelmill.execution import harness, verify
from kernelmill.frontends import spec
from kernelmill.ir.layouts import from_storage
from kernelmill.resources import RUNTIME_DIRECTORY
from kernelmill.targets.host_cpu import get_architecture
from kernelmill.targets.target import TARGETS
from kernelmill.toolchain import MissingToolError, build_shared_library
from kernelmill.transforms.pipeline import lower_problem
from support import kernel_runner, models
from support.command import run_cli
from support.libraries import create_model_problem, lower_problems, run_command

pytestmark = pytest.mark.skipif(get_architecture() != "x86_64", reason="passes x86 flags")

OPERATORS = """
[[kernel]]
operator = "conv2d"
layout = "NHWC"
input = [1, 16, 8, 8]
weight = [16, 16, 3, 3]
activation = "relu"
algorithm = "winograd"

[[kernel]]
operator = "group_norm"
input = [1, 4, 5, 7]
groups = 2
activation = "silu"
"""
FUNCTIONS = """
    (float[4, 10] x, float[4, 10] tiny) => (float[4, 10] a, float[4, 10] b, float[4, 10] c,
                                            float[4, 10] d, float[4, 10] e, float[4, 10] f) {
        a = Sigmoid(x)
        b = Exp(x)
        c = Tanh(x)
        d = Softmax(x)
        e = Div(tiny, x)
        f = Sin(x)
    }
"""
# Replaces the flags from kernelmill's CMake files with $FLAGS, as in a custom build.
LAUNCHER = """#!/bin/sh
for argument; do
    shift
    case $argument in
        -O2 | -Os | -fno-fast-math | -ffp-contract=on) ;;
        *) set -- "$@" "$argument" ;;
    esac
done
exec "$@" $FLAGS
"""
ASSOCIATIVE = "-O2 -fassociative-math -fno-signed-zeros -fno-trapping-math"
UNSAFE = "-O3 -ffast-math -fno-finite-math-only"
CASES = [
    ("avx2", "gcc", "-Ofast -flto -masm=intel"),
    ("avx2", "gcc", "-O0"),
    ("portable", "gcc", "-O2 -ffinite-math-only"),
    ("avx2", "clang", f"{UNSAFE} -masm=intel"),
    ("portable", "clang-19", UNSAFE),
    ("portable", "clang", "-O0"),
    ("neon", "gcc", "-O2 -ffast-math"),
    ("cortex-m4", "gcc", "-O0 -ffast-math"),
]
COMMON_FLAGS = ("-O1", "-Os", "-O2 -freciprocal-math", ASSOCIATIVE, UNSAFE)
GCC_FLAGS = ("-O0", "-Og", "-Ofast", "-Ofast -flto", "-O2 -ffinite-math-only")
LONG_CASES = [
    *((name, "gcc", f) for name in TARGETS if name != "rvv" for f in COMMON_FLAGS + GCC_FLAGS),
    *(
        (name, compiler, flags)
        for name in ("avx2", "portable")
        for compiler in ("clang", "clang-19")
        for flags in COMMON_FLAGS
    ),
    *((name, "clang", f"{UNSAFE} -flto") for name in ("avx2", "portable")),
    *(("rvv", "clang-19", flags) for flags in COMMON_FLAGS),
]


@pytest.fixture(scope="module")
def cases():
    """Problems, each with inputs on which fast math or flush-to-zero gives a wrong result."""
    problems = (*spec.parse(OPERATORS).problems, models.parse_problem(FUNCTIONS, 21))
    conv_inputs, norm_inputs, function_inputs = inputs = [
        *map(kernel_runner.create_random_inputs, problems)
    ]
    conv_inputs[0][0, 3, 2, 2] = np.nan
    norm_inputs[0] += 1e4
    function_inputs[0][0, :3] = np.nan, np.inf, -np.inf
    function_inputs[0][1, 0] = -np.inf
    function_inputs[1] *= np.float32(1e-38)
    return list(zip(problems, inputs, strict=True))


def read_outputs(problem, tensor_bytes):
    arrays, offset = {}, 0
    for value in filter(None, problem.tensors):
        stored = tensor_bytes[offset : offset + value.type.nbytes].view(value.type.dtype.numpy)
        arrays[value] = from_storage(stored, value.type)
        offset += value.type.nbytes
    return [arrays[value] for value in problem.graph.outputs]


@pytest.mark.parametrize(
    ("target_name", "compiler", "flags"),
    [*CASES, *(pytest.param(*case, marks=pytest.mark.long) for case in LONG_CASES)],
)
def test_results_and_stack_bound_hold(cases, target_name, compiler, flags, tmp_path, monkeypatch):
    launcher = tmp_path / "launcher"
    launcher.write_text(LAUNCHER)
    launcher.chmod(0o755)
    monkeypatch.setenv("CMAKE_C_COMPILER_LAUNCHER", str(launcher))
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("FLAGS", f"{flags} -Wall -Wextra -Werror")
    monkeypatch.setenv("LDFLAGS", f"{flags} -ffast-math")  # Sets flush-to-zero at startup.
    try:
        environment = verify.get_execution_environment(TARGETS[target_name])
    except MissingToolError as error:
        pytest.skip(str(error))
    programs = [lower_problem(problem, environment.target) for problem, _ in cases]
    with harness.build_harness(programs, environment.platform) as test_harness:
        for index, (problem, arrays) in enumerate(cases):
            if target_name == "cortex-m55" and index == 2:  # Helium always flushes denormals
                arrays = [arrays[0], arrays[1] * np.float32(1e30)]
            inputs = dict(zip(problem.graph.inputs, arrays, strict=True))
            counters = test_harness.run(harness.Mode.VERIFY, index, inputs)
            kernel_runner.assert_accurate(
                problem, arrays, read_outputs(problem, test_harness.read_tensor_bytes())
            )
            assert 100 < counters["stack"][0][0] <= environment.target.stack_bytes


@pytest.mark.parametrize("compiler", ["clang", "clang-19"])
@pytest.mark.parametrize("flag", ["-Ofast", "-ffast-math", "-ffinite-math-only", "-O0"])
def test_clang_error_names_unsupported_flag(compiler, flag):
    header = RUNTIME_DIRECTORY / "include/kernelmill/simd/avx2.h"
    flags = "-O2", flag, *TARGETS["avx2"].flags, f"-I{RUNTIME_DIRECTORY / 'include'}"
    diagnostics = run_command(compiler, "-fsyntax-only", *flags, header, check=False)
    assert re.search(rf'error: ".*{flag}', diagnostics)


@pytest.mark.parametrize("compiler", ["gcc -Ofast -funsafe-math-optimizations", "clang -Ofast"])
def test_loading_a_library_keeps_the_floating_point_mode(compiler, tmp_path, monkeypatch):
    files = generate_library_files("net", lower_problems([create_model_problem(5)]))
    output.write_files(
        tmp_path,
        {
            path: content
            for path, content in files.items()
            if "kernels0" in path or path.endswith(".h")
        },
    )
    monkeypatch.setenv("CC", compiler)
    script = "import ctypes, sys; ctypes.CDLL(sys.argv[1]); print(sys.float_info.min / 4 > 0)"
    assert run_command(sys.executable, "-c", script, build_shared_library(tmp_path)) == "True\n"


@pytest.mark.parametrize(("compiler", "target_name"), [("gcc", "cortex-m4"), ("clang", "portable")])
def test_build_reports_unknown_sizes_with_lto(compiler, target_name, tmp_path, monkeypatch):
    source = tmp_path / "grid.toml"
    source.write_text('[[kernel]]\noperator = "affine_grid"\nsize = [1, 1, 4, 4]')
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("CFLAGS", "-flto")
    table = run_cli("build", source, "-o", tmp_path / "grid", "-t", target_name).out
    assert len(re.findall(r"(\.a|total) +unknown +unknown\n", table)) == 3
    assert re.search(r"stack +0 +[1-9]", table)
