"""The files of a library: header, table, weights, kernels, runtime and CMake."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from kernelmill import output
from kernelmill.codegen import table, text
from kernelmill.codegen.environment import render
from kernelmill.codegen.kernels import generate_kernel_files
from kernelmill.codegen.table import SpecializationEntry
from kernelmill.codegen.weights import (
    MAX_ARRAY_BYTES,
    MAX_LINKED_BYTES,
    Constants,
    WeightStorage,
    collect_constants,
)
from kernelmill.errors import Error, create_mismatch_error
from kernelmill.ir.problem import MODEL
from kernelmill.ir.program import Program
from kernelmill.ir.tensor import DType, TensorType
from kernelmill.output import Content
from kernelmill.resources import RUNTIME_DIRECTORY
from kernelmill.targets.target import Target

ABI_VERSION = 1  # KM_ABI_VERSION

# NAME.h would hide a system header, libNAME.a a system library, or NAME is CMake's or ours.
_RESERVED_NAMES = """
    all alloca assert c clean complex cpuid ctype debug depend dl edit_cache endian errno fcntl
    features fenv float gcc general help immintrin install inttypes kernelmill kernelmill_runtime km
    limits locale m malloc math memory optimized package package_source preinstall pthread
    rebuild_cache rt sched setjmp signal stdalign stdarg stdatomic stdbool stddef stdint stdio
    stdlib string strings test threads time unistd wchar
"""


@dataclass(frozen=True)
class _Parameter:
    name: str
    label: str  # user-supplied text
    type: TensorType
    pointer: str  # its C type


@dataclass(frozen=True)
class _Sublibrary:
    """Entries with a table of their own, so that a program can link these and no others."""

    symbol: str
    label: str
    entries: list[SpecializationEntry]
    suffix: str = ""  # of a model's function and macros
    parameters: tuple[_Parameter, ...] = ()  # a model's


def library_name(name: str) -> str:
    """The prefix of the library's symbols, macros, files and CMake target."""
    identifier = text.make_identifier(name)
    return f"{identifier}_kernels" if identifier in _RESERVED_NAMES.split() else identifier


def generate_library_files(
    name: str, programs: Sequence[Program], weights: WeightStorage = WeightStorage.AUTO
) -> dict[str, Content]:
    """`programs` has each problem once for each target."""
    name = library_name(name)
    if not programs:
        raise Error(f"{name}: there is nothing to generate")
    constants = collect_constants(programs)
    entries = table.create_entries(name, programs)
    _check_sizes(entries, constants)
    storage = _select_storage(weights, constants, entries)

    kernels: dict[Target, dict[str, str]] = {}
    for target in dict.fromkeys(program.target for program in programs):
        target_programs = [program for program in programs if program.target == target]
        texts = generate_kernel_files(
            table.get_symbol_prefix(name, target), target_programs, constants.offsets
        )
        kernels[target] = {f"kernels/{target.name}/{file}": c for file, c in texts.items()}
    files: dict[str, Content] = {k: c for texts in kernels.values() for k, c in texts.items()}
    digest = output.compute_digest(
        "".join([constants.digest, *map(output.compute_digest, files.values())])
    )
    build = (int(digest[:8], 16), int(digest[8:16], 16))

    if storage in (WeightStorage.LINKED, WeightStorage.FILE):
        files[f"weights/{name}.weights"] = constants.create_image(build)
    # Recording a verified copy takes a variable, and a firmware library has none.
    is_hosted = all(target.is_hosted for target in kernels)
    has_checksum = storage is WeightStorage.FILE or (storage is WeightStorage.LINKED and is_hosted)
    models = _group_models(name, entries)
    values = {
        "name": name,
        "macro": name.upper(),
        "abi_version": ABI_VERSION,
        "entries": entries,
        "sublibraries": _group_operators(name, entries),
        "models": models,
        "call": _get_shared_parameters(models),
        "shapes": _number_shapes([t.type.shape for r in entries for t in r.tensors if t.type]),
        "kernels": kernels,
        "constants": constants,
        "storage": storage,
        "build": build,
        "checksum": constants.compute_checksum() if has_checksum else None,
    }
    files[f"include/{name}.h"] = render("library/header.h.j2", **values)
    files[f"src/{name}_table.c"] = render("library/table.c.j2", **values)
    if storage in (WeightStorage.ARRAYS, WeightStorage.LINKED):
        files[f"src/{name}_weights.c"] = render(f"library/weights_{storage}.c.j2", **values)
    files["CMakeLists.txt"] = render("library/CMakeLists.txt.j2", **values)
    return files | _read_runtime_files()


def _select_storage(
    requested: WeightStorage, constants: Constants, entries: Sequence[SpecializationEntry]
) -> WeightStorage | None:
    if requested is WeightStorage.FILE and any(entry.pack for entry in entries):
        raise create_mismatch_error(
            "weights", "arrays or linked for operators that pack their own", requested
        )
    if requested is not WeightStorage.FILE and constants.nbytes > MAX_LINKED_BYTES:
        raise create_mismatch_error(
            "weights", f"file, as {constants.nbytes} bytes are too many to link", requested
        )
    if not constants.nbytes:
        return None
    if requested is WeightStorage.AUTO:
        return WeightStorage.ARRAYS if constants.nbytes <= MAX_ARRAY_BYTES else WeightStorage.LINKED
    return requested


def _check_sizes(entries: Sequence[SpecializationEntry], constants: Constants) -> None:
    for entry in entries:
        target = entry.program.target
        limit = 2 ** (target.pointer_bits - 1) - 1
        if (size := max(entry.max_buffer_bytes, constants.nbytes)) > limit:
            expected = f"tensors, weights and a workspace of at most {limit} bytes on {target.name}"
            raise create_mismatch_error(entry.program.problem.name, expected, size)


def _number_shapes(shapes: Sequence[tuple[int, ...]]) -> dict[tuple[int, ...], int]:
    return {shape: number for number, shape in enumerate(dict.fromkeys(filter(None, shapes)))}


def _group_operators(name: str, entries: Sequence[SpecializationEntry]) -> list[_Sublibrary]:
    """A sublibrary for each name that the spec's entries have."""
    groups: dict[str, list[SpecializationEntry]] = {}
    for entry in entries:
        if entry.program.problem.operator != MODEL:
            groups.setdefault(entry.program.problem.name, []).append(entry)
    labels = sorted(groups, key=lambda label: min(entry.id for entry in groups[label]))
    pairs = zip(text.make_identifiers(labels), labels, strict=True)
    return [
        _Sublibrary(f"{name}_only_{identifier}", label, groups[label])
        for identifier, label in pairs
    ]


def _group_models(name: str, entries: Sequence[SpecializationEntry]) -> list[_Sublibrary]:
    groups: dict[object, list[SpecializationEntry]] = {}
    for entry in entries:
        if entry.program.problem.operator == MODEL:
            groups.setdefault(entry.program.problem, []).append(entry)
    sublibraries = []
    for number, group in enumerate(sorted(groups.values(), key=lambda g: min(r.id for r in g))):
        suffix = f"_{number}" if len(groups) > 1 else ""
        label = group[0].program.problem.name
        sublibraries.append(
            _Sublibrary(f"{name}_model{suffix}", label, group, suffix, _create_parameters(group[0]))
        )
    return sublibraries


def _create_parameters(entry: SpecializationEntry) -> tuple[_Parameter, ...]:
    """The prefixes keep users' names clear of C's keywords and macros."""
    parameters = []
    identifiers = text.make_identifiers(tensor.name for tensor in entry.tensors)
    for identifier, tensor in zip(identifiers, entry.tensors, strict=True):
        assert tensor.type
        prefix, const = ("out", "") if "KM_OUTPUT" in tensor.flags else ("in", "const ")
        pointer = f"{const}{'float' if tensor.type.dtype is DType.F32 else 'uint16_t'} *"
        parameters.append(_Parameter(f"{prefix}_{identifier}", tensor.name, tensor.type, pointer))
    return tuple(parameters)


def _get_shared_parameters(models: Sequence[_Sublibrary]) -> tuple[str, ...]:
    """The names of the tensors, if the models are specializations of one."""
    lists = {tuple(parameter.name for parameter in model.parameters) for model in models}
    return lists.pop() if len(lists) == 1 else ()


@cache
def _read_runtime_files() -> dict[str, Content]:
    patterns = (
        "CMakeLists.txt",
        "cmake/library.cmake",
        "include/**/*.h",
        "src/*.[ch]",
        "toolchains/*",
    )
    paths = sorted(path for pattern in patterns for path in RUNTIME_DIRECTORY.glob(pattern))
    return {
        f"runtime/{p.relative_to(RUNTIME_DIRECTORY).as_posix()}": p.read_text("utf-8")
        for p in paths
    }
