"""Reads the flash and RAM usage of compiled code."""

import mmap
from dataclasses import dataclass
from pathlib import Path

from kernelmill.toolchain.process import require_program, run_process

# GCC's symbol for an object without machine code; an archive member that is LLVM bitcode.
_LTO_MARKERS = (b"__gnu_lto_slim", b"`\nBC\xc0\xde")


@dataclass(frozen=True)
class MemorySizes:
    flash_bytes: int  # code, constants and the initial values of variables
    ram_bytes: int  # variables


def read_memory_sizes(binary: Path) -> MemorySizes:
    """`binary` is an executable or an archive, for any architecture."""
    totals = run_process(
        [require_program("size", "binutils"), "--totals", binary.absolute()]
    ).splitlines()[-1]
    text, data, bss = map(int, totals.split()[:3])
    return MemorySizes(text + data, data + bss)


def has_lto_objects(archive: Path) -> bool:
    """LTO objects are compiled to machine code only at link time, so their size is unknown."""
    with archive.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return any(data.find(marker) >= 0 for marker in _LTO_MARKERS)
