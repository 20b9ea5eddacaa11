"""A library's constants as one image: a header, then each distinct constant once.

runtime/src/weights.c checks the header, and docs/c-api.md describes it.
"""

import hashlib
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from kernelmill.ir.program import MemorySpace, Program
from kernelmill.ir.tensor import round_up
from kernelmill.ir.view import Buffer

HEADER_BYTES = 64
FORMAT_VERSION = 1
MAX_ARRAY_BYTES = 2**20  # a compiler needs about a second, and 100 MB, for each MiB of array
MAX_LINKED_BYTES = 2**31 - 2**27  # relative addresses span 2 GiB, which the program shares

_WORDS_PER_LINE = 8
_CHECKSUM_BLOCK_BYTES = 2**18


class WeightStorage(StrEnum):
    """How the constants are stored."""

    AUTO = "auto"  # arrays if they are small, else linked
    ARRAYS = "arrays"  # in ISO C
    LINKED = "linked"  # a weight file, which the assembler includes
    FILE = "file"  # a weight file, which the program maps and passes to each run


@dataclass(frozen=True)
class Checksum:
    """As `km_checksum` in runtime/include/kernelmill/checksum.h."""

    word_count: int
    sum: int
    sum_of_sums: int


@dataclass(frozen=True)
class Constants:
    offsets: dict[Buffer, int]  # from the end of the header
    segments: tuple[bytes | memoryview, ...]  # views of the buffers' own arrays, and padding
    digest: str
    nbytes: int  # with the header; 0 if there are no constants

    @property
    def has_only_words(self) -> bool:
        """Whether every element has 32 bits, so that an array of words suits any byte order."""
        return all(buffer.data is not None and buffer.data.itemsize == 4 for buffer in self.offsets)

    def compute_checksum(self) -> Checksum:
        word_count = total = sum_of_sums = 0
        remainder = b""
        for segment in self.segments:
            for start in range(0, len(segment), _CHECKSUM_BLOCK_BYTES):
                block = remainder + segment[start : start + _CHECKSUM_BLOCK_BYTES]
                words = np.frombuffer(block, "<u4", len(block) // 4)
                remainder = block[words.nbytes :]
                word_count += len(words)
                sum_of_sums += total * len(words) + int(words.cumsum(dtype=np.uint64).sum())
                total += int(words.sum(dtype=np.uint64))
        return Checksum(word_count, total % 2**64, sum_of_sums % 2**64)

    def create_image(self, build: tuple[int, int]) -> tuple[bytes | memoryview, ...]:
        header = struct.pack("<8s4IQ", b"KMWEIGHT", FORMAT_VERSION, 0, *build, self.nbytes)
        return (header.ljust(HEADER_BYTES, b"\0"), *self.segments)

    def format_lines(self, build: tuple[int, int]) -> list[str]:
        """The image as the lines of an initialiser of 32-bit words."""
        words = np.frombuffer(b"".join(self.create_image(build)), "<u4")
        return [
            ", ".join(f"0x{word:08x}" for word in words[i : i + _WORDS_PER_LINE].tolist())
            for i in range(0, len(words), _WORDS_PER_LINE)
        ]


def collect_constants(programs: Sequence[Program]) -> Constants:
    alignment = max(program.target.alignment for program in programs)
    offsets: dict[Buffer, int] = {}
    by_content: dict[bytes, int] = {}
    segments: list[bytes | memoryview] = []
    size = 0
    for program in programs:
        for buffer, allocation in program.allocations.items():
            if allocation.space is not MemorySpace.CONSTANT or buffer in offsets:
                continue
            assert buffer.data is not None
            data = np.ascontiguousarray(buffer.data).reshape(-1).view(np.uint8).data
            content = hashlib.sha256(data).digest()
            if content not in by_content:
                by_content[content] = size
                padded = round_up(len(data), alignment)
                segments += [data, bytes(padded - len(data))]
                size += padded
            offsets[buffer] = by_content[content]
    digest = hashlib.sha256(b"".join(by_content)).hexdigest()
    return Constants(offsets, tuple(segments), digest, HEADER_BYTES + size if size else 0)
