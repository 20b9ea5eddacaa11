"""Loads a built library into this process, and calls it through the C runtime."""

import ctypes
import struct
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from kernelmill.errors import Error, create_mismatch_error
from kernelmill.execution import abi, threads
from kernelmill.frontends.operators import get_selection_key
from kernelmill.ir.problem import Problem
from kernelmill.ir.tensor import Array, DType, Layout, TensorType

LIBRARY_NAME = "python"  # of every library that this module loads
# The files of a library's cache entry.
CODE_FILE, CONSTANTS_FILE, SOURCES_FILE = "library.so", "weights.bin", "sources.zip"


class Memory:
    """A buffer whose address is stable for the lifetime of this object."""

    def __init__(self, array: Array) -> None:
        self.array, self.address, self.size = array, array.ctypes.data, array.nbytes

    @staticmethod
    def allocate(size: int) -> "Memory":
        try:
            return Memory(np.empty(size, np.uint8))
        except (MemoryError, ValueError):
            raise Error(f"out of memory: the call needs {size} bytes beside its tensors") from None


_NULL_MEMORY = Memory(np.empty(0))
_NULL_MEMORY.address = 0


class Workspace(threading.local):
    """Thread-local and reused across calls, so that its pages fault only once."""

    memory = _NULL_MEMORY

    def grow(self, size: int) -> Memory:
        self.memory = _NULL_MEMORY
        self.memory = Memory.allocate(size)
        return self.memory


_SHARED_WORKSPACE = Workspace()


def _load_shared_library(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise Error(f"cannot load compiled code: {error}") from None


@cache
def _load_runtime() -> ctypes.CDLL:
    from kernelmill.execution import build  # lazy, to keep `import kernelmill` fast

    return abi.declare_functions(_load_shared_library(build.build_runtime()))


class Library:
    def __init__(self, directory: Path, workspace: Workspace = _SHARED_WORKSPACE) -> None:
        self.runtime = _load_runtime()
        self.table = abi.Library.in_dll(
            _load_shared_library(directory / CODE_FILE), f"{LIBRARY_NAME}_library"
        )
        if self.table.abi_version != abi.VERSION:  # a pickle may come from any release
            raise create_mismatch_error(
                "compiled code", f"ABI version {abi.VERSION}", self.table.abi_version
            )
        self.workspace = workspace
        # Memory-mapped, so that all processes that run a model share one copy of its weights.
        has_constants = (directory / CONSTANTS_FILE).exists()
        self.constants = (
            Memory(np.memmap(directory / CONSTANTS_FILE, mode="r"))
            if has_constants
            else _NULL_MEMORY
        )

    def select_specializations(self) -> list["Specialization"]:
        """Returns one specialization per problem, for the best target that this CPU supports."""
        candidates = [Specialization(self, index) for index in range(self.table.count)]
        # By target, best first, then by problem.
        candidates.sort(key=lambda candidate: candidate.entry.id)
        for candidate in candidates:
            if self.runtime.km_cpu_supports(candidate.entry.cpu):
                return [other for other in candidates if other.target == candidate.target]
        targets = ", ".join(dict.fromkeys(candidate.target for candidate in candidates))
        raise create_mismatch_error("target", "one that this CPU can run", targets)


@dataclass(frozen=True)
class Parameter:
    name: str
    type: TensorType
    is_output: bool


class Specialization:
    """One entry of a library's specialization table."""

    def __init__(self, library: Library, index: int) -> None:
        self.library, self.index = library, index
        self.entry = library.table.specializations[index].contents
        self.name: str = self.entry.name.decode(errors="replace")
        self.target: str = self.entry.target.decode()
        self.algorithms: str = self.entry.algorithms.decode()

    @cached_property
    def tensors(self) -> tuple[Parameter | None, ...]:
        """Inputs then outputs, with None for each absent one."""
        return tuple(map(_decode_parameter, self.entry.tensors[: self.entry.tensor_count]))

    def create_plan(self, batch: int = 1, thread_count: int | None = None) -> "Plan":
        """Without `thread_count`, each run follows `set_num_threads`."""
        return Plan(self, batch, thread_count)


def _decode_parameter(tensor: abi.TensorType) -> Parameter | None:
    if not tensor.flags & abi.Flag.PRESENT:
        return None
    dtype, layout = list(DType)[tensor.dtype], list(Layout)[tensor.layout]
    is_batched = bool(tensor.flags & abi.Flag.BATCHED)
    type = TensorType(tuple(tensor.shape[: tensor.rank]), dtype, layout, is_batched)
    name = tensor.name.decode(errors="replace")
    return Parameter(name, type, bool(tensor.flags & abi.Flag.OUTPUT))


class Plan:
    """A `km_plan`. `addresses` are those of the present dense tensors, inputs then outputs."""

    def __init__(
        self, specialization: Specialization, batch: int, thread_count: int | None
    ) -> None:
        self.library = library = specialization.library
        self.handle = ctypes.create_string_buffer(abi.PLAN_BYTES)
        self._run, self._thread_count = library.runtime.km_run, thread_count
        null = f"{struct.calcsize('P')}x"
        self.pointers = struct.Struct(
            "".join("P" if tensor else null for tensor in specialization.tensors)
        )
        self._workspace_sizes: dict[tuple[int, bool], int] = {}
        table = ctypes.addressof(library.table)
        self._call_checked(
            library.runtime.km_plan_specialization, table, specialization.index, batch
        )

    def pack(self, addresses: Sequence[int]) -> Memory:
        runtime = self.library.runtime
        if not (size := runtime.km_packed_size(self.handle)):
            return self.library.constants
        packed = Memory.allocate(size)
        self._call_checked(
            runtime.km_pack, self.pointers.pack(*addresses), packed.address, size, None
        )
        return packed

    def create_context(self, packed: Memory | None) -> tuple[bytes, tuple[Memory, threads.Pool]]:
        """A `km_context` for the calling thread, and the objects that must outlive its use."""
        library = self.library
        key = self._thread_count or threads.get_num_threads(), packed is not None
        if (size := self._workspace_sizes.get(key)) is None:
            size = self._workspace_sizes[key] = library.runtime.km_workspace_size(self.handle, *key)
        pool = threads.get_pool(library.runtime, key[0])
        if (workspace := library.workspace.memory).size < size:
            del workspace  # free the old buffer before the new one is allocated
            workspace = library.workspace.grow(size)
        weights = packed or library.constants
        fields = workspace.address, workspace.size, weights.address, weights.size, pool.address
        return abi.CONTEXT.pack(*fields), (workspace, pool)

    def run(self, addresses: Sequence[int], packed: Memory | None = None) -> None:
        context, _keep_alive = self.create_context(packed)
        pointers = self.pointers.pack(*addresses)
        if self._run(self.handle, pointers, context, None):
            self._call_checked(self._run, pointers, context)  # repeat to get the error message

    def _call_checked(self, function: "ctypes._NamedFuncPointer", *arguments: object) -> None:
        message = ctypes.create_string_buffer(abi.ERROR_BYTES)
        if function(self.handle, *arguments, message):
            raise Error(message.value.decode(errors="replace"))


_LOADED_SPECIALIZATIONS: dict[object, Specialization] = {}


def get_specialization(problem: Problem) -> Specialization:
    """Returns an operator's code for this CPU: already loaded, cached, or newly generated."""
    key = get_selection_key(problem), problem.algorithm, bool(problem.weights)
    if key not in _LOADED_SPECIALIZATIONS:
        from kernelmill.execution import build

        library = Library(build.build_operators([problem]))
        _LOADED_SPECIALIZATIONS[key] = library.select_specializations()[0]
    return _LOADED_SPECIALIZATIONS[key]
