"""Allocates buffers in one arena. Buffers with disjoint live ranges may share bytes."""

from collections.abc import Iterable, Mapping, Sequence

from kernelmill.ir.program import Step
from kernelmill.ir.tensor import round_up
from kernelmill.ir.view import Buffer


def get_buffers(step: Step) -> list[Buffer]:
    views = step.kernel.reads + step.kernel.writes
    return [view.buffer for view in views] + ([step.scratch] if step.scratch else [])


def compute_live_ranges(step_buffers: Sequence[Iterable[Buffer]]) -> dict[Buffer, range]:
    """Returns the step indices from each buffer's first use to its last."""
    live_ranges: dict[Buffer, range] = {}
    for step_index, buffers in enumerate(step_buffers):
        for buffer in buffers:
            live_ranges[buffer] = range(
                live_ranges[buffer].start if buffer in live_ranges else step_index, step_index + 1
            )
    return live_ranges


def plan_arena(
    live_ranges: Mapping[Buffer, range], alignment: int
) -> tuple[dict[Buffer, int], int]:
    """Returns the offsets and the arena size, for the better of two greedy orders."""
    orders = (
        sorted(live_ranges, key=lambda buffer: -buffer.nbytes),
        sorted(live_ranges, key=lambda buffer: -buffer.nbytes * len(live_ranges[buffer])),
    )
    return min(
        (_allocate_first_fit(order, live_ranges, alignment) for order in orders),
        key=lambda plan: plan[1],
    )


def _allocate_first_fit(
    order: Sequence[Buffer], live_ranges: Mapping[Buffer, range], alignment: int
) -> tuple[dict[Buffer, int], int]:
    occupied: dict[int, list[tuple[int, int]]] = {}  # byte ranges by step index
    offsets, arena_bytes = {}, 0
    for buffer in order:
        size, offset = round_up(buffer.nbytes, alignment), 0
        for start, end in sorted(
            {span for i in live_ranges[buffer] for span in occupied.get(i, ())}
        ):
            if offset + size <= start:
                break
            offset = max(offset, end)
        for step_index in live_ranges[buffer]:
            occupied.setdefault(step_index, []).append((offset, offset + size))
        offsets[buffer], arena_bytes = offset, max(arena_bytes, offset + size)
    return offsets, arena_bytes
