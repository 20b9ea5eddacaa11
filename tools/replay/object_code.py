"""Hashes the instructions and data that a target's compiler generates."""

import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from tools.replay import adapter
from tools.replay.hashing import get_cached, hash_c_files, hash_parts
from tools.replay.normalize import normalize_assembly

HOST_COMPILER = "cc"
_CORTEX_M = "arm-none-eabi-gcc -mfloat-abi=hard --specs=picolibc.specs -mcpu="
_CROSS_COMPILERS = {  # as in runtime/toolchains
    "neon": "aarch64-linux-gnu-gcc",
    "rvv": "clang-19 --target=riscv64-linux-gnu",
    **{name: _CORTEX_M + name for name in ("cortex-m4", "cortex-m7", "cortex-m55")},
}


@cache
def get_compiler_version(program: str) -> str:
    return subprocess.check_output([program, "--version"], text=True)


def hash_object_code(
    source: str, tokens: Sequence[str], target_name: str, cache_directory: Path
) -> str:
    """Stops at assembly, where symbols are easy to replace in the same way on every target."""
    command = _CROSS_COMPILERS.get(target_name, HOST_COMPILER).split()
    command += [*adapter.get_compiler_flags(target_name), "-std=c11", "-O2", "-fno-verbose-asm"]
    include_directory = adapter.RUNTIME_DIRECTORY / "include"

    def compile_source() -> str:
        arguments = [f"-I{include_directory}", "-S", "-o", "-", "-x", "c", "-"]
        assembly = subprocess.check_output([*command, *arguments], input=source, text=True)
        return hash_parts([normalize_assembly(assembly)])

    # The key has the real identifiers: a cache hit must not assume that a rename is harmless.
    toolchain = [*command, get_compiler_version(command[0]), hash_c_files(include_directory)]
    return get_cached(cache_directory, [target_name, *toolchain, " ".join(tokens)], compile_source)
