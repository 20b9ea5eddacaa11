"""Times each layer's top candidates, and records the fastest.

A trial is a whole program in which every layer runs one of its candidates, so each candidate is
timed with the cache state that the preceding layers leave.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from kernelmill.execution import bench, harness
from kernelmill.ir.problem import Problem
from kernelmill.ir.program import Program
from kernelmill.kernels.common.registry import Candidate
from kernelmill.options import Options
from kernelmill.progress import Progress, ignore_progress
from kernelmill.targets.target import Target
from kernelmill.transforms.pipeline import UnscheduledProgram, prepare_program
from kernelmill.tuning.records import load_record, save_record
from kernelmill.tuning.schedule import Schedule
from kernelmill.tuning.workload import Workload

TRIAL_COUNT = 12
TRIAL_BATCH_SIZE = 4  # trials timed in round robin, to cancel drift in the machine's speed
ROUND_COUNT = 3
DURATION_MS = 15  # per program and round
MAX_TIME_RATIO = 0.97  # to the planner's choice; a smaller gain may be noise


def tune_problems(
    source: Path,
    problems: Sequence[Problem],
    target: Target,
    options: Options,
    progress: Progress = ignore_progress,
) -> None:
    recorded = load_record(source)  # first, so that a corrupt record fails early
    unscheduled_programs = [
        prepare_program(problem, target, replace(options, choices={})) for problem in problems
    ]
    top_candidates = [
        [layer.select_top_candidates(TRIAL_COUNT) for layer in unscheduled.layers]
        for unscheduled in unscheduled_programs
    ]
    seconds: dict[Workload, dict[Schedule, float]] = defaultdict(dict)
    for first_trial in range(0, TRIAL_COUNT, TRIAL_BATCH_SIZE):
        progress("Timing candidates", first_trial, TRIAL_COUNT)
        trials = [
            _build_trial(unscheduled_programs, top_candidates, trial_index)
            for trial_index in range(first_trial, first_trial + TRIAL_BATCH_SIZE)
        ]
        for workload, schedule, elapsed in _time_trials([trial for trial in trials if trial]):
            seconds[workload][schedule] = min(elapsed, seconds[workload].get(schedule, elapsed))

    choices = {}
    for layer in (layer for unscheduled in unscheduled_programs for layer in unscheduled.layers):
        if len(times := seconds[layer.workload]) > 1:
            planned, fastest = layer.candidates[0].schedule, min(times, key=times.__getitem__)
            is_faster = times[fastest] < MAX_TIME_RATIO * times.get(planned, np.inf)
            choices[layer.workload] = fastest if is_faster else planned
    save_record(source, {**recorded, **choices})


def _build_trial(
    unscheduled_programs: Sequence[UnscheduledProgram],
    top_candidates: Sequence[list[list[Candidate]]],
    trial_index: int,
) -> list[Program]:
    """Builds the programs in which some layer has an untried candidate at `trial_index`."""
    programs = []
    for unscheduled, layer_candidates in zip(unscheduled_programs, top_candidates, strict=True):
        if max(map(len, layer_candidates), default=0) > max(trial_index, 1):
            programs.append(
                unscheduled.build_program(
                    [candidates[trial_index % len(candidates)] for candidates in layer_candidates]
                )
            )
    return programs


def _time_trials(trials: Sequence[Sequence[Program]]) -> Iterator[tuple[Workload, Schedule, float]]:
    with ExitStack() as stack:
        runners = [
            stack.enter_context(
                harness.build_harness(programs, bench.get_benchmark_platform(programs[0].target))
            )
            for programs in trials
        ]
        for runner in runners * ROUND_COUNT:
            for index, program in enumerate(runner.programs):
                inputs = harness.create_random_inputs(program.problem, 1)
                measurements = runner.run(
                    harness.Mode.BENCH, index, inputs, duration_ms=DURATION_MS
                )
                totals: Counter[tuple[Workload, Schedule]] = Counter()
                for step, elapsed in zip(
                    program.run, np.min(measurements["sample"], 0)[1:], strict=True
                ):
                    totals[step.workload, step.schedule] += elapsed
                yield from ((*key, elapsed) for key, elapsed in totals.items())
