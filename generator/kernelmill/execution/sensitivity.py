"""Estimates the output error that rounding alone causes in a graph, for one input.

An extreme input can overflow a model, or make it amplify rounding errors. No runtime then meets the
accuracy bound, so a failure on that input does not indicate a kernel bug.
"""

from collections.abc import Sequence

import numpy as np

from kernelmill import reference
from kernelmill.ir.graph import Graph, Node
from kernelmill.ir.tensor import Array, DType

_TRIAL_COUNT = 3
_MARGIN = 4  # maximum ratio of an observed error to the largest simulated error
# Standard deviations of a node's simulated f32 error. Both depend only on the operands that an
# element reads, so they do not explain an error that spreads from other elements.
_RESULT_ERROR = 2e-7  # relative to the element
_SUM_ERROR = 2e-7  # relative to the sum of the magnitudes of the element's terms


def is_explained_by_rounding(
    graph: Graph, inputs: Sequence[Array], storage: DType | None, l2_errors: Sequence[float]
) -> bool:
    """Whether simulated rounding gives each output a relative error comparable to `l2_errors`."""
    random = np.random.default_rng(0)

    def run_node(node: Node, operands: Sequence[Array]) -> list[Array]:
        operands = [
            operand
            if value.data is None
            else _round_significand(operand, storage or value.type.dtype)
            for value, operand in zip(node.inputs, operands, strict=True)
        ]
        magnitudes, results = node.op.compute_magnitudes(operands), []
        for index, result in enumerate(node.op.compute_reference(operands)):
            deviation = (
                _SUM_ERROR * magnitudes[index] if magnitudes else _RESULT_ERROR * abs(result)
            )
            noise = np.nan_to_num(deviation, posinf=0) * random.standard_normal(result.shape)
            result = np.asarray(result + noise)
            for dtype in (node.outputs[index].type.dtype, storage or DType.F32):
                result = result.astype(dtype.numpy).astype(np.float64)
            results.append(result)
        return results

    expected = reference.evaluate_graph(graph, inputs)
    max_errors = np.zeros(len(expected))
    for _ in range(_TRIAL_COUNT):
        outputs = zip(
            reference.evaluate_graph(graph, inputs, run_node), expected, graph.outputs, strict=True
        )
        errors = [
            reference.measure_accuracy(actual, ref, value.type.dtype).relative_l2
            for actual, ref, value in outputs
        ]
        max_errors = np.maximum(max_errors, errors)
        if (_MARGIN * max_errors >= l2_errors).all():
            return True
    return False


def _round_significand(constant: Array, dtype: DType) -> Array:
    """Without overflow or underflow: a constant outside the range of `dtype` is kept wider."""
    significand, exponent = np.frexp(constant)
    return np.asarray(np.ldexp(significand.astype(dtype.numpy).astype(np.float64), exponent))
