"""Links harness.c with a library, and runs it natively or under the toolchain's emulator."""

import shutil
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from math import prod, sqrt
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from kernelmill import output
from kernelmill.codegen.library import generate_library_files, library_name
from kernelmill.ir.graph import Value
from kernelmill.ir.layouts import to_storage
from kernelmill.ir.problem import MODEL, SIGNATURES, Problem
from kernelmill.ir.program import Program
from kernelmill.ir.tensor import Array
from kernelmill.progress import Progress, ignore_progress
from kernelmill.toolchain import cmake
from kernelmill.toolchain.platforms import Platform

_SOURCE_FILES = ("CMakeLists.txt", "harness.c", "counters.c", "counters.h")
_LIBRARY_NAME = library_name("tested")


class Mode(IntEnum):
    VERIFY = 0
    BENCH = 1


@dataclass(frozen=True)
class Harness:
    programs: Sequence[Program]
    build: cmake.CMakeBuild

    def run(
        self,
        mode: Mode,
        index: int,
        inputs: dict[Value, Array],
        batch: int = 1,
        thread_count: int = 1,
        duration_ms: int = 0,
    ) -> dict[str, list[list[float]]]:
        """Runs `programs[index]`. Returns the printed measurements by name, one list per line."""
        program, directory = self.programs[index], self.build.directory
        thread_count = thread_count if program.target.is_hosted else 1
        job = (mode, index, batch, thread_count, len(program.run), duration_ms)
        (directory / "job").write_bytes(struct.pack("<6i", *job))
        with (directory / "inputs").open("wb") as file:
            for value in program.problem.tensors:
                if value in inputs:
                    file.write(to_storage(inputs[value], value.type.layout).tobytes())
        measurements: dict[str, list[list[float]]] = {"stack": [], "sample": []}
        for line in self.build.run("harness", directory).splitlines():
            name, _, values = line.partition(": ")
            if name in measurements:
                measurements[name].append([float(value) for value in values.split()])
        return measurements

    def read_tensor_bytes(self) -> Array:
        """Returns the bytes of all tensors after each run of the last VERIFY job, concatenated."""
        return np.fromfile(self.build.directory / "outputs", np.uint8)


@contextmanager
def build_harness(
    programs: Sequence[Program], platform: Platform, progress: Progress = ignore_progress
) -> Iterator[Harness]:
    """`programs` must share one target."""
    with TemporaryDirectory(prefix="kernelmill-") as temporary_directory:
        directory = Path(temporary_directory)
        progress("Generating", 0, 0)
        output.write_files(directory / "library", generate_library_files(_LIBRARY_NAME, programs))
        for name in _SOURCE_FILES:
            shutil.copy(Path(__file__).with_name(name), directory)
        variables = {
            "LIBRARY_NAME": _LIBRARY_NAME,
            "HOSTED": str(int(programs[0].target.is_hosted)),
        }
        build = cmake.build_project(directory, directory, platform, variables, progress)
        build.require_emulator()
        yield Harness(programs, build)


def create_random_inputs(problem: Problem, batch: int, seed: int = 0) -> dict[Value, Array]:
    """Returns arrays in their logical shapes, with magnitudes that are typical of a network."""
    random = np.random.default_rng(seed)
    roles = {}
    if problem.operator != MODEL:
        roles = dict(zip(problem.tensors, SIGNATURES[problem.operator].inputs, strict=False))
    inputs = {}
    for value in problem.graph.inputs:
        shape = value.type.with_batch(batch).shape
        array = random.standard_normal(shape, np.float32)
        if roles.get(value) in ("weight", "phi"):
            array /= sqrt(prod(shape[1:]))
        elif roles.get(value) in ("grid", "theta"):
            array /= 2  # mostly inside the image
        inputs[value] = np.asarray(array, value.type.dtype.numpy)
    return inputs


def is_batched(problem: Problem) -> bool:
    return any(value and value.type.batched for value in problem.tensors)
