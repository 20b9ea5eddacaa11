"""Measures the speedup of `kernelmill tune` over the cost model's schedules."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import tomli_w

from benchmarks import operators, ours
from benchmarks.cases import Case
from benchmarks.timing import Measurement, time_interleaved
from kernelmill import project
from kernelmill.execution import build, native
from kernelmill.execution.tune import tune_problems
from kernelmill.options import Options
from kernelmill.targets.target import get_native_target

MAX_UNTUNED_RATIO = 1.1  # The maximum mean of untuned time divided by tuned time.


def measure_tuning_gain(cases: Sequence[Case], budget: float) -> Iterator[Measurement]:
    """Times each case untuned and tuned, with one variant selected round-robin."""
    entries = [
        {**case.entry, **list(case.variants.values())[i % len(case.variants)], "name": case.name}
        for i, case in enumerate(cases)
    ]
    with TemporaryDirectory() as directory:
        spec = Path(directory, "sweep.toml")
        spec.write_text(tomli_w.dumps({"kernel": entries}))
        _, problems = project.read_source(spec)
        untuned = _build_specializations(spec)
        tune_problems(spec, problems, get_native_target(), Options())
        tuned = _build_specializations(spec)
    for problem, *pair in zip(problems, untuned, tuned, strict=True):
        arrays = operators.create_inputs(problem)
        contenders = [
            ours.create_contender(problem, specialization, arrays, 1) for specialization in pair
        ]
        timings = time_interleaved(contenders, budget)
        for name, contender, (ms, _) in zip(("untuned", "tuned"), contenders, timings, strict=True):
            case = f"tuning {problem.name}"
            yield Measurement("tuning", case, name, True, 1, ms, 0.0, True, contender.notes)


def _build_specializations(spec: Path) -> list[native.Specialization]:
    return native.Library(
        build.build_source(spec, ["native"], {}, Options())
    ).select_specializations()
