"""Instruction counts and RAM on emulated Cortex-M cores, compared with emx-onnx-cgen's C.

    python -m benchmarks.embedded [--network NAME]... [--target T]... [--layers]

Both are checked against the float64 reference. RAM is the arena plus the measured stack, excluding
the input and the output. The peer's temporaries are placed on its stack, where the compiler may
overlap them; by default it would allocate all of them at once.
"""

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx

from benchmarks.small_networks import NETWORKS
from kernelmill import project, reference
from kernelmill.cli import display, results
from kernelmill.execution import bench, harness, verify
from kernelmill.ir.program import Program
from kernelmill.targets.target import TARGETS
from kernelmill.toolchain import cmake, process
from kernelmill.toolchain.platforms import get_platform

PEER_PROJECT = Path(__file__).with_name("embedded_peer")


@dataclass(frozen=True)
class Cost:
    instruction_count: float
    ram_bytes: int


def measure_kernelmill(program: Program, prints_layers: bool) -> Cost:
    environment = verify.get_execution_environment(program.target)
    (verification,) = verify.verify_programs([program], environment)
    if verification.error_message:
        sys.exit(f"{program.problem.name}: {verification.error_message}")
    (timing,) = bench.time_programs([program], environment.platform)
    if prints_layers:
        results.print_timings([timing], threads=1)
    return Cost(timing.total, program.arena_bytes + verification.stack_bytes)


def measure_peer(program: Program, source: Path) -> Cost:
    c_file = source.with_suffix(".c")
    if not c_file.exists():
        command = [sys.executable, "-m", "emx_onnx_cgen", "compile", source, c_file]
        inline_options = ["--large-weight-threshold", "0", "--large-temp-threshold", "0"]
        process.run_process([*command, "--model-name", "model", *inline_options])
    variables = {
        "MODEL": c_file,
        "COUNTERS": Path(harness.__file__).parent,
        "FLAGS": ";".join(program.target.flags),
    }
    build = cmake.build_project(
        PEER_PROJECT, source.parent, get_platform([program.target]), variables
    )
    (x,) = harness.create_random_inputs(program.problem, batch=1).values()
    x.tofile(build.directory / "input")
    instruction_count, stack_bytes = build.run("peer", build.directory).split()[-2:]
    (expected,) = reference.evaluate_graph(program.problem.graph, [x])
    error = np.fromfile(build.directory / "output", np.float32, expected.size) - expected.ravel()
    if not np.linalg.norm(error) <= reference.MODEL_L2_TOLERANCE * np.linalg.norm(expected):
        sys.exit(f"{program.problem.name}: the peer's output exceeds the L2 tolerance")
    return Cost(float(instruction_count), int(stack_bytes))


def main() -> None:
    cores = [name for name, target in TARGETS.items() if not target.is_hosted]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--network", action="append", choices=NETWORKS)
    parser.add_argument("--target", action="append", choices=cores)
    parser.add_argument("--layers", action="store_true", help="print instruction counts per layer")
    arguments = parser.parse_args()
    targets = [TARGETS[name] for name in arguments.target or ("cortex-m4", "cortex-m55")]
    table_rows = []
    with TemporaryDirectory() as directory:
        for name in arguments.network or NETWORKS:
            source = Path(directory, f"{name}.onnx")
            onnx.save(NETWORKS[name](), source)
            for program in project.load_project(source, targets).programs:
                kernelmill_cost, peer_cost = (
                    measure_kernelmill(program, arguments.layers),
                    measure_peer(program, source),
                )
                counts = [f"{cost.instruction_count:,.0f}" for cost in (kernelmill_cost, peer_cost)]
                ratio = f"{peer_cost.instruction_count / kernelmill_cost.instruction_count:.1f}x"
                ram_bytes = [f"{cost.ram_bytes:,}" for cost in (kernelmill_cost, peer_cost)]
                table_rows.append([name, program.target.name, *counts, ratio, *ram_bytes])
    numeric_columns = ["instructions", "peer's", "fewer by", "RAM", "peer's"]
    display.print_table(["network", "target"], numeric_columns, table_rows)


if __name__ == "__main__":
    main()
