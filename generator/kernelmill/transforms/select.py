"""Generates each node's candidate schedules, and ranks them."""

from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from kernelmill.errors import create_mismatch_error
from kernelmill.ir.graph import Fusion, Graph, Node, Value
from kernelmill.ir.problem import MODEL, Problem
from kernelmill.ir.view import Buffer, InputOperand, OutputOperand, View
from kernelmill.kernels.common.cost import estimate_weight_cycles, overlap_cycles
from kernelmill.kernels.common.registry import (
    BoundNode,
    Candidate,
    filter_candidates,
    get_algorithm,
)
from kernelmill.kernels.convolution import ALGORITHM_NAMES
from kernelmill.ops.conv import Conv, ConvTranspose
from kernelmill.options import Options
from kernelmill.targets.target import Target
from kernelmill.transforms.prepack import can_fold, can_prepack, is_constant
from kernelmill.tuning.matching import find_nearest_schedule
from kernelmill.tuning.migration import VERSION_1_ALGORITHM_NAMES
from kernelmill.tuning.schedule import Schedule
from kernelmill.tuning.workload import Workload, create_workload

# The assumed fraction of calls with constant weights that do not prepack them.
UNPACKED_CALL_FRACTION = 0.05


@dataclass(frozen=True)
class Layer:
    name: str
    bound_node: BoundNode[Any]
    workload: Workload
    estimates: Mapping[Schedule, float]  # cycles
    candidates: tuple[Candidate, ...]  # in order of preference
    tuned_schedule: Schedule | None  # the tuning record's, or its nearest successor

    def select_top_candidates(self, count: int) -> list[Candidate]:
        """Ranks by estimate, with a penalty for each earlier schedule of the same prefix."""
        prefix_counts: Counter[tuple[object, ...]] = Counter()
        scores = {}
        for candidate in self.candidates:
            schedule = candidate.schedule
            parameters = [item for item in schedule.parameters.items() if item[1] is not True]
            prefixes = [(schedule.algorithm, length, *parameters[:length]) for length in range(3)]
            scores[schedule] = self.estimates[schedule] * prod(
                (1 + prefix_counts[prefix]) ** 0.04 for prefix in prefixes
            )
            prefix_counts.update(prefixes)
        max_score = 2 * min(scores.values())
        viable_candidates = [c for c in self.candidates if scores[c.schedule] <= max_score]
        return sorted(viable_candidates, key=lambda c: scores[c.schedule])[:count]

    def count_workspace_bytes(self, candidate: Candidate) -> int:
        """Returns the workspace that `candidate` needs in addition to the node's values."""
        output_buffers = {operand.view.buffer for operand in self.bound_node.outputs}
        kernels = [k for k in candidate.kernels if any(v.buffer.data is None for v in k.reads)]
        written = {view.buffer for kernel in kernels for view in kernel.writes}
        scratch_bytes = max((4 * kernel.scratch_floats for kernel in kernels), default=0)
        return scratch_bytes + sum(buffer.nbytes for buffer in written - output_buffers)

    def select_candidate(self, max_bytes: float) -> Candidate:
        """Returns the best candidate with a workspace of at most `max_bytes`, else the smallest."""
        fitting = (c for c in self.candidates if self.count_workspace_bytes(c) <= max_bytes)
        return next(fitting, None) or min(self.candidates, key=self.count_workspace_bytes)


def create_layers(
    problem: Problem,
    graph: Graph,
    views: Mapping[Value, View],
    target: Target,
    options: Options,
) -> list[Layer]:
    """`graph` is `problem.graph` after the graph passes."""
    weight_buffers = {views[value].buffer for value in problem.weights}  # can be prepacked
    constant_bytes = sum(
        view.buffer.nbytes for value, view in views.items() if value.data is not None
    )
    layers = []
    for node in graph.nodes:
        is_convolution = isinstance(node.op, Conv | ConvTranspose)
        requested = options.algorithm if is_convolution else None
        is_required = problem.operator != MODEL  # a model's layer may fall back on any candidate
        if not requested and node is graph.nodes[0]:
            requested, is_required = problem.algorithm, True
        bound_node = replace(_bind_node(node, views, target), algorithm=requested)
        algorithm = get_algorithm(node.op)
        alias = algorithm.alias and algorithm.alias(node.op, bound_node.inputs[0].view)
        if alias and alias.is_same(bound_node.outputs[0].view):
            continue
        workload = create_workload(
            target.name, bound_node.op, bound_node.inputs, bound_node.outputs
        )
        recorded = options.choices.get(workload)
        bound_node = replace(bound_node, is_tuned=recorded is not None)
        candidates = list(algorithm.generate_candidates(bound_node))
        estimates = {
            c.schedule: estimate_run_cycles(c, weight_buffers, constant_bytes) for c in candidates
        }
        tuned = recorded and find_nearest_schedule(
            recorded, sorted(estimates, key=estimates.__getitem__)
        )
        if requested:
            candidates = _restrict_candidates(candidates, requested, is_required)
        candidates.sort(key=lambda c: (c.schedule != tuned, estimates[c.schedule]))
        layers.append(Layer(node.name, bound_node, workload, estimates, tuple(candidates), tuned))
    if options.algorithm is not None:
        _check_algorithm_name(options.algorithm, problem, layers)
    return layers


def _check_algorithm_name(name: str, problem: Problem, layers: Sequence[Layer]) -> None:
    """A name with parameters, such as a tile, must match a candidate of some layer of a model."""
    known_names = ALGORITHM_NAMES + VERSION_1_ALGORITHM_NAMES
    if name and any(known_name.startswith(name) for known_name in known_names):
        return
    if name.partition(" ")[0] not in known_names:
        raise create_mismatch_error("algorithm", f"one of {', '.join(ALGORITHM_NAMES)}", repr(name))
    selected = [layer.candidates[0] for layer in layers if layer.bound_node.algorithm]
    if problem.operator == MODEL and not filter_candidates(selected, name):
        raise create_mismatch_error(
            "algorithm", "one that serves a convolution of this model", repr(name)
        )


def estimate_run_cycles(
    candidate: Candidate, weight_buffers: Set[Buffer], constant_bytes: int
) -> float:
    """Returns the cycles per run, in a program with `constant_bytes` of weights."""
    cycles, prepacked = 0.0, set(weight_buffers)
    folded: set[Buffer] = set()
    for kernel in candidate.kernels:
        if can_fold(kernel, folded):
            folded.update(view.buffer for view in kernel.writes)
        elif can_prepack(kernel, prepacked):
            prepacked.update(view.buffer for view in kernel.writes)
            cycles += UNPACKED_CALL_FRACTION * kernel.cycles
        else:
            # Between two runs of a layer, all other layers' weights pass through the caches.
            constant_buffers = (view.buffer for view in kernel.reads if is_constant(view, folded))
            nbytes = max((buffer.nbytes for buffer in constant_buffers), default=0)
            fetch_cycles = estimate_weight_cycles(kernel.target, nbytes, 3 * constant_bytes)
            cycles += overlap_cycles(kernel.cycles, fetch_cycles)
    return cycles


def _restrict_candidates(
    candidates: list[Candidate], prefix: str, is_required: bool
) -> list[Candidate]:
    matching = filter_candidates(candidates, prefix)
    if is_required and not matching:
        families = sorted({candidate.schedule.algorithm for candidate in candidates})
        expected = f"one that serves this problem within the accuracy bound ({', '.join(families)})"
        raise create_mismatch_error("algorithm", expected, repr(prefix))
    return matching or candidates


def _bind_node(node: Node, views: Mapping[Value, View], target: Target) -> BoundNode[Any]:
    def broadcast_operands(fusion: Fusion, value: Value) -> tuple[View, ...]:
        return tuple(
            views[operand].broadcast(value.type.shape) for operand in fusion.fused_operands
        )

    inputs = [InputOperand(views[value]) for value in node.inputs]
    outputs = [OutputOperand(views[value]) for value in node.outputs]
    inputs[0] = InputOperand(
        inputs[0].view, node.prologue.expr, broadcast_operands(node.prologue, node.inputs[0])
    )
    outputs[0] = OutputOperand(
        outputs[0].view, node.epilogue.expr, broadcast_operands(node.epilogue, node.outputs[0])
    )
    return BoundNode(node.op, tuple(inputs), tuple(outputs), target)
