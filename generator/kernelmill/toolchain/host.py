"""Compiles for the host without CMake, to shorten the first Python call of each shape."""

import os
import shlex
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from kernelmill.errors import Error
from kernelmill.targets.target import TARGETS
from kernelmill.toolchain.process import Command, MissingToolError, run_process, run_processes

_FLAGS = ("-std=c11", "-pipe", "-fPIC", "-pthread", "-Iinclude", "-Iruntime/include")
# These override the flags in CC. With -Ofast, -ffast-math or -funsafe-math-optimizations, the
# linker would add a constructor that sets flush-to-zero in the process that loads the library.
_OPTIMIZATION_FLAGS = ("-O2", "-fno-fast-math", "-fno-unsafe-math-optimizations")


def find_host_compiler() -> list[str]:
    """Returns the command in CC, or `cc` by default, with an absolute path."""
    try:
        command = shlex.split(os.environ.get("CC", "")) or ["cc"]
    except ValueError as error:
        raise Error(f"CC: expected a C compiler's command, got {os.environ['CC']!r}") from error
    path = shutil.which(command[0])
    if path is None:
        raise MissingToolError(
            f"the C compiler {command[0]!r} was not found; "
            "install one (apt-get install build-essential) or name it in CC"
        )
    return [os.path.abspath(path), *command[1:]]


def build_shared_library(directory: Path, output_path: Path | None = None) -> Path:
    """Compiles a generated directory, runtime included, into a shared library for `ctypes`."""
    sources: dict[Path, Sequence[str]] = {}
    for target in TARGETS.values():
        sources |= dict.fromkeys(directory.glob(f"kernels/{target.name}/*.c"), target.flags)
    # Largest file first, to balance the load across the cores.
    sources = dict(sorted(sources.items(), key=lambda item: -item[0].stat().st_size))
    sources |= dict.fromkeys(
        [*directory.glob("src/*.[cS]"), *directory.glob("runtime/src/*.c")], ()
    )
    return compile_and_link(directory, sources, output_path or directory / "library.so")


def compile_and_link(
    directory: Path, sources: Mapping[Path, Sequence[str]], output_path: Path
) -> Path:
    """Compiles `sources` (path to flags) in parallel, and links a shared library."""
    compiler = [*find_host_compiler(), *_OPTIMIZATION_FLAGS]
    with TemporaryDirectory() as temporary_directory:
        objects = [Path(temporary_directory, f"{index}.o") for index in range(len(sources))]
        commands: list[Command] = [
            [*compiler, *_FLAGS, *flags, "-c", source.relative_to(directory), "-o", object_file]
            for (source, flags), object_file in zip(sources.items(), objects, strict=True)
        ]
        run_processes(commands, directory)
        run_process(
            [*compiler, "-shared", "-pthread", *objects, "-lm", "-o", output_path.absolute()]
        )
    return output_path.absolute()
