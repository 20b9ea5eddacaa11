"""Compilers, CMake and emulators. The only package that starts subprocesses."""

from kernelmill.toolchain.host import build_shared_library, find_host_compiler
from kernelmill.toolchain.process import MissingToolError, get_core_count

__all__ = ["MissingToolError", "build_shared_library", "find_host_compiler", "get_core_count"]
