"""The examples of docs/architecture.md, in a copy of the templates and the runtime."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]

SCRIPT_PROLOGUE = """
from dataclasses import dataclass, replace
import numpy as np
from kernelmill.kernels.common.registry import Candidate, register_schedules
from kernelmill.ir.expr import make_call
from kernelmill.ir.graph import Op
from kernelmill.ops.pointwise import FUNCTIONS, Function
from kernelmill.ir.program import Kernel
from kernelmill.targets.target import TARGETS
from kernelmill.tuning.schedule import Schedule
from kernelmill.ir.view import InputOperand, OutputOperand
from support import graphs, kernel_runner
"""

SCRIPT_EPILOGUE = """
b = graphs.GraphBuilder()
y = b(RunningSum(), b("squared_relu", b.conv(b.input((1, 16, 14, 15)), 20)))
library = kernel_runner.build_library([b.problem(y)], target)
assert len(library.programs[0].run) == 2
kernel_runner.check_library(library)
"""


def test_an_activation_an_operator_and_an_instruction_set_can_be_added(tmp_path):
    page = (ROOT / "docs/architecture.md").read_text()

    def read_code_blocks(language):
        return "\n".join(re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL))

    for directory in ("generator", "templates", "runtime"):
        shutil.copytree(ROOT / directory, tmp_path / directory)
    (tmp_path / "templates/kernels/scan.c.j2").write_text(read_code_blocks("jinja"))
    (tmp_path / "runtime/include/kernelmill/simd/sse2.h").write_text(read_code_blocks("c"))
    paths = [str(tmp_path / "generator"), str(ROOT / "tests")]
    body = SCRIPT_PROLOGUE + read_code_blocks("python") + SCRIPT_EPILOGUE
    script = f"import sys; sys.path[:0] = {paths}\n{body}"
    subprocess.run([sys.executable, "-c", script], check=True)
