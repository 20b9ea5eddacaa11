"""The runtime and generated libraries on bare-metal Cortex-M."""

import re

import pytest

from kernelmill.codegen.weights import WeightStorage
from kernelmill.frontends import spec
from kernelmill.resources import RUNTIME_DIRECTORY
from kernelmill.toolchain import cmake, platforms
from support.graphs import GraphBuilder
from support.libraries import build_cmake, generate_library, lower_problems, run_command

PLATFORM = platforms.CROSS_PLATFORMS["cortex-m4"]
ARCHIVE = "libkernelmill_runtime.a"

# 2^20 batch elements of 4 KiB overflow a 32-bit size to 0 bytes.
OVERFLOW_MAIN = r"""
#include "grids.h"

static km_status plan_batch(km_plan *plan, ptrdiff_t batch, const ptrdiff_t *strides) {
    const km_tensor theta = {.rank = 3, .shape = {batch, 2, 3}, .strides = strides};
    const km_tensor grid = {.rank = 4, .shape = {batch, 16, 32, 2}};
    return km_affine_grid_plan(plan, &grids_library, &theta, &grid,
                               &(km_affine_grid_attributes){0}, NULL);
}

int main(void) {
    km_plan plan;
    return plan_batch(&plan, (1 << 19) - 1, NULL) != KM_OK ||
           plan_batch(&plan, 1 << 19, NULL) != KM_INVALID_ARGUMENT ||
           plan_batch(&plan, 1 << 20, NULL) != KM_INVALID_ARGUMENT ||
           plan_batch(&plan, 5, (ptrdiff_t[]){1 << 30, 3, 1}) != KM_INVALID_ARGUMENT ||
           plan_batch(&plan, 2, (ptrdiff_t[]){1 << 30, 3, 1}) != KM_INVALID_ARGUMENT ||
           plan_batch(&plan, 2, (ptrdiff_t[]){1 << 20, 3, 1}) != KM_OK ||
           plan_batch(&plan, 0, NULL) != KM_NO_SPECIALIZATION;
}
"""

ADD_MAIN = """
#include "net.h"

int main(void) {
    static float x[100], y[100];
    return net_run(x, y, NULL, NULL) != KM_OK || y[99] != %s;
}
"""


@pytest.mark.parametrize("messages", ["ON", "OFF"])
def test_runtime_is_small_and_freestanding(tmp_path, messages):
    flags = "-Wall -Wextra -Wpedantic -Werror"
    settings = {"CMAKE_TOOLCHAIN_FILE": PLATFORM.toolchain_file, "KERNELMILL_MESSAGES": messages}
    run_command(
        "cmake",
        "-S",
        RUNTIME_DIRECTORY,
        "-B",
        tmp_path,
        *(f"-D{name}={value}" for name, value in settings.items()),
        env={"CFLAGS": flags},
    )
    build_cmake(tmp_path)
    undefined_symbols = set(
        re.findall(r" U (?!km_|__aeabi_)(\w+)", run_command("arm-none-eabi-nm", tmp_path / ARCHIVE))
    )
    assert undefined_symbols <= {"memcpy", "memset", "strcmp", "strlen"}
    totals = run_command("arm-none-eabi-size", "-t", tmp_path / ARCHIVE).splitlines()[-1]
    text_bytes, data_bytes, bss_bytes = map(int, totals.split()[:3])
    print(f"{text_bytes} bytes of code")
    assert data_bytes == bss_bytes == 0
    assert text_bytes < (4096 if messages == "OFF" else 16384)


def assert_main_returns_zero(directory, library, main):
    (directory / "main.c").write_text(main)
    (directory / "CMakeLists.txt").write_text(
        f"cmake_minimum_required(VERSION 3.18)\nproject(app C)\nadd_subdirectory({library})\n"
        f"add_executable(main main.c)\ntarget_link_libraries(main {library})\n"
    )
    settings = {"KERNELMILL_MESSAGES": "OFF", "CMAKE_INTERPROCEDURAL_OPTIMIZATION": "ON"}
    cmake.build_project(directory, directory / "build", PLATFORM, settings).run("main")


def test_sizes_do_not_overflow_32_bits(tmp_path):
    problems = spec.parse('[[kernel]]\noperator = "affine_grid"\nsize = ["N", 1, 16, 32]').problems
    generate_library(tmp_path / "grids", "grids", lower_problems(problems, ["cortex-m4"]))
    assert_main_returns_zero(tmp_path, "grids", OVERFLOW_MAIN)


def test_weight_file_links_into_firmware_with_lto(tmp_path):
    builder = GraphBuilder()
    constant = builder.constant(100)
    problem = builder.problem(builder("add", builder.input((100,)), constant))
    generate_library(
        tmp_path / "net", "net", lower_problems([problem], ["cortex-m4"]), WeightStorage.LINKED
    )
    assert_main_returns_zero(tmp_path, "net", ADD_MAIN % float(constant.data[-1]).hex())


def test_portable_kernels_link_on_a_core_without_atomics(tmp_path):
    builder = GraphBuilder()
    problem = builder.problem(builder("add", builder.input((100,)), builder.constant(100)))
    generate_library(tmp_path, "net", lower_problems([problem], ["portable"]))
    (tmp_path / "main.c").write_text(ADD_MAIN % 0)
    sources = [path for path in tmp_path.rglob("*.c") if path.name != "pool.c"]
    flags = "--specs=picolibc.specs", "-mcpu=cortex-m0plus", "-std=c11", "-Wpedantic", "-Werror"
    includes = f"-I{tmp_path}/include", f"-I{tmp_path}/runtime/include"
    run_command("arm-none-eabi-gcc", *flags, *includes, *sources, "-lm", "-o", tmp_path / "main")
    assert "km_run_worker" in run_command("arm-none-eabi-nm", tmp_path / "main")
