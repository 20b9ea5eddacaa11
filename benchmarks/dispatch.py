"""Measures the C runtime's dispatch overhead: `python -m benchmarks.dispatch`.

Selection runs no kernel, so the library has a real specialization table and empty programs.
"""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from kernelmill import output, toolchain
from kernelmill.codegen.library import generate_library_files
from kernelmill.frontends import spec
from kernelmill.ir.program import Program
from kernelmill.targets.target import get_native_target
from kernelmill.toolchain.process import run_process

THOUSAND_KERNEL_SPEC = """
[[kernel]]
operator = "conv2d"
input = [["N", 1, 2, 4, 8], 64, [7, 14, 28, 56, 112], [14, 56]]
weight = [[32, 64, 96, 128, 256], 64, 3, 3]
dtype = ["f32", "f16"]
layout = ["NCHW", "NHWC"]
bias = true
padding = 1
"""


def main() -> None:
    target = get_native_target()
    programs = [
        Program(problem, target, (), (), {}, 0, 0, 0, 0)
        for problem in spec.parse(THOUSAND_KERNEL_SPEC).problems
    ]
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        output.write_files(directory, generate_library_files("thousand", programs))
        shutil.copy(Path(__file__).with_suffix(".c"), directory)
        flags = ["-O2", "-pthread", "-Iinclude", "-Iruntime/include", "-o", "dispatch"]
        run_process(
            [*toolchain.find_host_compiler(), *flags, *directory.rglob("*.c"), "-lm"], directory
        )
        print(run_process([directory / "dispatch"]), end="")


if __name__ == "__main__":
    main()
