"""Fuses the statistics of a norm into the output stage of the preceding convolution."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from kernelmill.ir.program import Step
from kernelmill.ir.view import Buffer
from kernelmill.kernels.winograd.partial_moments import fuse_partial_moments


def fuse_moments(steps: Sequence[Step]) -> list[Step]:
    fused_steps = list(steps)
    write_counts = Counter(view.buffer for step in steps for view in step.kernel.writes)
    producer_indices: dict[Buffer, int] = {}
    for step_index, step in enumerate(steps):
        reads = step.kernel.reads
        producer_index = producer_indices.get(reads[0].buffer) if reads else None
        if producer_index is not None and (
            kernels := fuse_partial_moments(fused_steps[producer_index].kernel, step.kernel)
        ):
            fused_steps[producer_index] = replace(fused_steps[producer_index], kernel=kernels[0])
            fused_steps[step_index] = replace(step, kernel=kernels[1])
        producer_indices |= {
            view.buffer: step_index for view in step.kernel.writes if write_counts[view.buffer] == 1
        }
    return fused_steps
