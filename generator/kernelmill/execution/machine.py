"""Measures the host's roofline: peak FMA throughput and copy bandwidth."""

import ctypes
import os
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from kernelmill.resources import RUNTIME_DIRECTORY
from kernelmill.targets.target import Target
from kernelmill.toolchain.host import compile_and_link

_SOURCE = Path(__file__).with_name("harness") / "limits.c"
_SAMPLE_SECONDS = 0.01
_SAMPLE_COUNT = 5
_MAX_COPY_BYTES = 2**28  # larger than any cache


@cache
def measure_fma_peak(target: Target, thread_count: int = 1) -> float:
    """Returns floating-point operations per second."""
    loop = _load_loop_library(target).km_run_fma_loop
    loop.restype = ctypes.c_double
    sinks = [(ctypes.c_float * 3)(0.5, 1, 0) for _ in range(thread_count)]
    return _measure_best_rate([partial(_call_loop, loop, (sink,)) for sink in sinks])


def measure_copy_rate(target: Target, nbytes: int, thread_count: int = 1) -> float:
    """Returns bytes read plus written per second, for a copy with about `nbytes` of traffic."""
    return _measure_copy_rate(
        target, min(2 ** round(np.log2(max(nbytes, 1024))), _MAX_COPY_BYTES), thread_count
    )


@cache
def _measure_copy_rate(target: Target, nbytes: int, thread_count: int) -> float:
    loop = _load_loop_library(target).km_run_copy_loop
    loop.restype = ctypes.c_double
    size = ctypes.c_size_t(nbytes // 2 // thread_count)
    buffers = np.ones((thread_count, 2, size.value), np.uint8)
    return _measure_best_rate(
        [
            partial(_call_loop, loop, (first.ctypes, second.ctypes, size))
            for first, second in buffers
        ]
    )


def _call_loop(
    loop: Callable[..., float], arguments: Sequence[object], iteration_count: int
) -> float:
    return loop(ctypes.c_long(iteration_count), *arguments)


def _measure_best_rate(workers: Sequence[Callable[[int], float]]) -> float:
    """Runs each worker on a thread. A worker takes an iteration count and returns its work done."""
    rates: list[float] = []
    iteration_count, cores = 1, sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else [0]
    with ThreadPoolExecutor(len(workers)) as pool:
        while len(rates) < _SAMPLE_COUNT:
            start = time.perf_counter()
            jobs = [
                pool.submit(_run_on_core, *pair, iteration_count)
                for pair in zip(cycle(cores), workers)
            ]
            work = sum(job.result() for job in jobs)
            seconds = time.perf_counter() - start
            if seconds < _SAMPLE_SECONDS:
                iteration_count, rates = iteration_count * 2, []
            else:
                rates.append(work / seconds)
    return max(rates)


def _run_on_core(core: int, worker: Callable[[int], float], iteration_count: int) -> float:
    """Pins the thread: a virtual machine may otherwise schedule two short jobs on one core."""
    if sys.platform == "linux":
        os.sched_setaffinity(0, {core})
    return worker(iteration_count)


@cache
def _load_loop_library(target: Target) -> ctypes.CDLL:
    header = f'-DKM_HEADER="kernelmill/simd/{target.header}"'
    sources = {_SOURCE: [*target.flags, f"-I{RUNTIME_DIRECTORY / 'include'}", header]}
    with TemporaryDirectory() as directory:
        return ctypes.CDLL(
            str(compile_and_link(_SOURCE.parent, sources, Path(directory, "limits.so")))
        )
