"""Interleaved timing, and the record of one measurement."""

import ctypes
import os
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

# More rounds make it likelier that each contender is timed once without interference.
MIN_ROUND_COUNT, MAX_ROUND_COUNT = 4, 12
MIN_CALLS_PER_ROUND = 4  # Of the fastest contender, so that the median is of warm calls.
LONG_RUN_MS = 2000  # A run this long is stable enough to time once.

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@dataclass(frozen=True)
class Contender:
    """Ready to run: compiled, with its weights prepared and its inputs in its own layout."""

    run: Callable[[], Any]
    get_outputs: Callable[[Any], Sequence[np.ndarray]]  # From `run`'s result, in logical shapes.
    call_count: int = 1  # Kernel calls per `run`.
    notes: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Measurement:
    group: str
    case: str
    contender: str  # A peer or a kernelmill variant.
    is_ours: bool
    threads: int
    ms: float
    error: float  # Relative L2.
    is_correct: bool
    notes: dict[str, Any] = field(default_factory=dict)


def disable_peer_telemetry() -> None:
    """Call before importing any peer."""
    os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    sys.modules["openvino_telemetry"] = None  # OpenVINO then uses its own stub


def retain_freed_memory() -> None:
    """Makes glibc keep freed memory. Page faults would cost more than many of the kernels."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def _wait_for_idle_threads() -> None:
    """Waits until no thread spins, so that one contender's workers do not slow down the next."""
    for _ in range(60):
        start = time.process_time()
        time.sleep(0.004)
        if time.process_time() - start < 0.001:
            return


@contextmanager
def _pin_threads() -> Iterator[None]:
    """Pins the caller and the workers to different cores.

    A virtual machine may leave a woken worker on its caller's core, which halves its speed.
    """
    cores, caller = os.sched_getaffinity(0), threading.get_native_id()

    def set_affinities(caller_cores: set[int], worker_cores: set[int]) -> None:
        for thread in map(int, os.listdir("/proc/self/task")):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread, caller_cores if thread == caller else worker_cores)

    set_affinities({min(cores)}, cores - {min(cores)} or cores)
    try:
        yield
    finally:
        set_affinities(cores, cores)


Timing = tuple[float, Sequence[np.ndarray]]  # Milliseconds per call, and the outputs of one call.


def time_contender(contender: Contender, budget: float) -> Timing:
    return time_interleaved([contender], budget)[0]


def time_interleaved(contenders: Sequence[Contender], budget: float) -> list[Timing]:
    warm_up_timings = [warm_up(contender, budget / MIN_ROUND_COUNT) for contender in contenders]
    affordable_round_count = max(
        (int(1e3 * budget / (MIN_CALLS_PER_ROUND * ms)) for ms, _ in warm_up_timings), default=0
    )
    round_count = min(max(affordable_round_count, MIN_ROUND_COUNT), MAX_ROUND_COUNT)
    times = get_min_times(
        [partial(time_round, contender, budget / round_count) for contender in contenders],
        round_count,
    )
    return [(ms, outputs) for ms, (_, outputs) in zip(times, warm_up_timings, strict=True)]


def get_min_times(timers: Sequence[Callable[[], float]], round_count: int) -> list[float]:
    """The minimum of each timer over interleaved rounds, because a shared core's speed drifts."""
    min_times = [0.0] * len(timers)
    for _ in range(round_count):
        for i, timer in enumerate(timers):
            if min_times[i] < LONG_RUN_MS:
                ms = timer()
                min_times[i] = min(min_times[i] or ms, ms)
    return min_times


def warm_up(contender: Contender, seconds: float) -> Timing:
    median, result = _time_repeatedly(contender.run, seconds)
    _wait_for_idle_threads()
    return 1e3 * median / contender.call_count, contender.get_outputs(result)


def time_round(contender: Contender, seconds: float) -> float:
    """The median milliseconds per call."""
    with _pin_threads():
        median, _ = _time_repeatedly(contender.run, seconds)
    _wait_for_idle_threads()
    return 1e3 * median / contender.call_count


def _time_repeatedly(run: Callable[[], Any], seconds: float) -> tuple[float, Any]:
    times, deadline = [], time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        result = None  # Frees the memory for the next call.
        start = time.perf_counter()
        result = run()
        times.append(time.perf_counter() - start)
    return statistics.median(times), result
