"""One conformance test, against every SIMD header."""

from pathlib import Path

import pytest

from kernelmill.resources import RUNTIME_DIRECTORY
from kernelmill.targets.target import AVX512_EMULATED, TARGETS, Target
from kernelmill.toolchain import cmake
from kernelmill.toolchain.platforms import get_platform

SOURCE = Path(__file__).with_name("simd")
CASES = [
    *((target, "gcc") for target in (*TARGETS.values(), AVX512_EMULATED)),
    *((TARGETS[name], "clang") for name in ("portable", "avx2", "avx512")),
]


@pytest.mark.parametrize(
    ("target", "host_compiler"), CASES, ids=[f"{t.name}-{t.header}-{cc}" for t, cc in CASES]
)
def test_header_conforms(target: Target, host_compiler: str, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", host_compiler)
    variables = {
        "INCLUDE": RUNTIME_DIRECTORY / "include",
        "HEADER": target.header,
        "FLAGS": ";".join(target.flags),
    }
    build = cmake.build_project(SOURCE, tmp_path, get_platform([target]), variables)
    if not build.require_emulator() and not target.is_runnable_on_host:
        pytest.skip(f"compiled only: this processor lacks {target.name}")
    assert f"{target.vector_length} lanes, 0 failures" in build.run("conformance")
