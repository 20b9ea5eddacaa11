"""Fusion, layouts, view assignment and memory planning together, on random networks."""

from functools import lru_cache

import pytest

from support import compilers, graphs, kernel_runner

NETWORKS_PER_LIBRARY = 10

# The patterns on which a network with norms is well conditioned. After a fill value, an offset or
# a spike of 1e8, a norm subtracts nearly equal values and amplifies the earlier layers' rounding.
PATTERNS = ("zero box", "zero outside a sphere", "sparse pixels", "spikes of 1e3")


@lru_cache(maxsize=1)  # consecutive tests differ only in the compiler
def create_programs(first_seed):
    target = kernel_runner.select_target(first_seed // NETWORKS_PER_LIBRARY)
    seeds = range(first_seed, first_seed + NETWORKS_PER_LIBRARY)
    return [
        graphs.create_random_program(graphs.create_random_network(seed), target, seed)
        for seed in seeds
    ]


def check_networks(first_seed, compiler):
    """Checks each network on noise, and on one of `PATTERNS` in round-robin order."""
    library = compiler.build_library(create_programs(first_seed))
    kernel_runner.check_library(library)
    inputs = [
        kernel_runner.create_structured_inputs(
            program.problem, seed, PATTERNS[seed % len(PATTERNS)]
        )
        for seed, program in enumerate(library.programs, first_seed)
    ]
    kernel_runner.check_library(library, inputs)


@pytest.mark.parametrize(
    ("first_seed", "compiler"),
    compilers.pair_with_compilers(range(0, 60, NETWORKS_PER_LIBRARY)),
    ids=str,
)
def test_random_networks(first_seed, compiler):
    check_networks(first_seed, compiler)


@pytest.mark.long
@pytest.mark.parametrize("compiler", compilers.ALL, ids=str)
@pytest.mark.parametrize("first_seed", range(1000, 1500, NETWORKS_PER_LIBRARY))
def test_many_random_networks(first_seed, compiler):
    check_networks(first_seed, compiler)
