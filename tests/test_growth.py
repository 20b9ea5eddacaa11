"""Generation scales linearly. Work is measured in function calls, which ignore machine load."""

import cProfile
import gc
import pstats

import pytest

from kernelmill.codegen.library import generate_library_files
from kernelmill.frontends import spec
from support import models
from support.libraries import lower_problems


@pytest.fixture(autouse=True)
def disable_garbage_collection():
    """Python 3.11.2 can crash when it collects garbage under a profiler."""
    gc.disable()
    yield
    gc.enable()


def create_spec_problems(count):
    widths = list(range(5000, 5000 + count))  # Similar enough to select one algorithm.
    return spec.parse(
        f'[[kernel]]\noperator = "group_norm"\ninput = [1, 32, 8, {widths}]\ngroups = 4'
    ).problems


def create_model_problems(count):
    blocks = (
        f"a{i} = Conv(x{i}, w) b{i} = InstanceNormalization(a{i}, s, s) c{i} = Relu(b{i}) "
        f"x{i + 1} = Add(c{i}, x{i})"
        for i in range(count // 4)
    )
    text = f"(float[1, 16, 6, 6] x0) => (x{count // 4}) {{ {' '.join(blocks)} }}"
    return [models.parse_problem(text, w=(16, 16, 1, 1), s=(16,))]


def count_calls(create_problems, count):
    with cProfile.Profile() as profile:
        generate_library_files("grown", lower_problems(create_problems(count), ["avx2"]))
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("create_problems", [create_spec_problems, create_model_problems])
@pytest.mark.parametrize("count", [20, pytest.param(100, marks=pytest.mark.long)])
def test_call_count_grows_linearly(create_problems, count):
    count_calls(create_problems, 4)  # Compiles the templates.
    baseline_call_count = count_calls(create_problems, count)
    assert count_calls(create_problems, 10 * count) < 12 * baseline_call_count
