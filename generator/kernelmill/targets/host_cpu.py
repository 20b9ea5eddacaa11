"""The architecture and the instruction-set features of this process."""

import ctypes
import platform
import sys
from functools import cache

from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

_ARCHITECTURE_ALIASES = {"amd64": "x86_64", "arm64": "aarch64"}

# From Linux's arch/riscv/include/uapi/asm/{unistd,hwprobe}.h.
_RISCV_HWPROBE_SYSCALL = 258
_RISCV_HWPROBE_KEY_IMA_EXT_0 = 4
_RISCV_HWPROBE_IMA_V = 1 << 2

_MIN_AVX512_DARWIN_VERSION = (21, 3)  # as in runtime/src/cpu.c


@cache
def get_architecture() -> str:
    """A 64-bit kernel reports its own architecture to a 32-bit process too."""
    machine = platform.machine().lower()
    architecture = _ARCHITECTURE_ALIASES.get(machine, machine)
    return architecture if sys.maxsize > 2**32 else f"32-bit {architecture}"


@cache
def get_features() -> frozenset[str]:
    """By NumPy's names, without those that NumPy reports and the runtime would reject."""
    features = {name for name, is_present in __cpu_features__.items() if is_present}
    if "RVV" in features and not _has_ratified_rvv():
        features.remove("RVV")
    if sys.platform == "darwin" and _get_kernel_version() < _MIN_AVX512_DARWIN_VERSION:
        features.discard("AVX512F")
    return frozenset(features)


def _has_ratified_rvv() -> bool:
    """Vendors' kernels set V in AT_HWCAP, which NumPy reads, for the incompatible 0.7.1 too."""
    key_and_value = (ctypes.c_int64 * 2)(_RISCV_HWPROBE_KEY_IMA_EXT_0, 0)
    syscall_number, pair_count, zero = map(ctypes.c_long, (_RISCV_HWPROBE_SYSCALL, 1, 0))
    status = ctypes.CDLL(None).syscall(syscall_number, key_and_value, pair_count, zero, None, zero)
    return bool(status == 0 and key_and_value[1] & _RISCV_HWPROBE_IMA_V)


def _get_kernel_version() -> tuple[int, ...]:
    return tuple(map(int, platform.release().split(".")[:2]))
