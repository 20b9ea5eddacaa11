"""Resolves a recorded schedule, or a user's `algorithm`, against the schedules of a layer."""

from collections.abc import Sequence
from math import log2

from kernelmill.tuning.migration import format_version_1_name
from kernelmill.tuning.schedule import Parameter, Schedule

# The algorithm that replaces a recorded one where a layer has no candidate of the latter.
SUCCESSORS = {"indirect": "direct", "pointwise_gemm": "direct", "sliding_window": "depthwise"}
MISMATCH_DISTANCE = 4.0  # of unequal flags or modes; a factor of 2 in one size has distance 1


def find_nearest_schedule(recorded: Schedule, schedules: Sequence[Schedule]) -> Schedule | None:
    """Returns `recorded` if it is in `schedules`; otherwise the first of the nearest ones with the
    same algorithm, or else with its successor."""
    for algorithm in (recorded.algorithm, SUCCESSORS.get(recorded.algorithm)):
        if family := [schedule for schedule in schedules if schedule.algorithm == algorithm]:
            return min(family, key=lambda schedule: _compute_distance(recorded, schedule))
    return None


def match_algorithm(prefix: str, schedules: Sequence[Schedule]) -> set[Schedule]:
    """Returns the schedules whose name starts with `prefix`. Format 1 names take precedence, so
    that a prefix in an existing spec selects no additional algorithm."""
    return {s for s in schedules if format_version_1_name(s).startswith(prefix)} or {
        s
        for s in schedules
        if s.display_name.startswith(prefix) or s.parameters.get("phase_algorithm") == prefix
    }


def _compute_distance(a: Schedule, b: Schedule) -> float:
    names = sorted({*a.parameters, *b.parameters})
    return sum(_compare_parameters(a.parameters.get(n), b.parameters.get(n)) for n in names)


def _compare_parameters(a: Parameter | None, b: Parameter | None) -> float:
    if a == b:
        return 0
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        return sum(map(_compare_parameters, a, b))
    if isinstance(a, int) and isinstance(b, int) and min(a, b) > 0:
        return abs(log2(a) - log2(b))
    return MISMATCH_DISTANCE
