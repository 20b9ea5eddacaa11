"""Replays the corpus, and writes a recording."""

import json
import os
import zlib
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tools.replay import adapter, corpus, object_code
from tools.replay.compare import RECORDING_FILE
from tools.replay.hashing import get_cached, hash_c_files, hash_parts
from tools.replay.normalize import normalize_source, tokenize_source
from tools.replay.outputs import hash_outputs

LEVELS = ("schedule", "source", "object", "output")


@dataclass(frozen=True)
class Settings:
    directory: Path
    levels: Sequence[str]
    variants: Sequence[str]
    targets: Sequence[str]
    problem_pattern: str
    sample: float
    model_directory: Path | None
    cache_directory: Path
    keep_source: bool
    job_count: int


def record_corpus(settings: Settings) -> int:
    """Returns the number of variants that it recorded."""
    problems = corpus.list_problems(settings.model_directory)
    selected = [p for p in problems if fnmatchcase(p.name, settings.problem_pattern)]
    settings.directory.mkdir(parents=True, exist_ok=True)
    cases: dict[str, dict[str, Any]] = {}
    with TemporaryDirectory() as library_cache:
        set_cache = partial(_set_library_cache, library_cache)
        with ProcessPoolExecutor(settings.job_count, initializer=set_cache) as pool:
            for problem_cases in pool.map(partial(_record_problem, settings), selected):
                cases |= problem_cases
    recording = {"variants": settings.variants, "cases": cases}
    (settings.directory / RECORDING_FILE).write_text(json.dumps(recording))
    return sum(map(len, cases.values()))


def _set_library_cache(directory: str) -> None:
    os.environ["KERNELMILL_CACHE"] = directory


def _record_problem(settings: Settings, problem: corpus.Problem) -> dict[str, dict[str, Any]]:
    # Sampled by name, so that a smaller sample is a subset of a larger one.
    targets = {
        case: target
        for target in settings.targets
        if zlib.crc32((case := f"{problem.name}.{target}").encode()) < settings.sample * 2**32
    }
    if not targets:
        return {}
    with TemporaryDirectory() as directory:
        parsed = adapter.read_problem(problem.write_file(Path(directory)))
    cases = {}
    for case, target in targets.items():
        try:
            variants = adapter.plan_variants(
                parsed, target, problem.storage, settings.variants, seed=case
            )
            cases[case] = {v.name: _record_variant(settings, case, target, v) for v in variants}
        except Exception as error:
            error.add_note(f"while replaying {case}")
            raise
    return cases


def _record_variant(
    settings: Settings, case: str, target: str, variant: adapter.Variant
) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "schedule": variant.get_schedules(),
        "estimate": variant.get_estimates(),
        "arena": variant.get_arena_sizes(),
    }
    if set(settings.levels) == {"schedule"}:
        return fields
    source = variant.generate_source()
    tokens = tokenize_source(source)
    fields["source"] = hash_parts([normalize_source(tokens)])
    fields["constants"] = hash_parts(variant.get_constants())
    if settings.keep_source:
        (settings.directory / f"{case}.{variant.name}.c").write_text(source)
    if "object" in settings.levels:
        fields["object"] = object_code.hash_object_code(
            source, tokens, target, settings.cache_directory
        )
    if "output" in settings.levels and adapter.is_runnable(target):
        compiler = os.environ.get("CC", object_code.HOST_COMPILER)
        toolchain = [compiler, object_code.get_compiler_version(compiler.split()[0])]
        program = [case, " ".join(tokens), fields["constants"], str(fields["arena"])]
        key_parts = [*toolchain, hash_c_files(adapter.RUNTIME_DIRECTORY), *program]
        fields["output"] = get_cached(
            settings.cache_directory, key_parts, partial(hash_outputs, variant)
        )
    return fields
