"""The only module that imports the generator. A refactoring updates this file and no other."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from random import Random
from typing import Any
from uuid import uuid4

import numpy as np
from numpy.typing import NDArray

from kernelmill import project, resources
from kernelmill.codegen.library import generate_library_files
from kernelmill.codegen.weights import WeightStorage
from kernelmill.execution import build, native
from kernelmill.ir.problem import Problem
from kernelmill.ir.program import Program
from kernelmill.ir.tensor import DType
from kernelmill.kernels.common.registry import Candidate
from kernelmill.options import Options
from kernelmill.targets.target import AVX512_EMULATED, Target
from kernelmill.targets.target import TARGETS as _TARGETS
from kernelmill.transforms.pipeline import lower_problem, prepare_program
from kernelmill.tuning.schedule import Schedule

RUNTIME_DIRECTORY = resources.RUNTIME_DIRECTORY
DEFAULT = "default"  # the variant with the planner's own choices

# The keys are stored in recordings, so they never change. The values select schedules.
FAMILIES: dict[str, Callable[[Schedule], bool]] = {
    "winograd": lambda s: s.algorithm == "winograd",
    "winograd_1d": lambda s: s.algorithm == "winograd_1d",
    "direct": lambda s: s.algorithm in ("direct", "gemm_per_batch"),
    "indirect": lambda s: s.algorithm == "indirect",
    "pointwise_gemm": lambda s: s.algorithm == "pointwise_gemm",
    "gemv": lambda s: s.algorithm == "gemv",
    "depthwise": lambda s: s.algorithm == "depthwise" and not _is_packed(s),
    "depthwise_packed": lambda s: s.algorithm == "depthwise" and _is_packed(s),
    "sliding_window": lambda s: s.algorithm == "sliding_window" and not _is_packed(s),
    "sliding_window_packed": lambda s: s.algorithm == "sliding_window" and _is_packed(s),
    "transposed_min_scratch": lambda s: s.parameters.get("objective") == "min_scratch",
    "attention_blocked": lambda s: s.algorithm == "attention_blocked",
    "attention_decode": lambda s: s.algorithm == "attention_decode",
}

# With small caches, small problems reach the prefetch and cache-blocking code of large ones.
TARGETS = _TARGETS | {
    f"{name}-small-cache": replace(_TARGETS[name], l1_bytes=4096, l2_bytes=8192, l3_bytes=16384)
    for name in ("avx512", "avx2")
}


@dataclass(frozen=True)
class Variant:
    """One problem on one target, with a schedule selected for each layer."""

    name: str  # DEFAULT, or a key of FAMILIES
    program: Program

    def get_schedules(self) -> list[list[list[int]]]:
        """For each kernel call, the sizes in its schedule."""
        return [_get_sizes(step.schedule) for step in self.program.pack + self.program.run]

    def get_estimates(self) -> list[int]:
        """Cycles. They also distinguish schedules whose names differ only in a word."""
        return [round(step.kernel.cycles) for step in self.program.pack + self.program.run]

    def get_arena_sizes(self) -> list[int]:
        program = self.program
        return [
            program.packed_bytes,
            program.fixed_bytes,
            program.bytes_per_batch_element,
            program.thread_bytes,
        ]

    @cached_property
    def _files(self) -> dict[str, Any]:
        return generate_library_files("replay", [self.program], WeightStorage.LINKED)

    def generate_source(self) -> str:
        """One translation unit, because the split into files depends on comment lengths."""
        return "".join(text for name, text in self._files.items() if name.startswith("kernels/"))

    def get_constants(self) -> Sequence[bytes]:
        """The weight file without its header, which contains a hash of the source text."""
        chunks: Sequence[bytes] = self._files.get("weights/replay.weights", ())
        return chunks[1:]

    def load_library(self, batch: int) -> tuple[list[tuple[NDArray[Any], bool]], native.Plan]:
        """Zeroed tensors, each with whether it is an output, and a plan that runs on them."""
        program = replace(self.program, target=_get_host_target(self.program.target))
        directory = build._build_library(uuid4(), lambda: [program])
        (specialization,) = native.Library(directory).select_specializations()
        parameters = [parameter for parameter in specialization.tensors if parameter]
        batch = batch if any(parameter.type.batched for parameter in parameters) else 1
        tensors = [
            (np.zeros(p.type.with_batch(batch).storage_shape, p.type.dtype.numpy), p.is_output)
            for p in parameters
        ]
        return tensors, specialization.create_plan(batch, 1)


def read_problem(path: Path) -> Problem:
    _, (problem,) = project.read_source(path)
    return problem


def plan_variants(
    problem: Problem, target_name: str, storage: str | None, names: Sequence[str], seed: str
) -> Iterator[Variant]:
    """Those of `names` that apply. A family takes a seeded random one of its candidates in each
    layer that has any, which also reaches the schedules that only tuning selects."""
    target, options = TARGETS[target_name], Options(storage=DType(storage) if storage else None)
    draft = prepare_program(problem, target, options)
    for name in names:
        if name == DEFAULT and target.is_hosted:
            yield Variant(
                name, draft.build_program([layer.candidates[0] for layer in draft.layers])
            )
        elif name == DEFAULT:  # the default RAM budget takes part in the selection
            yield Variant(name, lower_problem(problem, target, options))
        else:
            members = [_filter_family(layer.candidates, name) for layer in draft.layers]
            if any(members):
                selected = [
                    Random(f"{seed} {index}").choice(members[index] or layer.candidates[:1])
                    for index, layer in enumerate(draft.layers)
                ]
                yield Variant(name, draft.build_program(selected))


def get_compiler_flags(target_name: str) -> Sequence[str]:
    return TARGETS[target_name].flags


def is_runnable(target_name: str) -> bool:
    return _get_host_target(TARGETS[target_name]).is_runnable_on_host


def _get_host_target(target: Target) -> Target:
    """Without AVX-512, its schedules run on the compiler's vector types."""
    if target.name == AVX512_EMULATED.name and not target.is_runnable_on_host:
        return replace(AVX512_EMULATED, name="portable")  # the name selects the compiler flags
    return target


def _filter_family(candidates: Sequence[Candidate], family: str) -> list[Candidate]:
    """Ordered by their numbers, so that a change in the estimates rarely changes the selection."""
    members = (candidate for candidate in candidates if FAMILIES[family](candidate.schedule))
    return sorted(members, key=lambda candidate: _get_sizes(candidate.schedule))


def _is_packed(schedule: Schedule) -> bool:
    return schedule.parameters.get("input_layout") == "packed"


def _get_sizes(schedule: Schedule) -> list[list[int]]:
    """`register_tile=6x16 k_block=8` gives [[6, 16], [8]]. Recordings do not include `kr`."""
    return [
        list(value) if isinstance(value, tuple) else [value]
        for name, value in schedule.parameters.items()
        if not isinstance(value, bool | str) and name != "kr"
    ]
