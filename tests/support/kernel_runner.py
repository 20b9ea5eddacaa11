"""Runs programs' kernels without the runtime, on NaN-filled buffers between guard pages."""

import ctypes
import mmap
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from kernelmill import reference
from kernelmill.codegen.kernels import generate_kernel_files, get_entry_name
from kernelmill.input_patterns import apply_pattern, list_patterns
from kernelmill.ir.layouts import from_storage, to_storage
from kernelmill.ir.problem import MODEL
from kernelmill.ir.program import MemorySpace
from kernelmill.ir.tensor import Layout, round_up
from kernelmill.resources import RUNTIME_DIRECTORY
from kernelmill.targets.target import AVX512_EMULATED, TARGETS, get_native_target
from kernelmill.transforms.pipeline import lower_problem

# One target per vector width that this machine can run or emulate.
HOST_TARGETS = [
    TARGETS["avx512"] if TARGETS["avx512"].is_runnable_on_host else AVX512_EMULATED,
    *(TARGETS[name] for name in ("avx2", "neon", "portable") if TARGETS[name].is_runnable_on_host),
]

# Small caches give small problems the prefetching, tiling and partial moments of large ones.
SMALL_CACHE_TARGETS = [
    replace(t, l1_bytes=4096, l2_bytes=8192, l3_bytes=16384) for t in HOST_TARGETS
]


def select_target(index):
    targets = HOST_TARGETS + SMALL_CACHE_TARGETS
    return targets[index % len(targets)]


_libc = ctypes.CDLL(None, use_errno=True)
_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int)
_ParallelFor = ctypes.CFUNCTYPE(None, ctypes.c_void_p, _Task, ctypes.c_void_p, ctypes.c_int)


@_ParallelFor
def _run_tasks_in_reverse(_context, task, argument, task_count):
    for index in reversed(range(task_count)):
        task(argument, index)


class Call(ctypes.Structure):
    _fields_ = (
        ("tensors", ctypes.c_void_p),
        ("weights", ctypes.c_void_p),
        ("constants", ctypes.c_void_p),
        ("workspace", ctypes.c_void_p),
        ("batch", ctypes.c_ssize_t),
        ("threads", ctypes.c_int),
        ("parallel_for", _ParallelFor),
        ("context", ctypes.c_void_p),
        ("trace", ctypes.c_void_p),
        ("trace_context", ctypes.c_void_p),
    )


def allocate_guarded(nbytes, at_end=True):
    """Allocates `nbytes` that end at a guard page, or start at one if not `at_end`."""
    usable_bytes = round_up(nbytes, mmap.PAGESIZE)
    pages = np.frombuffer(mmap.mmap(-1, usable_bytes + 2 * mmap.PAGESIZE), np.uint8)
    # 0xFF is a NaN in every dtype. With two fill values, an uninitialized read makes runs differ.
    pages[:] = 0xFF if at_end else 0x3C
    for start in (0, usable_bytes + mmap.PAGESIZE):
        assert _libc.mprotect(ctypes.c_void_p(pages.ctypes.data + start), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (usable_bytes - nbytes if at_end else 0)
    return pages[start : start + nbytes]


class Library:
    """The kernels of several programs of one target, compiled together."""

    def __init__(self, programs, flags=("-O2",), directory=None, compiler="cc"):
        self.programs = programs
        offsets, size = {}, 0
        for program in programs:
            for buffer, allocation in program.allocations.items():
                if allocation.space is MemorySpace.CONSTANT and buffer not in offsets:
                    offsets[buffer], size = size, size + round_up(buffer.nbytes, 64)
        self.constants = allocate_guarded(size)
        for buffer, offset in offsets.items():
            self.constants[offset : offset + buffer.nbytes] = buffer.data.reshape(-1).view(np.uint8)
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = Path(directory or temporary_directory)
            files = generate_kernel_files("kernels", programs, offsets)
            for name, text in files.items():
                (directory / name).write_text(text)
            options = ["-std=c11", "-fPIC", "-Wall", "-Wextra", "-Werror", *flags]
            options += [*programs[0].target.flags, f"-I{RUNTIME_DIRECTORY / 'include'}"]
            commands = [[compiler, "-c", *options, name] for name in files]
            if "clang" not in compiler:  # clang has other warnings than gcc
                commands.append(["clang", "-fsyntax-only", *options, *files])
            with ThreadPoolExecutor(2) as pool:
                list(pool.map(lambda command: _compile(command, directory), commands))
            objects = [name.removesuffix(".c") + ".o" for name in files]
            _compile([compiler, "-shared", *objects, "-lm", "-o", "kernels.so"], directory)
            self.code = ctypes.CDLL(str(directory / "kernels.so"))

    def run(self, index, inputs, threads=1, at_end=True):
        """Takes and returns logical arrays. The batch size is that of the first batched input."""
        program = self.programs[index]
        graph = program.problem.graph
        pairs = list(zip(graph.inputs, inputs, strict=True))
        batch = next((len(array) for value, array in pairs if value.type.batched), 1)
        types = {value: value.type.with_batch(batch) for value in graph.inputs + graph.outputs}
        memory = {value: allocate_guarded(type.nbytes, at_end) for value, type in types.items()}
        for value, array in pairs:
            stored = to_storage(np.asarray(array, value.type.dtype.numpy), value.type.layout)
            if value.type.layout is Layout.BLOCKED:
                stored = stored.copy()
                stored[to_storage(np.ones(array.shape, bool), Layout.BLOCKED) == 0] = np.nan
            memory[value][:] = stored.reshape(-1).view(np.uint8)
        original_inputs = {value: memory[value].copy() for value in graph.inputs}

        arrays = [memory[value] if value else None for value in program.problem.tensors]
        self.call(index, arrays, batch, threads, at_end)

        assert all(np.array_equal(memory[v], original_inputs[v]) for v in original_inputs), (
            "an input was changed"
        )
        outputs = []
        for value in graph.outputs:
            stored = memory[value].view(value.type.dtype.numpy)
            outputs.append(from_storage(stored, types[value]).copy())
            zero_padded = to_storage(outputs[-1], value.type.layout)
            assert zero_padded.tobytes() == stored.tobytes(), "unused lanes are not zero"
        return tuple(outputs)

    def call(self, index, arrays, batch=1, threads=1, at_end=True):
        """Runs a program on `arrays` in storage layout. Returns the packed weights."""
        program = self.programs[index]
        size = program.fixed_bytes + batch * program.bytes_per_batch_element
        workspace = allocate_guarded(size + (threads - 1) * program.thread_bytes, at_end)
        weights = allocate_guarded(program.packed_bytes, at_end)
        addresses = [None if array is None else array.ctypes.data for array in arrays]
        tensors = (ctypes.c_void_p * len(addresses))(*addresses)
        pointers = (array.ctypes.data for array in (weights, self.constants, workspace))
        call = Call(ctypes.addressof(tensors), *pointers, batch, threads, _run_tasks_in_reverse)
        for phase in ("pack", "run") if program.pack else ("run",):
            self.code[get_entry_name("kernels", index, phase)](ctypes.byref(call))
        return weights


def _compile(command, directory):
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[:4000]


def build_library(problems, target=None, options=None):
    target = target or get_native_target()
    return Library([lower_problem(problem, target, options) for problem in problems])


def run_problems(problems, inputs, target=None, threads=1):
    """The outputs of each problem, given a list of inputs for each."""
    library = build_library(problems, target)
    return [library.run(index, arrays, threads) for index, arrays in enumerate(inputs)]


def create_random_inputs(problem, seed=0, batch=3):
    rng = np.random.default_rng(seed)
    types = [value.type.with_batch(batch) for value in problem.graph.inputs]
    return [rng.standard_normal(t.shape, np.float32).astype(t.dtype.numpy) for t in types]


def assert_accurate(problem, inputs, outputs):
    graph = problem.graph
    expected_outputs = reference.evaluate_graph(graph, inputs)
    for value, actual, expected in zip(graph.outputs, outputs, expected_outputs, strict=True):
        relaxed_accuracy = any(getattr(node.op, "relaxed_accuracy", False) for node in graph.nodes)
        result = reference.measure_accuracy(actual, expected, value.type.dtype, relaxed_accuracy)
        is_within_model_tolerance = (
            problem.operator == MODEL and result.relative_l2 <= reference.MODEL_L2_TOLERANCE
        )
        if not result.is_within_bound and len(graph.nodes[0].outputs) == 1:
            result = reference.measure_accuracy(
                actual,
                expected,
                value.type.dtype,
                relaxed_accuracy,
                _compute_term_magnitudes(graph, inputs, expected),
            )
        assert result.is_within_bound or is_within_model_tolerance, (
            f"{problem.name}: {value.name}: {result}"
        )


def _compute_term_magnitudes(graph, inputs, expected):
    """The magnitudes of the first node's summed terms, if they have the shape of `expected`."""
    arrays_by_value = dict(zip(graph.inputs, inputs, strict=True))
    arrays = [np.asarray(arrays_by_value.get(v, v.data), np.float64) for v in graph.nodes[0].inputs]
    with np.errstate(all="ignore"):
        terms = graph.nodes[0].op.compute_magnitudes(arrays)
    return terms[0] if terms and terms[0].shape == expected.shape else None


def create_structured_inputs(problem, seed, pattern=None):
    """Noise, with `pattern` applied to the first input. By default `seed` selects the pattern."""
    first, *others = create_random_inputs(problem, seed)
    graph = problem.graph
    patterns = list_patterns(*(value.type.dtype for value in graph.inputs + graph.outputs))[1:]
    return [apply_pattern(pattern or patterns[seed % len(patterns)], first, seed), *others]


def check_program(library, index, arrays=None):
    """Checks the error bounds, and that one and three threads give bitwise equal outputs."""
    problem = library.programs[index].problem
    arrays = arrays or create_random_inputs(problem, index)
    outputs = library.run(index, arrays)
    assert_accurate(problem, arrays, outputs)
    locality = reference.measure_locality(problem.graph, arrays, outputs[0])
    assert locality is None or locality <= 1, f"{problem.name}: {locality} of the locality bound"
    threaded_outputs = library.run(index, arrays, threads=3, at_end=False)
    is_equal = [a.tobytes() == b.tobytes() for a, b in zip(outputs, threaded_outputs, strict=True)]
    assert all(is_equal), f"{problem.name}: depends on the thread count"


def check_library(library, inputs=None):
    for index in range(len(library.programs)):
        check_program(library, index, inputs and inputs[index])


def check_structured_inputs(library, first_seed=0):
    """Checks each program on noise, and on one structured pattern in round-robin order."""
    for index, program in enumerate(library.programs):
        check_program(library, index)
        check_program(library, index, create_structured_inputs(program.problem, first_seed + index))


def check_problems(problems, inputs=None, target=None, options=None):
    check_library(build_library(problems, target, options), inputs)
