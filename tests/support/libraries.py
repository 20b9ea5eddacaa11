"""Generates libraries for the runtime tests, and runs the commands that build them."""

import os
import subprocess
from dataclasses import replace
from pathlib import Path

from kernelmill import output
from kernelmill.codegen.library import generate_library_files
from kernelmill.codegen.weights import WeightStorage
from kernelmill.ir.graph import Graph, Value
from kernelmill.ir.problem import MODEL, Problem
from kernelmill.ir.tensor import TensorType
from kernelmill.targets.target import get_library_targets
from kernelmill.transforms.pipeline import lower_problem
from support.graphs import GraphBuilder

ROOT = Path(__file__).resolve().parents[2]


def run_command(*command, check=True, env=None, cwd=None):
    """Returns the command's stdout and stderr. It must succeed if `check`, and fail otherwise."""
    process = subprocess.run(
        [str(argument) for argument in command],
        env=os.environ | {key: str(value) for key, value in (env or {}).items()},
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        timeout=3600,
    )
    assert (process.returncode == 0) == check, f"{command}\n{process.stdout[-6000:]}"
    return process.stdout


def configure_cmake(source, directory, check=True, **variables):
    settings = [f"-D{name}={value}" for name, value in variables.items()]
    return run_command("cmake", "-S", source, "-B", directory, *settings, check=check)


def build_cmake(directory, *targets):
    target_options = ["--target", *targets] if targets else []
    return run_command("cmake", "--build", directory, "--parallel", os.cpu_count(), *target_options)


def lower_problems(problems, targets=("portable",)):
    return [
        lower_problem(problem, target)
        for target in get_library_targets(targets)
        for problem in problems
    ]


def generate_library(directory, name, programs, weights=WeightStorage.AUTO):
    output.write_files(directory, generate_library_files(name, programs, weights))
    return directory


def create_model_problem(width, seed=0):
    """conv(input:0) + input_0. Its names collide in C, and its weights depend on `seed` alone."""
    builder = GraphBuilder(seed)
    x = Value("input:0", TensorType((1, 4, 6, width)))
    addend = Value("input_0", TensorType((1, 8, 6, width)))
    inputs = (x, addend)
    result = Value("int", builder("add", builder.conv(x, 8, taps=1), addend).type)
    nodes = (*builder.nodes[:-1], replace(builder.nodes[-1], outputs=(result,)))
    return Problem(f"width {width}", MODEL, Graph(inputs, (result,), nodes), (*inputs, result))
