"""Builds CMake projects for any platform, and runs their executables natively or emulated."""

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelmill.errors import Error
from kernelmill.progress import Progress, ignore_progress
from kernelmill.toolchain.host import find_host_compiler
from kernelmill.toolchain.platforms import Platform
from kernelmill.toolchain.process import (
    MissingToolError,
    get_core_count,
    require_program,
    run_process,
)

_DESCRIBE_SCRIPT = Path(__file__).with_name("describe.cmake")
_PROGRESS_PATTERN = re.compile(r"\[ *(\d+)(?:%|/(\d+))\]")  # of Make and Ninja


@dataclass(frozen=True)
class CMakeBuild:
    directory: Path
    platform: Platform

    def require_emulator(self) -> list[str]:
        """Returns the emulator's command prefix, which is empty for native executables."""
        if not self.platform.toolchain_file:
            return []
        emulator = (self.directory / "emulator.txt").read_text(encoding="utf-8")
        if not emulator:
            raise MissingToolError(
                f"{self.platform.toolchain_file} sets no CMAKE_CROSSCOMPILING_EMULATOR"
            )
        program, *arguments = emulator.split(";")
        package = "qemu-system-arm" if "qemu-system" in program else "qemu-user"
        return [require_program(program, package), *arguments]

    def run(
        self, program: str, cwd: Path | None = None, on_line: Callable[[str], None] | None = None
    ) -> str:
        return run_process([*self.require_emulator(), self.directory / program], cwd, on_line)


def require_tools(platform: Platform) -> None:
    require_program("cmake", "cmake")
    if not platform.toolchain_file:
        find_host_compiler()
    for compiler in platform.compilers:
        require_program(compiler, platform.packages)


def build_project(
    source_directory: Path,
    parent_directory: Path,
    platform: Platform,
    variables: Mapping[str, str | Path] | None = None,
    progress: Progress = ignore_progress,
) -> CMakeBuild:
    """Builds under `parent_directory`, incrementally if the configuration was built before."""
    require_tools(platform)
    settings = {**(variables or {}), "CMAKE_PROJECT_INCLUDE": _DESCRIBE_SCRIPT}
    if platform.toolchain_file:
        settings["CMAKE_TOOLCHAIN_FILE"] = platform.toolchain_file
    arguments = [
        "-S",
        str(source_directory.resolve()),
        *(f"-D{name}={value}" for name, value in settings.items()),
    ]
    directory = parent_directory.resolve() / _hash_configuration(arguments, platform)
    progress("Configuring", 0, 0)
    try:
        run_process(["cmake", *arguments, "-B", directory, "--no-warn-unused-cli"])
    except Error as error:
        if platform.libc_package:
            raise Error(f"{error}\nThis target needs the packages {platform.packages}") from None
        raise

    def report_progress(line: str) -> None:
        if match := _PROGRESS_PATTERN.match(line):
            progress("Compiling", int(match[1]), int(match[2] or 100))

    run_process(
        ["cmake", "--build", directory, "--parallel", str(get_core_count())],
        on_line=report_progress,
    )
    return CMakeBuild(directory, platform)


def _hash_configuration(arguments: Sequence[str], platform: Platform) -> str:
    """Hashes the settings that CMake reads only when it first configures a build directory."""
    environment = [os.environ.get(name) for name in ("CC", "CFLAGS", "CMAKE_GENERATOR")]
    toolchain = platform.toolchain_file and platform.toolchain_file.read_bytes()
    return hashlib.sha256(ascii((arguments, environment, toolchain)).encode()).hexdigest()[:8]


def build_static_libraries(
    name: str,
    source_directory: Path,
    parent_directory: Path,
    platform: Platform,
    progress: Progress = ignore_progress,
) -> list[Path]:
    """Compiles a generated library. Removes other configurations from `parent_directory`."""
    build_directory = build_project(
        source_directory, parent_directory, platform, {}, progress
    ).directory
    for entry in build_directory.parent.iterdir():
        if entry != build_directory:
            shutil.rmtree(entry)
    return [build_directory / f"lib{name}.a", build_directory / "runtime/libkernelmill_runtime.a"]
