"""kernelmill's contender for an operator case: `km_run`, called as a deployed program calls it."""

import ctypes
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.cases import Case
from benchmarks.timing import Contender
from kernelmill.api.array_descriptors import DenseArraySpec
from kernelmill.api.ndarrays import create_allocator
from kernelmill.execution import build, native
from kernelmill.ir.layouts import from_storage, to_storage
from kernelmill.ir.problem import Problem

# With a first input smaller than this, one call is too short to time from Python.
_SMALL_INPUT_BYTES = 2**16
_SMALL_INPUT_CALL_COUNT = 50


def build_library(case: Case) -> Path:
    """Builds one library per case, so that any selection of cases hits a full build's cache."""
    return build.build_operators([case.create_problem(variant) for variant in case.variants])


def load_specializations(case: Case) -> dict[str, native.Specialization]:
    return {
        specialization.name: specialization
        for specialization in native.Library(build_library(case)).select_specializations()
    }


@cache
def _load_repeat_run():
    source = Path(__file__).with_name("repeat.c").read_text()
    return ctypes.CDLL(str(build.compile_files({"src/repeat.c": source}))).repeat_run


def create_contender(
    problem: Problem,
    specialization: native.Specialization,
    arrays: Mapping[str, np.ndarray],
    threads: int,
) -> Contender:
    graph = problem.graph
    first_input = next(iter(arrays.values()))
    batch = len(first_input) if graph.inputs[0].type.batched else 1
    types = [value.type.with_batch(batch) for value in graph.inputs + graph.outputs]
    array_specs = (DenseArraySpec(type.storage_shape, type.dtype.numpy) for type in types)
    buffers, addresses = zip(
        *(create_allocator(array_spec)() for array_spec in array_specs), strict=True
    )
    for buffer, type, array in zip(buffers, types, arrays.values(), strict=False):
        buffer[...] = to_storage(array, type.layout)
    outputs = list(zip(buffers, types, strict=True))[len(arrays) :]
    for buffer, _ in outputs:
        buffer.view(np.uint8).fill(0xFF)  # A NaN in every dtype.

    plan = specialization.create_plan(batch, threads)
    packed_weights = plan.pack(addresses) if problem.weights else None
    context, workspace = plan.create_context(packed_weights)
    pointers = plan.pointers.pack(*addresses)
    call_count = _SMALL_INPUT_CALL_COUNT if first_input.nbytes < _SMALL_INPUT_BYTES else 1
    repeat_run, km_run = _load_repeat_run(), specialization.library.runtime.km_run

    def run(_keep_alive=(buffers, packed_weights, workspace)):
        if repeat_run(km_run, plan.handle, pointers, context, call_count):
            plan.run(addresses, packed_weights)  # Raises an error with the runtime's message.

    notes = {"algorithm": specialization.algorithms}
    return Contender(
        run, lambda _: [from_storage(*output) for output in outputs], call_count, notes
    )
