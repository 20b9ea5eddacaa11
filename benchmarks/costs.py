"""The overheads of the Python API: warm calls, first calls and model builds."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import kernelmill
from benchmarks import models, ours
from benchmarks.timing import Contender, Measurement, time_contender
from kernelmill.api import ndarrays
from kernelmill.api.functions import OPERATORS
from kernelmill.execution import native

LIMITS_MS = {"overhead": 0.010, "first-call": 2e3, "build": 60e3}
MEMORY_LIMIT_MB = 800

_SMALL_CALLS = {  # Tensor shapes, and a function from the tensors to the argument list.
    "conv2d": ([(1, 8, 4, 4), (16, 8, 3, 3), (16,)], lambda x, w, b: (x, w, b, 1, 1)),
    "fused_group_norm_silu": ([(1, 8, 4, 4), (8,), (8,)], lambda x, w, b: (x, 2, w, b)),
    "affine_grid": ([(1, 2, 3)], lambda theta: (theta, (1, 1, 8, 8))),
    "mhc_pre": ([(1, 4, 16), (24, 64), (3,), (24,), (4, 16)], lambda *tensors: tensors),
}
_LARGE_CALLS = {
    "conv2d": ([(1, 64, 56, 56), (64, 64, 3, 3), (64,)], _SMALL_CALLS["conv2d"][1]),
    "conv3d": ([(1, 32, 16, 16, 16), (32, 32, 3, 3, 3), (32,)], _SMALL_CALLS["conv2d"][1]),
    "fused_group_norm_silu": ([(1, 512, 64, 64), (512,), (512,)], lambda x, w, b: (x, 32, w, b)),
    "mhc_pre": ([(1, 4, 4096), (24, 16384), (3,), (24,), (4, 4096)], _SMALL_CALLS["mhc_pre"][1]),
}


def _create_measurement(
    group: str, case: str, contender: str, ms: float, **notes: float
) -> Measurement:
    return Measurement(group, case, contender, True, 1, ms, 0.0, True, notes)


def measure_call_overhead(budget: float) -> Iterator[Measurement]:
    """The time of a warm Python call minus the time of the same kernel called from C."""
    import torch

    kernelmill.set_num_threads(1)
    for name, (shapes, make_arguments) in _SMALL_CALLS.items():
        arrays = [np.ones(shape, np.float32) for shape in shapes]
        function, operator = getattr(kernelmill, name), OPERATORS[name]
        tensors, settings = operator.bind_arguments(function, *make_arguments(*arrays))
        problem = operator.get_problem(
            operator.resolve_call(operator.describe_arrays(ndarrays, tensors), settings)
        )
        arrays_by_name = {
            value.name: x for value, x in zip(problem.graph.inputs, arrays, strict=True)
        }
        kernel_ms, _ = time_contender(
            ours.create_contender(problem, native.get_specialization(problem), arrays_by_name, 1),
            budget,
        )
        for backend, convert in (("NumPy", np.asarray), ("PyTorch", torch.from_numpy)):
            call = partial(function, *make_arguments(*map(convert, arrays)))
            ms, _ = time_contender(Contender(call, lambda _: []), budget)
            yield _create_measurement("overhead", f"warm {name}", backend, ms - kernel_ms)


@contextmanager
def _use_empty_cache() -> Iterator[None]:
    """Gives processes started inside the context an empty kernel cache."""
    saved_environment = dict(os.environ)
    with TemporaryDirectory() as directory:
        os.environ["KERNELMILL_CACHE"] = directory
        try:
            yield
        finally:
            os.environ.clear()
            os.environ.update(saved_environment)


def _time_first_call(name: str) -> float:
    shapes, make_arguments = _LARGE_CALLS[name]
    arguments = make_arguments(*(np.ones(shape, np.float32) for shape in shapes))
    start = time.perf_counter()
    getattr(kernelmill, name)(*arguments)
    return 1e3 * (time.perf_counter() - start)


def measure_first_calls() -> Iterator[Measurement]:
    """Times each first call in a new process."""
    for name in _LARGE_CALLS:
        with _use_empty_cache():
            for cache_state in ("empty cache", "cached"):
                ms = models.call_in_new_process(_time_first_call, name)
                yield _create_measurement("first-call", f"first {name}", cache_state, ms)


def measure_build_time(name: str, directory: Path) -> Iterator[Measurement]:
    path = models.get_model_path(name, directory)
    with _use_empty_cache():
        seconds, peak_mb = models.call_in_new_process(models.time_build, path)
    yield _create_measurement(
        "build", f"{name}, from ONNX to library", "empty cache", 1e3 * seconds, peak_mb=peak_mb
    )
