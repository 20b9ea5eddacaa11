"""The files of a generated library."""

import os
import re
import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path

import pytest

from kernelmill import Error, output
from kernelmill.codegen import weights
from kernelmill.codegen.library import ABI_VERSION, generate_library_files, library_name
from kernelmill.frontends import spec
from kernelmill.ir.problem import CHOICES, MODEL, SIGNATURES
from kernelmill.ir.tensor import DType, Layout
from kernelmill.resources import RUNTIME_DIRECTORY
from kernelmill.targets.target import TARGETS
from support.graphs import GraphBuilder
from support.libraries import (
    ROOT,
    build_cmake,
    configure_cmake,
    create_model_problem,
    generate_library,
    lower_problems,
    run_command,
)

HEADERS = "".join(
    path.read_text() for path in sorted(RUNTIME_DIRECTORY.glob("include/kernelmill/*.h"))
)


@pytest.mark.parametrize(
    ("name", "enumerators"),
    [
        ("operator", [*SIGNATURES, MODEL]),
        ("dtype", [dtype.name for dtype in DType]),
        ("layout", [layout.name for layout in Layout]),
        *CHOICES.items(),
    ],
)
def test_c_enums_match_python(name, enumerators):
    members = re.search(rf"enum km_{name} {{(.*?)}}", HEADERS, re.S)[1]
    assert re.findall(r"KM_(\w+)", members) == [enumerator.upper() for enumerator in enumerators]


@pytest.mark.parametrize("operator", SIGNATURES)
def test_c_signatures_match_python(operator):
    signature = SIGNATURES[operator]
    tensors = [name.removesuffix("?") for name in signature.inputs + signature.outputs]
    for function in (f"km_{operator}", f"km_{operator}_plan"):
        parameters, body = re.search(rf"{function}\((.*?)\) {{(.*?)\n}}", HEADERS, re.S).groups()
        assert re.findall(r"km_tensor \*(\w+)", parameters) == tensors
        assert re.findall(r"\w+", re.search(r"{(.*?)}", body, re.S)[1]) == tensors
        assert re.search(rf"KM_{operator.upper()},\s+tensors,\s+(data,\s+)?{len(tensors)},", body)
    name = operator.replace("affine_sample", "grid_sample")
    fields = re.search(rf"struct km_{name}_attributes {{(.*?)}}", HEADERS, re.S)
    field_names = re.findall(r"(?:int32_t|float) (\w+)", fields[1]) if fields else []
    assert tuple(field_names) == signature.attributes


def test_abi_version_matches_header():
    assert f"#define KM_ABI_VERSION {ABI_VERSION}\n" in HEADERS


@pytest.mark.parametrize(
    ("text", "name"),
    [("My Net-2", "my_net_2"), ("3d", "n3d"), ("math", "math_kernels"), ("all", "all_kernels")],
)
def test_library_name_is_sanitized(text, name):
    assert library_name(text) == name


def test_generated_files_and_macros_have_library_prefix():
    files = generate_library_files(
        "lib", lower_problems([create_model_problem(5)]), weights.WeightStorage.LINKED
    )
    generated_paths = [
        path for path in files if not path.startswith("runtime/") and path != "CMakeLists.txt"
    ]
    assert all(path.rpartition("/")[2].startswith("lib") for path in generated_paths)
    macros = re.findall(r"#define (\w+)", files["include/lib.h"])
    assert {"LIB_ARENA_BYTES", "LIB_STACK_BYTES"} < set(macros)
    assert all(macro.startswith("LIB_") for macro in macros)


def test_specializations_share_their_weights():
    single = weights.collect_constants(lower_problems([create_model_problem(16)]))
    assert (
        weights.collect_constants(
            lower_problems([create_model_problem(16), create_model_problem(16)])
        ).nbytes
        == single.nbytes
    )
    distinct = weights.collect_constants(
        lower_problems([create_model_problem(16), create_model_problem(16, seed=1)])
    )
    assert distinct.nbytes - single.nbytes == single.nbytes - weights.HEADER_BYTES > 0


def test_weights_change_weight_file_header():
    images = [
        generate_library_files(
            "w", lower_problems([create_model_problem(5, seed)]), weights.WeightStorage.FILE
        )["weights/w.weights"]
        for seed in (0, 1)
    ]
    assert images[0][0] != images[1][0]


def test_large_weights_are_written_without_copy(tmp_path):
    builder = GraphBuilder()
    size = 2**23
    programs = lower_problems(
        [builder.problem(builder("add", builder.input((size,)), builder.constant(size)))]
    )
    generate_library_files("warm", lower_problems([create_model_problem(5)]))
    tracemalloc.start()
    try:
        generate_library(tmp_path, "big", programs)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (tmp_path / "weights/big.weights").stat().st_size == weights.HEADER_BYTES + 4 * size
    assert (tmp_path / "src/big_weights.c").stat().st_size < 2000
    assert peak_bytes < size


def test_size_beyond_32_bit_address_space_is_rejected():
    builder = GraphBuilder()
    (program,) = lower_problems([builder.problem(builder("relu", builder.input((2**15, 2**14))))])
    with pytest.raises(Error, match="at most 2147483647 bytes on cortex-m4, got 2147483648"):
        generate_library_files("big", [replace(program, target=TARGETS["cortex-m4"])])


def test_weights_over_link_limit_are_rejected(monkeypatch):
    monkeypatch.setattr("kernelmill.codegen.library.MAX_LINKED_BYTES", 100)
    with pytest.raises(Error, match="weights: expected file"):
        generate_library_files("big", lower_problems([create_model_problem(5)]))


def test_weight_file_is_rejected_for_operators_that_pack():
    programs = lower_problems(spec.load(ROOT / "tests/c/fixture.toml").problems)
    with pytest.raises(Error, match="weights: expected arrays or linked"):
        generate_library_files("fixture", programs, weights.WeightStorage.FILE)


def test_the_committed_library_is_current(tmp_path):
    """Also checks reproducibility: another process generated the committed library."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    run_command(ROOT / "scripts/regenerate", tmp_path, env={"PATH": path})

    def compute_digests(directory):
        paths = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
        compared_paths = (
            path for path in paths if path.parts[0] not in ("runtime", output.MANIFEST)
        )
        return {
            path: output.compute_digest((directory / path).read_bytes()) for path in compared_paths
        }

    assert compute_digests(ROOT / "generated/operators") == compute_digests(tmp_path), (
        "run scripts/regenerate"
    )


@pytest.mark.long
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_the_committed_library_builds_without_warnings(tmp_path, compiler):
    flags = "-Wall -Wextra -Werror"
    configure_cmake(ROOT / "generated", tmp_path, CMAKE_C_COMPILER=compiler, CMAKE_C_FLAGS=flags)
    build_cmake(tmp_path)
    assert (tmp_path / "operators/liboperators.a").exists()
