"""Everything in examples/ that needs no download."""

import re
import sys
from pathlib import Path

import pytest

from kernelmill.resources import RUNTIME_DIRECTORY
from kernelmill.targets.target import TARGETS
from kernelmill.toolchain import cmake
from kernelmill.toolchain.platforms import get_platform
from kernelmill.toolchain.process import run_process
from support.command import EXAMPLES, run_cli


@pytest.mark.parametrize("spec", sorted(EXAMPLES.glob("*.toml")), ids=lambda path: path.name)
def test_spec_builds_and_verifies(spec, tmp_path):
    run_cli("build", spec, "-o", tmp_path)
    assert (tmp_path / "lib" / f"lib{spec.stem}.a").is_file()
    assert re.search(r"([1-9]\d*) of \1 passed", run_cli("verify", spec).out)

    program = EXAMPLES / spec.stem / "main.c"
    if program.exists():
        flags = ["-O2", "-Wall", "-Wextra", "-Werror", "-Iinclude", "-Iruntime/include", "-Llib"]
        libraries = [f"-l{spec.stem}", "-lkernelmill_runtime", "-lm", "-pthread"]
        run_process(["cc", *flags, program, *libraries, "-o", "main"], tmp_path)
        stdout = run_process([tmp_path / "main"])
        kernel_count = spec.read_text().count("[[kernel]]")
        assert re.findall(r"^  (\w+)", stdout, re.M) == ["kernel", "time", "error"] * kernel_count


def test_firmware_classifies_shapes(tmp_path):
    variables = {
        "kernelmill_DIR": RUNTIME_DIRECTORY / "cmake",
        "KERNELMILL_EXECUTABLE": Path(sys.executable).with_name("kernelmill"),
    }
    platform = get_platform([TARGETS["cortex-m4"]])
    build = cmake.build_project(EXAMPLES / "cortex_m", tmp_path, platform, variables)
    classified = re.findall(r"drew a (\w+), saw a \1", build.run("firmware"))
    assert classified == ["circle", "square", "diamond", "cross"]
