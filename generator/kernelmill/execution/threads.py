"""The thread count of calls, and the runtime's thread pools."""

import ctypes
import os
import weakref
from functools import lru_cache
from numbers import Integral

from kernelmill.errors import create_mismatch_error
from kernelmill.execution import abi
from kernelmill.execution.cpu_quota import read_cpu_quota
from kernelmill.execution.forking import defer_forks

MAX_IDLE_POOLS = 4

_thread_count = 0  # until first use


def get_num_threads() -> int:
    """Returns the count set, or else KERNELMILL_NUM_THREADS, OMP_NUM_THREADS or the core count."""
    if not _thread_count:
        set_num_threads(_get_default_thread_count())
    return _thread_count


def set_num_threads(count: int) -> None:
    """Sets the thread count of all later calls in this process. Results do not depend on it."""
    global _thread_count
    _thread_count = validate_thread_count("count", count)


def validate_thread_count(name: str, count: object) -> int:
    if not isinstance(count, Integral) or not 1 <= int(count) <= abi.MAX_THREADS:
        raise create_mismatch_error(
            name, f"a number of threads from 1 to {abi.MAX_THREADS}", repr(count)
        )
    return int(count)


@defer_forks()
def _get_default_thread_count() -> int:
    from kernelmill.toolchain import get_core_count

    if kernelmill_setting := os.environ.get("KERNELMILL_NUM_THREADS", "").strip():
        return validate_thread_count(
            "KERNELMILL_NUM_THREADS",
            int(kernelmill_setting) if kernelmill_setting.isdecimal() else kernelmill_setting,
        )
    # Dask, Ray and joblib set OMP_NUM_THREADS to divide the cores among their workers.
    # It may list one count per nesting level.
    omp_setting = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    count = int(omp_setting) if omp_setting.isdecimal() else 0
    return min(count or min(get_core_count(), read_cpu_quota() or abi.MAX_THREADS), abi.MAX_THREADS)


class Pool:
    """A `km_pool`. Its workers stop when the last reference to this object is dropped."""

    def __init__(self, runtime: ctypes.CDLL, thread_count: int) -> None:
        self.address = 0  # of its `km_threads`; null runs everything on the calling thread
        if thread_count > 1:
            # Uses calloc because Python frees its own memory at exit, while the workers still run.
            address = runtime.calloc(1, abi.POOL_BYTES)
            weakref.finalize(self, _destroy_pool, runtime, address).atexit = False
            if runtime.km_pool_start(address, thread_count, None) == 0:
                self.address = address


def _destroy_pool(runtime: ctypes.CDLL, address: int) -> None:
    runtime.km_pool_stop(address)
    runtime.free(address)


@lru_cache(MAX_IDLE_POOLS)
def get_pool(runtime: ctypes.CDLL, thread_count: int) -> Pool:
    """The caller must keep the result alive for as long as it uses the address."""
    return Pool(runtime, thread_count)
