"""The pass pipeline, which lowers a problem to a program for one target."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from kernelmill.errors import Error
from kernelmill.ir.graph import Graph, Value
from kernelmill.ir.problem import MODEL, Problem
from kernelmill.ir.program import Allocation, MemorySpace, Program, Step
from kernelmill.ir.tensor import round_up
from kernelmill.ir.view import Buffer, View
from kernelmill.kernels.common.registry import Candidate
from kernelmill.options import Options
from kernelmill.targets.target import Target
from kernelmill.transforms import plan_memory
from kernelmill.transforms.assign_views import assign_views
from kernelmill.transforms.fuse import fuse_epilogues, fuse_prologues
from kernelmill.transforms.fuse_moments import fuse_moments
from kernelmill.transforms.layout import assign_types
from kernelmill.transforms.prepack import fold_constants, split_pack_steps
from kernelmill.transforms.select import Layer, create_layers
from kernelmill.transforms.simplify import simplify
from kernelmill.transforms.split_norms import split_group_norms
from kernelmill.transforms.storage import assign_storage

Pass = Callable[[Graph], Graph]

MODEL_PASSES: tuple[Pass, ...] = (split_group_norms,)
PASSES: tuple[Pass, ...] = (fuse_epilogues, fuse_prologues)

# The default RAM budget of a bare-metal target, relative to the minimum arena size.
BARE_METAL_BUDGET_FACTOR = 1.1


def lower_problem(problem: Problem, target: Target, options: Options | None = None) -> Program:
    options = options or Options()
    unscheduled = prepare_program(problem, target, options)
    budget = options.ram_budget
    if budget is None and target.is_hosted:
        return unscheduled.build_program([layer.candidates[0] for layer in unscheduled.layers])
    smallest = unscheduled.build_within_budget(0)
    if budget is None:
        budget = int(smallest.arena_bytes * BARE_METAL_BUDGET_FACTOR) + 1024
    elif smallest.arena_bytes > budget:
        raise Error(
            f"{problem.name}: no plan fits in {budget} bytes of RAM on {target.name}; "
            f"the minimum is {smallest.arena_bytes} bytes"
        )
    # The arena fragments, so reduce the per-layer budget until the program fits.
    for tenths in range(10, 0, -1):
        program = unscheduled.build_within_budget(
            smallest.arena_bytes + (budget - smallest.arena_bytes) * tenths // 10
        )
        if program.arena_bytes <= budget:
            return program
    return smallest


def prepare_program(problem: Problem, target: Target, options: Options) -> "UnscheduledProgram":
    graph = simplify(problem.graph) if problem.operator == MODEL else problem.graph
    dtypes = assign_storage(graph, options.storage)
    for apply_pass in MODEL_PASSES + PASSES if problem.operator == MODEL else PASSES:
        graph = apply_pass(graph)
    views = assign_views(graph, assign_types(graph, target, dtypes))
    for view in views.values():
        _check_addressable(problem, target, view.buffer.nbytes)
    layers = create_layers(problem, graph, views, target, options)
    # A pass may replace an output value.
    renamed = dict(zip(problem.graph.outputs, graph.outputs, strict=True))
    tensors = {value: views[renamed.get(value, value)] for value in problem.tensors if value}
    return UnscheduledProgram(problem, target, tensors, layers)


@dataclass(frozen=True)
class UnscheduledProgram:
    """A program before a candidate is selected for each layer."""

    problem: Problem
    target: Target
    tensors: Mapping[Value, View]
    layers: Sequence[Layer]

    def build_within_budget(self, budget: int) -> Program:
        """Selects for each layer the best candidate that fits in `budget` with the live values."""
        nodes = (layer.bound_node for layer in self.layers)
        step_buffers = [
            [view.buffer for operand in node.inputs + node.outputs for view in operand.views]
            for node in nodes
        ]
        live_ranges = self._filter_workspace(plan_memory.compute_live_ranges(step_buffers))
        remaining_bytes = [budget] * len(self.layers)
        for buffer, live_range in live_ranges.items():
            for step_index in live_range:
                remaining_bytes[step_index] -= buffer.nbytes
        pairs = zip(self.layers, remaining_bytes, strict=True)
        return self.build_program([layer.select_candidate(nbytes) for layer, nbytes in pairs])

    def build_program(self, selected: Sequence[Candidate]) -> Program:
        steps = fold_constants(
            [
                Step(kernel, layer.name, candidate.schedule, layer.workload, layer.tuned_schedule)
                for layer, candidate in zip(self.layers, selected, strict=True)
                for kernel in candidate.kernels
            ]
        )
        weights = (self.tensors[value].buffer for value in self.problem.weights)
        outputs = (self.tensors[value].buffer for value in self.problem.graph.outputs)
        pack, run = split_pack_steps(fuse_moments(steps), weights, outputs)
        run = [_attach_scratch(step) for step in run]
        alignment = self.target.alignment

        allocations = {
            self.tensors[value].buffer: Allocation(MemorySpace.TENSOR, tensor_index)
            for tensor_index, value in enumerate(self.problem.tensors)
            if value
        }
        live_ranges = plan_memory.compute_live_ranges(
            [plan_memory.get_buffers(step) for step in run]
        )
        allocations |= {
            buffer: Allocation(MemorySpace.CONSTANT)
            for buffer in live_ranges
            if buffer.data is not None
        }
        packed = {view.buffer: range(1) for step in pack for view in step.kernel.writes}
        ranges_by_space = {
            MemorySpace.PACKED: packed,
            MemorySpace.WORKSPACE: {},
            MemorySpace.BATCH: {},
        }
        for buffer, live_range in self._filter_workspace(live_ranges).items():
            if buffer not in packed:
                space = MemorySpace.BATCH if buffer.batched else MemorySpace.WORKSPACE
                ranges_by_space[space][buffer] = live_range
        sizes = []
        for space, ranges in ranges_by_space.items():
            offsets, size = plan_memory.plan_arena(ranges, alignment)
            allocations |= {buffer: Allocation(space, offset) for buffer, offset in offsets.items()}
            sizes.append(size)
        scratch_bytes = max((step.scratch.nbytes for step in run if step.scratch), default=0)
        sizes.append(round_up(scratch_bytes, alignment))
        _check_addressable(self.problem, self.target, sum(sizes))
        return Program(self.problem, self.target, tuple(pack), tuple(run), allocations, *sizes)

    def _filter_workspace(self, live_ranges: Mapping[Buffer, range]) -> dict[Buffer, range]:
        caller_buffers = {view.buffer for view in self.tensors.values()}
        return {
            buffer: live_range
            for buffer, live_range in live_ranges.items()
            if buffer not in caller_buffers and buffer.data is None
        }


def _attach_scratch(step: Step) -> Step:
    nbytes = 4 * step.kernel.scratch_floats
    return replace(step, scratch=Buffer(f"{step.layer} scratch", nbytes)) if nbytes else step


def _check_addressable(problem: Problem, target: Target, nbytes: int) -> None:
    if nbytes >= 2 ** (target.pointer_bits - 1):
        raise Error(
            f"{problem.name}: needs a buffer of {nbytes} bytes, "
            f"which the {target.pointer_bits}-bit target {target.name} cannot address"
        )
