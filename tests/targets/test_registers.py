"""Disassembles the micro-kernels to check that their accumulators stay in registers."""

import re

import pytest

from kernelmill.toolchain.process import run_process
from support.command import run_cli

SPEC = """
[[kernel]]
operator = "conv2d"
layout = "NHWC"
input = [1, 64, 28, 28]
weight = [[64, 64, 3, 3], [128, 64, 1, 1]]
padding = 1

[[kernel]]
operator = "conv2d"
layout = "blocked"
input = [1, 64, 28, 28]
weight = [64, 64, 3, 3]
stride = 2
"""
# The binutils prefix, and patterns of a multiply-add and of a vector store, which a spill needs.
TARGETS = {
    "neon": ("aarch64-linux-gnu", r"fmla\s+v", r"st[rp1]\w*\s+\{?[qv]"),
    "rvv": ("riscv64-linux-gnu", r"vfma(cc|dd)\.v", r"vs(e32|\dr)\.v"),
}


@pytest.mark.parametrize("target", TARGETS)
def test_inner_loops_do_not_spill_vectors(target, tmp_path):
    tool_prefix, multiply_add, store = TARGETS[target]
    (tmp_path / "tiles.toml").write_text(SPEC)
    run_cli("build", tmp_path / "tiles.toml", "-o", tmp_path, "--target", target)
    # RISC-V branch targets are resolved only by linking.
    run_process(
        [f"{tool_prefix}-ld", "-shared", "--whole-archive", "lib/libtiles.a", "-o", "linked"],
        tmp_path,
    )
    listing = run_process(
        [f"{tool_prefix}-objdump", "-d", "--no-show-raw-insn", "linked"], tmp_path
    )
    microkernels = re.findall(
        r"<\w+_multiply[\w.]*>:\n(.*?)(?=^\w+ <[^.]|\Z)", listing, re.S | re.M
    )
    assert len(microkernels) >= 3
    for microkernel in microkernels:
        loop = min(
            (body for body in _find_loops(microkernel) if re.search(multiply_add, body)), key=len
        )
        assert len(re.findall(multiply_add, loop)) >= 8, loop
        assert not re.search(store, loop), loop


def _find_loops(function):
    """Yields the disassembly from each backward branch's target to the branch."""
    lines = {
        int(address, 16): text for address, text in re.findall(r"^ +(\w+):\t(.*)", function, re.M)
    }
    for end, text in lines.items():
        branch = re.match(r"(?:b|cb|tb)\S*\s.*?(\w+) <", text)
        if branch and (start := int(branch[1], 16)) < end:
            yield "\n".join(line for address, line in lines.items() if start <= address <= end)
