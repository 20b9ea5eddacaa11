"""Runs a graph in float64, and measures a result against the accuracy bound."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from kernelmill.ir.graph import Graph, Node, Value
from kernelmill.ir.tensor import Array, DType

STRICT_TOLERANCE, RELAXED_TOLERANCE = 5e-5, 2e-4  # of the largest output
STRICT_L2_TOLERANCE = 1e-5
MODEL_L2_TOLERANCE = 1e-4
CANCELLATION_TOLERANCE = 1e-6  # of the sum of the terms' magnitudes
# Of the largest operand or result of an elementwise node after a convolution.
ELEMENTWISE_TOLERANCE = 1e-6


def _run_exactly(node: Node, operands: Sequence[Array]) -> Sequence[Array]:
    return node.op.compute_reference(operands)


def evaluate_graph(
    graph: Graph,
    inputs: Sequence[Array],
    run_node: Callable[[Node, Sequence[Array]], Sequence[Array]] = _run_exactly,
) -> tuple[Array, ...]:
    """The outputs of a frontend's graph. By default nothing is rounded between its nodes."""
    known = {v: np.asarray(x, np.float64) for v, x in zip(graph.inputs, inputs, strict=True)}
    uses = Counter([*graph.outputs, *(value for node in graph.nodes for value in node.inputs)])

    def take(values: Sequence[Value]) -> list[Array]:
        arrays = [known[v] if v.data is None else np.asarray(v.data, np.float64) for v in values]
        uses.subtract(values)
        for value in values:
            if not uses[value]:
                known.pop(value, None)
        return arrays

    with np.errstate(all="ignore"):
        for node in graph.nodes:
            known.update(zip(node.outputs, run_node(node, take(node.inputs)), strict=True))
    return tuple(take(graph.outputs))


@dataclass(frozen=True)
class Accuracy:
    relative_l2: float
    bound_fraction: float  # of the bound that is used up: at most 1 passes

    @property
    def is_within_bound(self) -> bool:
        return self.bound_fraction <= 1


def measure_accuracy(
    actual: Array,
    ref: Array,
    dtype: DType,
    relaxed_accuracy: bool = False,
    magnitude: Array | None = None,
) -> Accuracy:
    """An operator's error. `magnitude` is from `Op.compute_magnitudes`, for sums that cancel."""
    with np.errstate(all="ignore"):
        actual = np.asarray(actual, np.float64)
        rounded = ref.astype(dtype.numpy).astype(np.float64)
        finite = np.isfinite(rounded)
        if not np.array_equal(actual[~finite], rounded[~finite], equal_nan=True):
            return Accuracy(np.inf, np.inf)
        error, ref = np.abs(actual[finite] - ref[finite]), np.abs(ref[finite])
        if not np.isfinite(error).all():
            return Accuracy(np.inf, np.inf)
        if not error.any():
            return Accuracy(0.0, 0.0)
        strict = dtype is DType.F32 and not relaxed_accuracy
        rounding = _bound_rounding(ref, dtype)
        cancelled = (
            np.zeros(()) if magnitude is None else CANCELLATION_TOLERANCE * magnitude[finite]
        )
        allowed = np.fmax(_get_tolerance(dtype, relaxed_accuracy) * ref.max(), cancelled)
        share = float((error / (rounding + allowed)).max())
        norm = np.linalg.norm
        if strict:
            allowed_l2 = max(STRICT_L2_TOLERANCE * norm(ref), norm(cancelled), norm(rounding))
            share = max(share, float(norm(error) / allowed_l2))
        return Accuracy(float(norm(error) / norm(ref)), share)


def measure_locality(graph: Graph, inputs: Sequence[Array], actual: Array) -> float | None:
    """The largest ratio of an output's error to its locality bound: at most 1 passes.

    The bound is t * sum|w| * max|x| over the output's own window, plus rounding, so an all-zero
    window must give exactly the bias. Non-finite outputs are left to `accuracy`. Returns None
    unless `graph` is one convolution followed only by elementwise nodes.
    """
    if len(graph.outputs) != 1 or not graph.nodes:
        return None
    convolution, *epilogue = graph.nodes
    if not all(node.op.is_elementwise for node in epilogue):
        return None
    constants = {v: v.data for node in graph.nodes for v in node.inputs if v.data is not None}
    arrays = constants | dict(zip(graph.inputs, inputs, strict=True))
    known = {value: np.asarray(array, np.float64) for value, array in arrays.items()}
    with np.errstate(all="ignore"):
        operands = [known[value] for value in convolution.inputs]
        scale = convolution.op.compute_locality_scale(operands)
        if scale is None:
            return None
        (result,), (output,) = convolution.outputs, graph.outputs
        (known[result],) = convolution.op.compute_reference(operands)
        tolerance = _get_tolerance(
            result.type.dtype, getattr(convolution.op, "relaxed_accuracy", False)
        )
        # The bias is added in f32, and products below its smallest normal value may underflow.
        rounding = _bound_rounding(known[result], DType.F32) + np.finfo(np.float32).tiny
        bounds = {result: np.where(scale == 0, 0, tolerance * scale + rounding)}
        for node in epilogue:
            known[node.outputs[0]], bounds[node.outputs[0]] = _propagate_bound(node, known, bounds)
        if output not in bounds:
            return None

        expected, bound, dtype = known[output], bounds[output], output.type.dtype
        actual = np.asarray(actual, np.float64)
        rounded = expected.astype(dtype.numpy).astype(np.float64)
        allowed = np.where(bound == 0, 0, bound + _bound_rounding(expected, dtype))
        ratios = np.abs(actual - expected) / allowed
        is_compared = (actual != rounded) & np.isfinite(actual + rounded + bound)
        return float(ratios.max(initial=0, where=is_compared))


def _propagate_bound(
    node: Node, known: Mapping[Value, Array], bounds: Mapping[Value, Array]
) -> tuple[Array, Array]:
    """An elementwise node's result and its error bound, given the `bounds` of its operands."""
    operands = [known[value] for value in node.inputs]
    (result,) = node.op.compute_reference(operands)
    magnitude, bound = np.abs(result), np.zeros(result.shape)
    for index, value in enumerate(node.inputs):
        magnitude = np.maximum(magnitude, np.abs(operands[index]))
        if value in bounds:
            lower, upper = (
                node.op.compute_reference([*operands[:index], endpoint, *operands[index + 1 :]])[0]
                for endpoint in (known[value] - bounds[value], known[value] + bounds[value])
            )
            bound += np.maximum(np.abs(lower - result), np.abs(upper - result))
    return result, bound + ELEMENTWISE_TOLERANCE * magnitude


def _get_tolerance(dtype: DType, relaxed_accuracy: bool) -> float:
    return STRICT_TOLERANCE if dtype is DType.F32 and not relaxed_accuracy else RELAXED_TOLERANCE


def _bound_rounding(values: Array, dtype: DType) -> Array:
    """The largest error of rounding `values` to `dtype`."""
    epsilon, min_subnormal = dtype.precision
    return np.asarray(np.maximum(epsilon * np.abs(values), min_subnormal) / 2)
