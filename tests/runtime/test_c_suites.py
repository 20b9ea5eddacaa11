"""Builds tests/c against newly generated libraries, and runs it with and without sanitizers."""

import re
from functools import cache

import numpy as np
import pytest

from kernelmill.codegen.weights import WeightStorage
from kernelmill.frontends import spec
from kernelmill.ir.layouts import from_storage
from kernelmill.ir.problem import SIGNATURES
from kernelmill.toolchain.platforms import HOST_ARCHITECTURE
from support import fuzzing, kernel_runner
from support.libraries import (
    ROOT,
    build_cmake,
    configure_cmake,
    create_model_problem,
    generate_library,
    lower_problems,
    run_command,
)

TARGETS = ("native", "portable")
ALL_TARGETS = ("avx512", "avx2", "portable") if HOST_ARCHITECTURE == "x86_64" else TARGETS
BATCH_SIZE = 3  # As in check_kernels.c.
KERNEL_LIBRARIES = ("operators", "fixture", "arrays")
SUITES = (
    "plan",
    "run",
    "models",
    "float_mode",
    "pool",
    *(f"kernels_{name}" for name in KERNEL_LIBRARIES),
)
FUZZERS = ("fuzz_descriptors", "fuzz_weights")
CONFIGURATIONS = {
    "plain": ("gcc", ""),
    "address": ("clang", "-fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all"),
    "thread": ("clang", "-fsanitize=thread"),
}
# Older sanitizers cannot map their shadow memory under maximum address space randomization.
SANITIZER_PREFIX = ("setarch", "-R", "env", "KM_SANITIZED=1")


@pytest.fixture(scope="module")
def libraries():
    model_programs = lower_problems([create_model_problem(5), create_model_problem(9)])
    return {
        "operators": lower_problems(
            spec.load(ROOT / "generated/operators.toml").problems, ALL_TARGETS
        ),
        "fixture": lower_problems(spec.load(ROOT / "tests/c/fixture.toml").problems, TARGETS),
        **dict.fromkeys(("arrays", "linked", "mapped"), model_programs),
    }


@pytest.fixture(scope="module")
def build_program(libraries, tmp_path_factory):
    """A function that builds the program `name` in a configuration and returns its path."""
    directory = tmp_path_factory.mktemp("suites")
    storage = {"linked": WeightStorage.LINKED, "mapped": WeightStorage.FILE}
    for name, programs in libraries.items():
        generate_library(
            directory / "libraries" / name, name, programs, storage.get(name, WeightStorage.ARRAYS)
        )

    @cache
    def configure_build(configuration):
        compiler, flags = CONFIGURATIONS[configuration]
        variables = {"CMAKE_C_COMPILER": compiler, "CMAKE_C_FLAGS": flags}
        configure_cmake(
            ROOT / "tests/c",
            directory / configuration,
            LIBRARIES=directory / "libraries",
            **variables,
        )
        return directory / configuration

    @cache
    def build_target(configuration, name):
        build_cmake(configure_build(configuration), name)
        return configure_build(configuration) / name

    return build_target


def assert_passes(*command, **environment):
    assert re.search(r"100%: Checks: [1-9]", run_command(*command, env=environment))


@pytest.mark.parametrize("suite", SUITES)
def test_suite(build_program, suite):
    assert_passes(build_program("plain", f"check_{suite}"))


@pytest.mark.parametrize("suite", SUITES)
def test_suite_under_address_and_undefined_behaviour_sanitizers(build_program, suite):
    assert_passes(*SANITIZER_PREFIX, build_program("address", f"check_{suite}"), CK_FORK="no")


def test_concurrent_runs_under_thread_sanitizer(build_program):
    assert_passes(*SANITIZER_PREFIX, build_program("thread", "check_pool"), CK_FORK="no")


def assert_accurate(program, path):
    with path.open("rb") as file:
        types = [value.type.with_batch(BATCH_SIZE) for value in program.problem.tensors if value]
        arrays = [from_storage(np.frombuffer(file.read(t.nbytes), t.dtype.numpy), t) for t in types]
    arrays_by_value = dict(zip(filter(None, program.problem.tensors), arrays, strict=True))
    graph = program.problem.graph
    inputs, outputs = (
        [arrays_by_value[v] for v in values] for values in (graph.inputs, graph.outputs)
    )
    kernel_runner.assert_accurate(program.problem, inputs, outputs)


@pytest.mark.parametrize("name", KERNEL_LIBRARIES)
def test_every_specialization_matches_reference(build_program, libraries, name, tmp_path):
    assert_passes(
        build_program("plain", f"check_kernels_{name}"), KM_RESULTS=tmp_path, CK_FORK="no"
    )
    for index, program in enumerate(libraries[name]):
        if program.target.is_runnable_on_host:
            assert_accurate(program, tmp_path / f"{index}.bin")


def test_suites_cover_every_operator(libraries):
    assert {program.problem.operator for program in libraries["operators"]} == set(SIGNATURES)


@pytest.mark.skipif(HOST_ARCHITECTURE != "x86_64", reason="emulates other x86 processors")
@pytest.mark.parametrize(
    ("cpu", "expected_targets"),
    [
        ("Nehalem", ["portable"]),
        ("SandyBridge", ["portable"]),  # AVX, but not AVX2
        ("Haswell,-xsave", ["portable"]),  # As under an OS that does not save the AVX registers.
        ("Haswell,-fma", ["portable"]),
        ("Haswell,-f16c", ["portable"]),
        ("Haswell", ["portable", "avx2"]),
    ],
)
def test_emulated_cpu_runs_only_supported_targets(
    build_program, libraries, cpu, expected_targets, tmp_path
):
    suite = build_program("plain", "check_kernels_operators")
    assert_passes("qemu-x86_64", "-cpu", cpu, suite, KM_RESULTS=tmp_path, CK_FORK="no")
    for index, program in enumerate(libraries["operators"]):
        assert (tmp_path / f"{index}.bin").exists() == (program.target.name in expected_targets)
        if program.target.name in expected_targets:
            assert_accurate(program, tmp_path / f"{index}.bin")


def run_fuzzer(build_program, fuzzer, corpus_directory, *limits):
    """Returns the run count. The corpus stays in `corpus_directory` for the next call."""
    log = run_command(
        *SANITIZER_PREFIX,
        build_program("address", fuzzer),
        "-max_len=96",
        *limits,
        ".",
        cwd=corpus_directory,
    )
    return int(re.search(r"Done (\d+) runs", log)[1])


@pytest.mark.parametrize("fuzzer", FUZZERS)
def test_fuzzer_finds_no_failure(build_program, fuzzer, tmp_path):
    assert run_fuzzer(build_program, fuzzer, tmp_path, "-seed=1", "-runs=10000") >= 10000


@pytest.mark.long
@pytest.mark.parametrize("fuzzer", FUZZERS)
def test_fuzzer_finds_no_failure_in_long_run(build_program, fuzzer, tmp_path):
    build_program("address", fuzzer)
    run_counts = [
        run_fuzzer(build_program, fuzzer, tmp_path, f"-seed={seed}", "-max_total_time=30")
        for seed in fuzzing.generate_seeds()
    ]
    print(f"{sum(run_counts)} runs")
    assert all(run_counts)
