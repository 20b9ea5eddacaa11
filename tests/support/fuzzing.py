"""The fuzzers' long runs: `scripts/check -m long -k fuzz -rP`."""

import os
import random

import hypothesis

EXAMPLES = 2000  # Per seed.


def _get_cpu_seconds():
    return sum(os.times()[:4])


def generate_seeds():
    """Yields seeds from FUZZ_SEED until FUZZ_SECONDS of CPU time are spent."""
    first_seed = seed = int(os.environ.get("FUZZ_SEED", random.randrange(1, 2**30)))
    print(f"\nFUZZ_SEED={first_seed}")
    start = _get_cpu_seconds()
    while _get_cpu_seconds() - start < float(os.environ.get("FUZZ_SECONDS", 600)):
        yield seed
        seed += 1
    print(f"{seed - first_seed} seeds in {_get_cpu_seconds() - start:.0f} s of processor time")


def check_property(check, strategy, examples, seed=0):
    """Calls `check` with values of a Hypothesis strategy, deterministic for a given `seed`."""

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=examples,
        deadline=None,
        database=None,
        suppress_health_check=[hypothesis.HealthCheck.too_slow],
    )
    @hypothesis.given(strategy)
    def test(value):
        check(value)

    test()
