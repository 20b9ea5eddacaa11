"""Generates and compiles libraries for this process, each into a cache entry.

The cache has two levels. A "libraries" entry is keyed by the request and a hash of the generator's
files, so a hit needs no planning. A "code" entry is keyed by the C sources, so an upgrade or a
change of weights recompiles only the libraries whose sources differ.

The generator's modules are imported only on a miss, because they are slow to import.
"""

import gc
import hashlib
import io
import json
import os
import platform
import shutil
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread

from kernelmill import output, resources, toolchain
from kernelmill.errors import Error, create_mismatch_error
from kernelmill.execution import cache
from kernelmill.execution.native import CODE_FILE, CONSTANTS_FILE, LIBRARY_NAME, SOURCES_FILE
from kernelmill.frontends.operators import get_selection_key
from kernelmill.ir.problem import MODEL, Problem
from kernelmill.ir.program import Program
from kernelmill.options import Options
from kernelmill.targets import target

Files = Mapping[str, output.Content]


def build_operators(problems: Sequence[Problem]) -> Path:
    """Returns the cache entry of a library of `problems` for the native target."""
    native_target = target.get_native_target()

    def plan_programs() -> list[Program]:
        from kernelmill.transforms.pipeline import lower_problem

        return [lower_problem(problem, native_target) for problem in problems]

    request = [(p.name, get_selection_key(p), p.algorithm, bool(p.weights)) for p in problems]
    return _build_library((request, native_target), plan_programs)


def build_source(
    path: Path, target_names: Sequence[str], dims: Mapping[str, Sequence[int]], options: Options
) -> Path:
    """Returns the cache entry of a library for the spec or model at `path`."""
    targets = target.get_library_targets(target_names)
    if not any(candidate.is_runnable_on_host for candidate in targets):
        raise create_mismatch_error("target", "one that this CPU can run", ", ".join(target_names))

    def get_cache_key_parts() -> list[str]:
        return [path.name, *_hash_source_files(path)]

    def plan_programs() -> Sequence[Program]:
        from kernelmill import project

        programs = project.load_project(path, targets, options, dims).programs
        if get_cache_key_parts() != cache_key_parts:
            raise Error(f"{path}: changed while it was being compiled")
        return programs

    cache_key_parts = get_cache_key_parts()
    directory = _build_library(
        (cache_key_parts, targets, sorted(dims.items()), options), plan_programs
    )
    gc.collect()  # reference cycles in the importer and planner would retain a copy of the weights
    return directory


def restore_library(sources: bytes, constants: bytes) -> Path:
    """Rebuilds a library from a SOURCES_FILE and a CONSTANTS_FILE, possibly of another machine."""

    def build_entry(directory: Path) -> None:
        with zipfile.ZipFile(io.BytesIO(sources)) as archive:
            files = {name: archive.read(name) for name in archive.namelist()}
        _write_library_entry(directory, files, constants or None)

    return cache.get_or_build_entry(
        "libraries", cache.compute_digest([sources, constants, _identify_compiler()]), build_entry
    )


def build_runtime() -> Path:
    """All libraries share one runtime: compiling it would be half of each first call's time."""
    paths = (resources.RUNTIME_DIRECTORY / "src", resources.RUNTIME_DIRECTORY / "include")
    files = (file for path in paths for file in path.rglob("*.[ch]"))
    return compile_files(
        {
            f"runtime/{file.relative_to(resources.RUNTIME_DIRECTORY)}": file.read_bytes()
            for file in files
        }
    )


def compile_files(files: Files) -> Path:
    """Returns the path of the shared library compiled from the generated `files`."""

    def build_entry(directory: Path) -> None:
        with TemporaryDirectory(dir=directory) as temporary_directory:
            output.write_files(Path(temporary_directory), files)
            toolchain.build_shared_library(Path(temporary_directory), directory / CODE_FILE)

    contents = (f"{name} {output.compute_digest(files[name])}" for name in sorted(files))
    flags = repr([candidate.flags for candidate in target.TARGETS.values()])
    build_script = Path(toolchain.host.__file__).read_bytes()
    key = cache.compute_digest([*contents, _identify_compiler(), flags, build_script])
    return cache.get_or_build_entry("code", key, build_entry) / CODE_FILE


def _build_library(request: object, plan_programs: Callable[[], Sequence[Program]]) -> Path:
    @_compile_runtime_in_background()
    def build_entry(directory: Path) -> None:
        from kernelmill.codegen.library import generate_library_files
        from kernelmill.codegen.weights import WeightStorage

        programs = plan_programs()
        is_model = programs[0].problem.operator == MODEL
        files = generate_library_files(
            LIBRARY_NAME, programs, WeightStorage.FILE if is_model else WeightStorage.ARRAYS
        )
        constants = files.pop(f"weights/{LIBRARY_NAME}.weights", None)
        if not is_model:  # only a model has entry points that link to the runtime
            files = {
                name: content
                for name, content in files.items()
                if not name.startswith("runtime/src/")
            }
        _write_library_entry(
            directory,
            {name: content for name, content in files.items() if name.endswith((".c", ".h"))},
            constants,
        )

    key = cache.compute_digest(
        [repr(request), cache.compute_generator_digest(), _identify_compiler()]
    )
    return cache.get_or_build_entry("libraries", key, build_entry)


@contextmanager
def _compile_runtime_in_background() -> Iterator[None]:
    """If the runtime is not cached yet, compiles it in parallel with planning."""

    def try_build_runtime() -> None:
        with suppress(Error):  # loading the runtime will raise it again
            build_runtime()

    thread = Thread(target=try_build_runtime)
    thread.start()
    try:
        yield
    finally:
        thread.join()


def _write_library_entry(directory: Path, files: Files, constants: output.Content | None) -> None:
    shutil.copy(compile_files(files), directory / CODE_FILE)
    with zipfile.ZipFile(directory / SOURCES_FILE, "w") as archive:
        for name, content in files.items():
            assert isinstance(content, str | bytes)
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, 1)
    if constants is not None:
        output.write_files(directory, {CONSTANTS_FILE: constants})


def _identify_compiler() -> str:
    """Returns a cache key for the compiler, without running it."""
    command = toolchain.find_host_compiler()
    status = os.stat(command[0])
    return repr((command, status.st_size, status.st_mtime, platform.machine(), platform.libc_ver()))


def _hash_source_files(path: Path) -> list[str]:
    """Hashes every file that `project.load_project` reads for `path`."""
    from kernelmill.tuning.records import get_record_path

    if path.is_dir():
        raise create_mismatch_error(
            "source", "a .toml spec or an .onnx model", f"the directory {path}"
        )
    source_digest = _hash_file(path)
    dependencies = (
        _list_external_data(path, source_digest) if path.suffix.lower() == ".onnx" else []
    )
    if get_record_path(path).exists():
        dependencies.append(get_record_path(path))
    return [source_digest, *map(_hash_file, dependencies)]


def _list_external_data(model: Path, digest: str) -> list[Path]:
    """Cached, so that a process that only runs the model does not import onnx (30 MB)."""

    def build_entry(directory: Path) -> None:
        from kernelmill.frontends import onnx

        (directory / "names.json").write_text(json.dumps(onnx.list_external_data(model)))

    key = cache.compute_digest([digest, cache.compute_generator_digest()])
    directory = cache.get_or_build_entry("models", key, build_entry)
    names = json.loads((directory / "names.json").read_text())
    return [model.parent / name for name in names]


def _hash_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise Error(f"{path}: {error.strerror}") from None
