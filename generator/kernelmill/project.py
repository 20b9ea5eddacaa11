"""Reads a source file and plans its programs: the first step of every command and of `compile`."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kernelmill.errors import Error, create_mismatch_error
from kernelmill.ir.problem import MODEL, Problem
from kernelmill.ir.program import Program
from kernelmill.options import Options
from kernelmill.progress import Progress, ignore_progress
from kernelmill.targets.target import Target
from kernelmill.transforms.pipeline import lower_problem
from kernelmill.tuning.records import get_record_path, load_record
from kernelmill.tuning.schedule import Schedule
from kernelmill.tuning.workload import Workload

Dims = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Project:
    name: str  # as the user wrote it: not a C identifier
    problems: tuple[Problem, ...]
    programs: tuple[Program, ...]  # ordered by target, then by problem


def read_source(source: Path, dims: Dims | None = None) -> tuple[str, tuple[Problem, ...]]:
    """Returns the name and the problems of a spec or a model."""
    # Frontends are imported lazily, because their dependencies are slow to import.
    match source.suffix.lower():
        case ".onnx":
            from kernelmill.frontends import onnx

            return source.stem, onnx.load(source, dims or {})
        case ".toml":
            from kernelmill.frontends import spec

            if dims:
                raise Error(f"{source}: only an ONNX model has dimensions to fix")
            loaded = spec.load(source)
            return loaded.name, tuple(loaded.problems)
    raise create_mismatch_error("source", "a .toml spec or an .onnx model", source)


def load_project(
    source: Path,
    targets: Sequence[Target],
    options: Options | None = None,
    dims: Dims | None = None,
    progress: Progress = ignore_progress,
) -> Project:
    """Plans every problem for every target, using the source's tuning record if it exists."""
    progress(f"Reading {source.name}", 0, 0)
    name, problems = read_source(source, dims)
    return Project(name, problems, plan_programs(source, problems, targets, options, progress))


def plan_programs(
    source: Path,
    problems: Sequence[Problem],
    targets: Sequence[Target],
    options: Options | None = None,
    progress: Progress = ignore_progress,
) -> tuple[Program, ...]:
    options = options or Options()
    if options.storage and any(problem.operator != MODEL for problem in problems):
        raise Error(f"{source}: only an ONNX model takes storage; in a spec, set dtype")
    options = replace(options, choices={**load_record(source), **options.choices})
    programs: list[Program] = []
    for target in targets:
        for problem in problems:
            progress("Planning", len(programs), len(targets) * len(problems))
            try:
                programs.append(lower_problem(problem, target, options))
            except Error as error:
                cause = str(error).removeprefix(f"{problem.name}: ")
                raise Error(f"{source}: {problem.name}: {cause}") from None
    if not options.algorithm:  # `algorithm` deliberately overrides the record
        _warn_about_unused_entries(source, programs, options.choices)
    return tuple(programs)


def _warn_about_unused_entries(
    source: Path, programs: Sequence[Program], entries: Mapping[Workload, Schedule]
) -> None:
    """Issues one warning for replaced entries and one for ignored entries, each with an example."""
    reasons: dict[str, dict[Workload, str]] = {"replaced": {}, "ignored": {}}
    for step in (step for program in programs for step in program.run):
        recorded = entries.get(step.workload, step.schedule)
        if recorded == step.schedule:
            continue
        action, cause, suffix = "ignored", "is not valid", ""
        if step.tuned_schedule == step.schedule:
            action, suffix = "replaced", f"; using the nearest schedule, {step.algorithm!r}"
        elif step.tuned_schedule == recorded:
            cause = "is excluded by the RAM budget or by `algorithm`"
        reasons[action][step.workload] = (
            f"schedule {recorded.display_name!r} {cause} "
            f"for workload {step.workload.display_name}{suffix}"
        )
    for action, messages in reasons.items():
        if messages:
            count = (
                "1 tuning entry"
                if len(messages) == 1
                else f"{len(messages)} tuning entries, such as"
            )
            example = min(messages.values())
            warnings.warn(f"{get_record_path(source)}: {action} {count}: {example}", stacklevel=1)
