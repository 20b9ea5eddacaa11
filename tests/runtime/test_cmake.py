"""Generated libraries in CMake projects, with the examples of docs/c-api.md and docs/cmake.md."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from kernelmill import project
from kernelmill.codegen.weights import WeightStorage
from kernelmill.frontends import spec
from kernelmill.resources import RUNTIME_DIRECTORY
from support.libraries import (
    ROOT,
    build_cmake,
    configure_cmake,
    create_model_problem,
    generate_library,
    lower_problems,
    run_command,
)

NON_ASCII_NAME = "a b ядро 核"
WARNING_FLAGS = "-Wall -Wextra -Wpedantic -Werror"


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


(LAYERS_SPEC,) = read_code_blocks("c-api.md", "toml")
LAYERS_MAIN, NET_MAIN = read_code_blocks("c-api.md", "c")
(HELPER_PROJECT,) = read_code_blocks("cmake.md", "cmake")

UNUSED_ENTRY = r"""
[[kernel]]
name = "*/ #error \"??/\n ${X} ядро"
operator = "affine_grid"
size = [1, 1, 2, 2]
"""

# Valid as C and as C++. Each model must run its own code, with its own weights.
TWO_MODELS_MAIN = r"""
#include "net.h"
#include "other.h"
#include "layers.h"
#include "kernelmill/pool.h"
#include <stdio.h>
#include <string.h>

static char arena[NET_ARENA_BYTES + OTHER_ARENA_BYTES];
static float x[NET_IN_X_ELEMENTS], y[NET_OUT_Y_ELEMENTS];

int main(void) {
    km_context context;
    memset(&context, 0, sizeof context);
    context.workspace = arena;
    context.workspace_bytes = sizeof arena;
    int failed = net_run(x, y, &context, NULL);
    printf("%.2f ", y[0]);
    failed |= other_run(x, y, &context, NULL);
    printf("%.2f %s\n", y[0], layers_only_stem.specializations[0]->name);
    return failed;
}
"""
TWO_MODELS_OUTPUT = "1.50 2.50 stem\n"


def write_project(directory, library_commands):
    """Writes a project of C and C++ executables, after the CMake lines `library_commands`."""
    directory.mkdir(exist_ok=True)
    sources = {
        "both.c": TWO_MODELS_MAIN,
        "both_cxx.cpp": TWO_MODELS_MAIN,
        "model.c": NET_MAIN,
        "stem.c": LAYERS_MAIN,
    }
    lines = ["cmake_minimum_required(VERSION 3.18)", "project(app C CXX)", *library_commands]
    for name, text in sources.items():
        (directory / name).write_text(text)
        program = Path(name).stem
        lines += [
            f"add_executable({program} {name})",
            f"target_link_libraries({program} net::net other::other layers::layers)",
        ]
    (directory / "CMakeLists.txt").write_text("\n".join(lines))


def lower_add_model(path, offset):
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]> '
        "g (float[20] x) => (float[20] y) { y = Add(x, c) }"
    )
    constant = np.arange(20, dtype=np.float32) + offset
    model.graph.initializer.append(onnx.numpy_helper.from_array(constant, "c"))
    onnx.save(model, path)
    return lower_problems(project.read_source(path)[1])


@pytest.fixture(scope="module")
def app_directory(tmp_path_factory):
    """The directory of a project built by clang with -ffast-math."""
    directory = tmp_path_factory.mktemp("cmake") / NON_ASCII_NAME
    names = ("net", "other", "layers")
    write_project(directory, [f"add_subdirectory({name})" for name in names])
    generate_library(
        directory / "net", "net", lower_add_model(directory / "net.onnx", 1.5), WeightStorage.LINKED
    )
    generate_library(directory / "other", "other", lower_add_model(directory / "other.onnx", 2.5))
    generate_library(
        directory / "layers",
        "layers",
        lower_problems(spec.parse(LAYERS_SPEC + UNUSED_ENTRY).problems),
    )
    configure_cmake(
        directory,
        directory / "build",
        CMAKE_C_COMPILER="clang",
        CMAKE_C_FLAGS=f"{WARNING_FLAGS} -ffast-math",
        CMAKE_CXX_FLAGS=WARNING_FLAGS,
        CMAKE_EXPORT_COMPILE_COMMANDS="ON",
    )
    build_cmake(directory / "build")
    return directory


@pytest.fixture(scope="module")
def prefix(app_directory):
    """An install prefix that was moved after installation."""
    run_command("cmake", "--install", app_directory / "build", "--prefix", app_directory / "first")
    return (app_directory / "first").rename(app_directory / "prefix")


def assert_programs_work(directory):
    assert (
        run_command(directory / "both") == run_command(directory / "both_cxx") == TWO_MODELS_OUTPUT
    )
    assert run_command(directory / "model") == "1.50\n"
    assert run_command(directory / "stem") == "6.00\n"


def test_libraries_in_one_executable_share_runtime(app_directory):
    assert_programs_work(app_directory / "build")
    assert len(list(app_directory.glob("build/**/libkernelmill_runtime.a"))) == 1


def test_kernel_flags_override_project_fast_math(app_directory):
    commands = re.findall(
        r'"command".*kernels0.c', (app_directory / "build/compile_commands.json").read_text()
    )
    assert len(commands) == 3
    assert all(re.search(r"-ffast-math.*-O2 -fno-fast-math", command) for command in commands)


def test_every_symbol_has_library_prefix(app_directory):
    for archive in app_directory.glob("build/**/lib*.a"):
        name = archive.stem.removeprefix("lib").replace("kernelmill_runtime", "km")
        symbols = re.findall(
            r"^\w+ [A-Z] (\w+)$", run_command("nm", "--defined-only", archive), re.M
        )
        assert symbols and all(symbol.startswith(f"{name}_") for symbol in symbols)


def test_unused_kernels_are_dropped(app_directory):
    assert "layers_portable_program1_run" in run_command("nm", app_directory / "build/stem")
    symbols = run_command("nm", app_directory / "build/both")
    assert "layers_portable_program0_run" in symbols
    assert not re.search(r"layers_portable_program1|layers_portable_\w*grid", symbols)


def test_find_package(prefix, tmp_path):
    write_project(tmp_path, [f"find_package({n} REQUIRED)" for n in ("net", "other", "layers")])
    configure_cmake(tmp_path, tmp_path / "build", CMAKE_PREFIX_PATH=prefix)
    build_cmake(tmp_path / "build")
    assert_programs_work(tmp_path / "build")


def test_pkg_config(app_directory, prefix, tmp_path):
    # pkg-config escapes each byte of a non-ASCII character, which only a shell unescapes.
    moved_prefix = shutil.copytree(prefix, tmp_path / "a b")
    environment = {"PKG_CONFIG_PATH": next(moved_prefix.glob("**/pkgconfig"))}
    flags = run_command(
        "pkg-config", "--cflags", "--libs", "net", "other", "layers", env=environment
    )
    run_command("cc", app_directory / "both.c", *shlex.split(flags), "-o", tmp_path / "both")
    assert run_command(tmp_path / "both") == TWO_MODELS_OUTPUT


def test_runtime_version_mismatch_is_rejected(tmp_path):
    programs = lower_problems([create_model_problem(5)])
    for name in ("first", "second"):
        generate_library(tmp_path / name, name, programs)
    header = tmp_path / "first/runtime/include/kernelmill/kernelmill.h"
    header.write_text(re.sub(r"(define KM_ABI_VERSION) \d+", r"\1 99", header.read_text()))
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.18)\nproject(app C)\n"
        "add_subdirectory(first/runtime)\nadd_subdirectory(second)\n"
    )
    assert "second needs version" in configure_cmake(tmp_path, tmp_path / "build", check=False)
    include = f"-I{tmp_path}/first/runtime/include"
    diagnostics = run_command(
        "cc", "-fsyntax-only", include, tmp_path / "second/include/second.h", check=False
    )
    assert "second needs version" in diagnostics


def test_cmake_helper_regenerates_when_source_changes(tmp_path):
    directory = tmp_path / f"{NON_ASCII_NAME} (1)"
    directory.mkdir()
    (directory / "CMakeLists.txt").write_text(HELPER_PROJECT)
    (directory / "main.c").write_text(LAYERS_MAIN)
    source = directory / "layers.toml"
    source.write_text(LAYERS_SPEC.replace('"N"', "1"))
    variables = {
        "kernelmill_DIR": RUNTIME_DIRECTORY / "cmake",
        "KERNELMILL_EXECUTABLE": Path(sys.executable).with_name("kernelmill"),
    }
    assert "Generating layers" in configure_cmake(directory, directory / "build", **variables)
    build_cmake(directory / "build")
    assert "Add this to the spec" in run_command(directory / "build/app", check=False)
    assert "Generating layers" not in configure_cmake(directory, directory / "build")

    source.write_text(LAYERS_SPEC)
    assert "runtime.dir" not in build_cmake(directory / "build")
    assert run_command(directory / "build/app") == "6.00\n"

    source.write_text(LAYERS_SPEC.replace("padding", "paddin"))
    assert "paddin" in run_command("cmake", "--build", directory / "build", check=False)
