"""One self-contained HTML page: each layer's algorithm and cost, and the arena over time."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from kernelmill.codegen import environment
from kernelmill.ir.program import MemorySpace, Program
from kernelmill.transforms import plan_memory


@dataclass(frozen=True)
class _Block:
    """A buffer's rectangle in the arena chart."""

    name: str
    offset: int
    nbytes: int
    live_range: range
    kind: str  # "value", "temporary" or "scratch"


@dataclass(frozen=True)
class _Section:
    program: Program
    blocks: list[_Block]
    live_bytes: list[int]  # at each step
    arena_bytes: int  # for one thread, and one element of a run-time batch
    weight_bytes: int


def render(name: str, programs: Sequence[Program]) -> str:
    sections = [_create_section(program) for program in programs]
    return environment.render("report.html.j2", name=name, sections=sections)


def _create_section(program: Program) -> _Section:
    steps, blocks = program.run, []
    changes = [0] * (len(steps) + 1)
    starts = {MemorySpace.WORKSPACE: 0, MemorySpace.BATCH: program.fixed_bytes}
    for buffer, live_range in plan_memory.compute_live_ranges(
        [plan_memory.get_buffers(step) for step in steps]
    ).items():
        allocation, first, last = (
            program.allocations[buffer],
            steps[live_range[0]],
            steps[live_range[-1]],
        )
        if allocation.space in starts:
            is_within_layer = (first.layer, first.algorithm) == (last.layer, last.algorithm)
            kind = (
                "scratch"
                if buffer is first.scratch
                else "temporary"
                if is_within_layer
                else "value"
            )
            offset = starts[allocation.space] + allocation.offset
            blocks.append(_Block(buffer.name, offset, buffer.nbytes, live_range, kind))
            changes[live_range.start] += buffer.nbytes
            changes[live_range.stop] -= buffer.nbytes
    allocations = program.allocations.items()
    constants = sum(
        buffer.nbytes
        for buffer, allocation in allocations
        if allocation.space is MemorySpace.CONSTANT
    )
    return _Section(
        program,
        blocks,
        list(accumulate(changes[:-1])),
        program.fixed_bytes + program.bytes_per_batch_element,
        constants + program.packed_bytes,
    )
