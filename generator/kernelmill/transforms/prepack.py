"""Hoists the steps that depend only on weights out of the run phase."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

from kernelmill.ir.program import Kernel, Step
from kernelmill.ir.view import Buffer, View


def is_constant(view: View, folded: Container[Buffer]) -> bool:
    return view.buffer.data is not None or view.buffer in folded


def can_fold(kernel: Kernel, folded: Container[Buffer]) -> bool:
    """Whether `kernel` can run at generation time, once the buffers in `folded` are constants."""
    return kernel.is_foldable and all(is_constant(view, folded) for view in kernel.reads)


def can_prepack(kernel: Kernel, weight_buffers: Container[Buffer]) -> bool:
    """Whether `kernel` can run in the pack phase, which has `weight_buffers` but no workspace."""
    return all(view.buffer in weight_buffers for view in kernel.reads) and not kernel.scratch_floats


def fold_constants(steps: Sequence[Step]) -> list[Step]:
    """Evaluates the steps that read only constants, such as the packing of a model's weights."""
    folded: dict[Buffer, Buffer] = {}

    def substitute_folded(view: View) -> View:
        return replace(view, buffer=folded[view.buffer]) if view.buffer in folded else view

    remaining = []
    for step in steps:
        kernel = step.kernel.with_views(substitute_folded)
        if can_fold(kernel, folded):
            buffer = kernel.writes[0].buffer
            folded[buffer] = replace(buffer, data=kernel.fold_constants())
        else:
            remaining.append(replace(step, kernel=kernel))
    return remaining


def split_pack_steps(
    steps: Sequence[Step], weights: Iterable[Buffer], outputs: Iterable[Buffer]
) -> tuple[list[Step], list[Step]]:
    """Returns the steps that run once for fixed `weights`, and the steps of every run."""
    weight_buffers, output_buffers = set(weights), set(outputs)
    pack_steps, run_steps = [], []
    for step in steps:
        writes = {view.buffer for view in step.kernel.writes}
        if can_prepack(step.kernel, weight_buffers) and not writes & output_buffers:
            weight_buffers |= writes
            pack_steps.append(step)
        else:
            run_steps.append(step)
    return pack_steps, run_steps
