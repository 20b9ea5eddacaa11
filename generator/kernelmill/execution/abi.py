"""kernelmill.h and pool.h for ctypes. tests/execution/test_native.py checks that they match."""

import ctypes
import struct
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int32, c_size_t, c_ssize_t, c_uint8, c_uint32
from ctypes import c_void_p as pointer
from enum import IntFlag
from typing import Any

VERSION = 1

# Upper bounds on the sizes of km_plan, km_error and km_pool, which are opaque here.
PLAN_BYTES = 1024
ERROR_BYTES = 1024
POOL_BYTES = 4096
MAX_THREADS = 256

# km_context: the workspace and its size, the weights and their size, the threads, and no trace.
CONTEXT = struct.Struct(f"PNPNP{struct.calcsize('PP')}x")


class Flag(IntFlag):
    PRESENT = 1
    OUTPUT = 2
    BATCHED = 4


class TensorType(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("shape", POINTER(c_int32)),
        ("bytes", c_size_t),
        ("dtype", c_uint8),
        ("layout", c_uint8),
        ("rank", c_uint8),
        ("flags", c_uint8),
    )


class Specialization(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("target", c_char_p),
        ("algorithms", c_char_p),
        ("tensors", POINTER(TensorType)),
        ("attributes", POINTER(c_uint32)),
        ("pack", pointer),
        ("run", pointer),
        ("packed_bytes", c_size_t),
        ("fixed_bytes", c_size_t),
        ("item_bytes", c_size_t),
        ("thread_bytes", c_size_t),
        ("key", c_uint32),
        ("id", c_uint32),
        ("tensor_count", c_int32),
        ("op", c_uint8),
        ("cpu", c_uint8),
        ("alignment", c_uint8),
        ("has_checksum", c_uint8),
    )


class Library(ctypes.Structure):
    _fields_ = (
        ("abi_version", c_uint32),
        ("name", c_char_p),
        ("specializations", POINTER(POINTER(Specialization))),
        ("count", c_int32),
        ("build", c_uint32 * 2),
        ("constants", pointer),
        ("constants_bytes", c_size_t),
        ("verify_constants", pointer),
    )


_FUNCTIONS: dict[str, tuple[Any, ...]] = {  # the return type, then the argument types
    "km_cpu_supports": (c_bool, c_int),
    "km_plan_specialization": (c_int, pointer, pointer, c_int, c_ssize_t, pointer),
    "km_workspace_size": (c_size_t, pointer, c_int, c_bool),
    "km_packed_size": (c_size_t, pointer),
    "km_pack": (c_int, pointer, pointer, pointer, c_size_t, pointer, pointer),
    "km_pool_start": (c_int, pointer, c_int, pointer),
    "km_pool_stop": (None, pointer),
    "calloc": (pointer, c_size_t, c_size_t),
    "free": (None, pointer),
}


def declare_functions(runtime: ctypes.CDLL) -> ctypes.CDLL:
    """Sets the prototypes of the runtime's functions. ctypes releases the GIL during each call.

    `km_run` has none: it takes only `bytes` and ctypes arrays, which are passed faster without one.
    """
    for name, (return_type, *argument_types) in _FUNCTIONS.items():
        function = getattr(runtime, name)
        function.restype, function.argtypes = return_type, argument_types
    return runtime
