"""Compiles a library in a build directory, then updates its sources and archives together."""

import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from kernelmill import output
from kernelmill.output import Content
from kernelmill.progress import Progress
from kernelmill.toolchain import cmake
from kernelmill.toolchain.platforms import Platform

_BUILD_DIRECTORY = ".kernelmill-build"  # kept for incremental builds


def build_archives(
    name: str, directory: Path, files: Mapping[str, Content], platform: Platform, progress: Progress
) -> list[Path]:
    """Returns the paths of the archives, in `directory`/lib."""
    build_directory = directory / _BUILD_DIRECTORY
    source_directory = build_directory / "source"
    with output.create_output_directory(directory):
        is_first_build = not build_directory.exists()
        try:
            output.write_files(source_directory, files)
            libraries = cmake.build_static_libraries(
                name, source_directory, build_directory / "builds", platform, progress
            )
            archives = {f"lib/{path.name}": (np.memmap(path, mode="r").data,) for path in libraries}
            _remove_weight_copies(name, build_directory)
            output.write_files(directory, {**files, **archives})
        except BaseException:
            if is_first_build:
                shutil.rmtree(build_directory, ignore_errors=True)
            raise
    return [directory / path for path in archives]


def _remove_weight_copies(name: str, build_directory: Path) -> None:
    """Removes the intermediate files that contain the weights. They are quick to rebuild."""
    for weights in build_directory.glob("source/weights/*"):
        for path in (
            weights,
            *build_directory.rglob(f"{name}_weights.c.o*"),
            *build_directory.rglob(f"lib{name}.a"),
        ):
            path.unlink()
