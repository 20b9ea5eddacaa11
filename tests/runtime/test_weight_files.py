"""The format, the checksum and the byte order of weights."""

from itertools import accumulate

import numpy as np
import pytest

from kernelmill.codegen import weights
from kernelmill.codegen.weights import WeightStorage
from kernelmill.ir.graph import Value
from kernelmill.ir.tensor import DType, TensorType
from kernelmill.resources import RUNTIME_DIRECTORY
from support.graphs import GraphBuilder
from support.libraries import generate_library, lower_problems, run_command

# Written by the first release, for `create_add_problem` with the constants 0 to 15.
FORMAT_1_FILE = bytes.fromhex(
    "4b4d574549474854010000000000000091a668fe752d216f8000000000000000"
    "0000000000000000000000000000000000000000000000000000000000000000"
    "000000000000803f0000004000004040000080400000a0400000c0400000e040"
    "0000004100001041000020410000304100004041000050410000604100007041"
)
BUILD_HASH = slice(16, 24)

MAIN = r"""
#include <stdio.h>

#include "net.h"

int main(int argc, char **argv) {
    static _Alignas(64) char file[NET_WEIGHTS_BYTES];
    static float x[16], y[16];
    km_context context = {.weights = file};
    context.weights_bytes = fread(file, 1, sizeof file, fopen(argv[argc - 1], "rb"));
    km_error error;
    if (net_run(x, y, &context, &error)) {
        return puts(error.message);
    }
    for (int i = 0; i < 16; i++) {
        printf("%g ", y[i]);
    }
}
"""


def create_add_problem(dtype=DType.F32):
    builder = GraphBuilder()
    constant = Value("constant", TensorType((16,), dtype), np.arange(16).astype(dtype.numpy))
    return builder.problem(builder("add", builder.input((16,)), constant))


def compile_main(directory):
    (directory / "main.c").write_text(MAIN)
    sources = [path for path in directory.rglob("*.c") if path.name != "pool.c"]
    includes = f"-I{directory}/include", f"-I{directory}/runtime/include"
    run_command("gcc", *includes, *sources, "-lm", "-o", directory / "main")
    return directory / "main"


def test_format_1_file_opens_unless_corrupted(tmp_path):
    generate_library(tmp_path, "net", lower_problems([create_add_problem()]), WeightStorage.FILE)
    program, path = compile_main(tmp_path), tmp_path / "weights/net.weights"
    content = bytearray(FORMAT_1_FILE)
    content[BUILD_HASH] = path.read_bytes()[BUILD_HASH]  # Depends on the kernels' source.
    path.write_bytes(content)
    assert run_command(program, path).split() == [str(i) for i in range(16)]
    content[-5] ^= 1
    path.write_bytes(content)
    assert "expected the checksum of net.weights" in run_command(program, path, check=False)


def test_file_corrupted_before_linking_is_rejected(tmp_path):
    generate_library(tmp_path, "net", lower_problems([create_add_problem()]), WeightStorage.LINKED)
    path = tmp_path / "weights/net.weights"
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    assert "expected the checksum of net.weights" in run_command(
        compile_main(tmp_path), path, check=False
    )


def test_checksum_spans_blocks_and_chunks_of_any_length():
    rng = np.random.default_rng(0)
    chunks = tuple(memoryview(rng.bytes(size)) for size in (6, 2, 0, 2**19 + 2, 62))
    words = np.frombuffer(b"".join(chunks), "<u4").tolist()
    expected = weights.Checksum(len(words), sum(words), sum(accumulate(words)) % 2**64)
    assert weights.Constants({}, chunks, "", 0).compute_checksum() == expected


@pytest.mark.parametrize(
    ("storage", "dtype", "compiles"),
    [
        (WeightStorage.ARRAYS, DType.F32, True),
        (WeightStorage.ARRAYS, DType.F16, False),
        (WeightStorage.ARRAYS, DType.BF16, False),
        (WeightStorage.LINKED, DType.F32, False),
        (WeightStorage.FILE, DType.F32, False),
    ],
)
def test_big_endian_accepts_only_f32_arrays(storage, dtype, compiles, tmp_path):
    generate_library(tmp_path, "net", lower_problems([create_add_problem(dtype)]), storage)
    diagnostics = compile_big_endian(tmp_path / "src/net_table.c", tmp_path / "include", compiles)
    assert ("net has little-endian weights" in diagnostics) != compiles


def test_big_endian_rejects_vector_targets(tmp_path):
    header = RUNTIME_DIRECTORY / "include/kernelmill/simd/helium.h"
    assert "needs a little-endian processor" in compile_big_endian(header, tmp_path, False)


def compile_big_endian(source, include_directory, compiles):
    flags = "--specs=picolibc.specs", "-mcpu=cortex-m55", "-mfloat-abi=hard", "-mbig-endian"
    includes = f"-I{include_directory}", f"-I{RUNTIME_DIRECTORY / 'include'}"
    return run_command(
        "arm-none-eabi-gcc", "-fsyntax-only", *flags, *includes, source, check=compiles
    )
