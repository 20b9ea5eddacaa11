"""Matrix products. The axes before the last two broadcast as in NumPy."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kernelmill.errors import create_mismatch_error
from kernelmill.ir.graph import Op
from kernelmill.ir.tensor import Array, TensorType


@dataclass(frozen=True)
class MatMul(Op):
    """Inputs: a (..., M, K) and b (..., K, N)."""

    def infer_types(self, inputs: Sequence[TensorType]) -> tuple[TensorType, ...]:
        a, b = inputs
        shapes = [list(a.shape), list(b.shape)]
        if min(a.rank, b.rank) < 2 or a.shape[-1] != b.shape[-2]:
            raise create_mismatch_error("inputs", "shapes [..., M, K] and [..., K, N]", shapes)
        try:
            batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        except ValueError:
            raise create_mismatch_error("inputs", "leading axes that broadcast", shapes) from None
        return (TensorType((*batch, a.shape[-2], b.shape[-1]), a.dtype),)

    def compute_reference(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        return (inputs[0] @ inputs[1],)

    def compute_magnitudes(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        return self.compute_reference([np.abs(array) for array in inputs])
