"""Every operator and small models on every target, under QEMU where this machine cannot run it."""

import random
import re
from pathlib import Path

import pytest
import tomli_w

from kernelmill import project
from kernelmill.execution import harness, verify
from kernelmill.frontends import spec
from kernelmill.ir.problem import SIGNATURES
from kernelmill.targets.target import TARGETS
from kernelmill.toolchain import MissingToolError
from kernelmill.toolchain.process import run_process
from support import graphs, models
from support.command import EXAMPLES

SPEC = Path(__file__).with_name("operators.toml")
BLOCK = """
    (float[1, 8, 4, 6, 5] x) => (float[1, 8, 2, 3, 2] y) {
        normal = GroupNormalization <num_groups = 2> (x, scale, shift)
        gate = Sigmoid(normal)
        active = Mul(normal, gate)
        mixed = Conv <pads = [1, 1, 1, 1, 1, 1]> (active, weight)
        sum = Add(mixed, x)
        y = MaxPool <kernel_shape = [2, 2, 2], strides = [2, 2, 2]> (sum)
    }
"""
# The libc and libm functions that a bare-metal library may call, besides compiler builtins.
ALLOWED_SYMBOL_PATTERN = (
    r"mem(cpy|move|set|cmp)|str(len|cmp)|(sqrt|fma|pow|sin|cos|ldexp|frexp|rint|floor)f?"
)


@pytest.fixture(scope="module")
def problems():
    _, operators = project.read_source(SPEC)
    _, (cnn,) = project.read_source(EXAMPLES / "cortex_m" / "shapes.onnx")
    assert {problem.operator for problem in operators} == set(SIGNATURES)
    block = models.parse_problem(BLOCK, 21, scale=(8,), shift=(8,), weight=(8, 8, 3, 3, 3))
    return (*operators, cnn, block)


def assert_guarantees_hold(name, problems, monkeypatch):
    """Checks accuracy, the stack bound, no warnings and, on bare metal, no OS dependency."""
    monkeypatch.setenv("CFLAGS", "-Wall -Wextra -Werror")
    try:
        environment = verify.get_execution_environment(TARGETS[name])
    except MissingToolError as error:
        pytest.skip(str(error))
    programs = project.plan_programs(SPEC, problems, [environment.target])
    with harness.build_harness(programs, environment.platform) as test_harness:
        results = verify.verify_outputs(test_harness)
        undefined_symbols = _list_undefined_symbols(test_harness.build.directory)
        header = (test_harness.build.directory.parent / "library/include/tested.h").read_text()

    assert [
        (result.program.problem.name, result.error_message)
        for result in results
        if result.error_message
    ] == []
    assert f"TESTED_STACK_BYTES {environment.target.stack_bytes}U" in header
    assert min(result.stack_bytes for result in results) > 100, "stack usage was not measured"
    worst = max(results, key=lambda result: result.stack_bytes)
    print(f"{name}: {worst.stack_bytes} bytes of stack in {worst.program.problem.name}")
    assert worst.stack_bytes <= environment.target.stack_bytes
    if not environment.target.is_hosted:
        assert [
            symbol
            for symbol in undefined_symbols
            if not re.fullmatch(rf"__aeabi_\w+|{ALLOWED_SYMBOL_PATTERN}", symbol)
        ] == []
    return results


@pytest.mark.parametrize("name", TARGETS)
def test_target_meets_guarantees(name, problems, monkeypatch):
    results = assert_guarantees_hold(name, problems, monkeypatch)
    assert {result.batch for result in results} >= {None, *verify.BATCH_SIZES}


def create_random_conv_problem(seed):
    choose = random.Random(seed).choice
    rank, kernel_size, channel_count = (
        choose([2, 2, 3]),
        choose([1, 3, 3, 3, 5]),
        choose([1, 3, 8, 16, 20, 33]),
    )
    groups = choose([1, 1, 1, channel_count])
    entry = {
        "name": f"seed {seed}",
        "operator": f"conv{rank}d",
        "input": [1, channel_count, *(choose(range(5, 40 // rank)) for _ in range(rank))],
        "weight": [choose([2, 8, 21, 32]) if groups == 1 else groups, channel_count // groups],
        "groups": groups,
        "stride": choose([1, 1, 1, 2]),
        "padding": choose([0, kernel_size // 2]),
        "dtype": choose(["f32", "f32", "f16", "bf16"]),
        "layout": choose(["plain", "channels_last", "blocked"]),
        "bias": choose([False, True]),
        "activation": choose(["none", "relu", "silu"]),
    }
    entry["weight"] += [kernel_size] * rank
    return spec.parse(tomli_w.dumps({"kernel": [entry]})).problems[0]


@pytest.mark.long
@pytest.mark.parametrize("start", range(0, 60, 15))  # 15 fit in a Cortex-M55's flash.
@pytest.mark.parametrize(
    "name", [name for name in TARGETS if not TARGETS[name].is_runnable_on_host]
)
def test_random_convolutions(name, start, monkeypatch):
    """Each target has its own schedules, and its compiler has its own bugs."""
    problems = [create_random_conv_problem(seed) for seed in range(start, start + 15)]
    assert_guarantees_hold(name, problems, monkeypatch)


@pytest.mark.long
@pytest.mark.parametrize("first_seed", range(100, 400, 25))
@pytest.mark.parametrize("level", ["O2", "O3"])
def test_rvv_optimization_levels(level, first_seed, monkeypatch):
    # The library's CMake appends -O2 after CFLAGS. This variable makes clang's driver replace it.
    monkeypatch.setenv("CCC_OVERRIDE_OPTIONS", f"#{level}")
    problems = [create_random_conv_problem(seed) for seed in range(first_seed, first_seed + 25)]
    problems += [graphs.create_random_network(seed) for seed in range(first_seed, first_seed + 5)]
    assert_guarantees_hold("rvv", problems, monkeypatch)


def test_the_cortex_m4_stack_bound_is_2_kb():
    assert TARGETS["cortex-m4"].stack_bytes <= 2048


def _list_undefined_symbols(build_directory):
    archives = sorted(build_directory.glob("**/lib*.a"))
    assert len(archives) == 2
    symbol_lines = [
        line.split() for line in run_process(["nm", "-g", "-P", *archives]).splitlines()
    ]
    symbols = {(fields[0], fields[1] == "U") for fields in symbol_lines if len(fields) > 1}
    return {name for name, is_undefined in symbols if is_undefined and (name, False) not in symbols}
