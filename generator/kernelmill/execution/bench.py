"""Times compiled programs and their steps, through the C runtime."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kernelmill.errors import Error
from kernelmill.execution import harness, machine
from kernelmill.ir.program import Kernel, Program
from kernelmill.progress import Progress, ignore_progress
from kernelmill.targets.target import Target
from kernelmill.toolchain.platforms import Platform, get_platform

DURATION_MS = 300  # per program, which runs at least once


@dataclass(frozen=True)
class Timing:
    """Medians in seconds; on bare metal, instructions counted by the emulator."""

    program: Program
    batch: int
    total: float
    steps: tuple[float, ...]  # one per step of `program.run`


@dataclass(frozen=True)
class RooflineEfficiency:
    """Roofline time divided by measured time. Above 1, the kernel saves arithmetic."""

    fraction: float
    limit: str  # "FMA peak" or "copy"


def get_benchmark_platform(target: Target, toolchain: Path | None = None) -> Platform:
    platform = get_platform([target], toolchain)
    if target.is_hosted and (platform.toolchain_file or not target.is_runnable_on_host):
        raise Error(f"this machine cannot run {target.name}, and emulated timings are not valid")
    return platform


def time_programs(
    programs: Sequence[Program],
    platform: Platform,
    batch_sizes: Sequence[int] = (),
    thread_count: int = 1,
    progress: Progress = ignore_progress,
) -> list[Timing]:
    """`programs` must share one target. Packing the weights is not timed."""
    target = programs[0].target
    timings = []
    duration_ms = DURATION_MS if target.is_hosted else 0
    with harness.build_harness(programs, platform, progress) as runner:
        for index, program in enumerate(programs):
            progress("Timing", index, len(programs))
            for batch in (
                batch_sizes if batch_sizes and harness.is_batched(program.problem) else [1]
            ):
                inputs = harness.create_random_inputs(program.problem, batch)
                measurements = runner.run(
                    harness.Mode.BENCH, index, inputs, batch, thread_count, duration_ms
                )
                total, *steps = map(float, np.median(measurements["sample"], axis=0))
                # A Cortex-M's counter may overflow during the whole program.
                total = sum(steps) if np.isnan(total) else total
                timings.append(Timing(program, batch, total, tuple(steps)))
    return timings


def compute_roofline_efficiency(
    target: Target, kernels: Sequence[Kernel], seconds: float, batch: int = 1, thread_count: int = 1
) -> RooflineEfficiency:
    """A kernel's roofline is the slower of the FMA peak and a copy of its tensors."""
    min_seconds = {"FMA peak": 0.0, "copy": 0.0}
    for kernel in kernels:
        bytes_per_batch_element = sum(
            view.nbytes for view in kernel.reads + kernel.writes if view.batched
        )
        element_count = batch if bytes_per_batch_element else 1
        nbytes = kernel.nbytes + (element_count - 1) * bytes_per_batch_element
        arithmetic_seconds = (
            kernel.flops * element_count / machine.measure_fma_peak(target, thread_count)
        )
        copy_seconds = nbytes / machine.measure_copy_rate(target, nbytes, thread_count)
        limit = "FMA peak" if arithmetic_seconds > copy_seconds else "copy"
        min_seconds[limit] += max(arithmetic_seconds, copy_seconds)
    return RooflineEfficiency(
        sum(min_seconds.values()) / max(seconds, 1e-9),
        max(min_seconds, key=min_seconds.__getitem__),
    )
