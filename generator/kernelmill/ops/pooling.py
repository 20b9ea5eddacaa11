"""Pooling, in one to three spatial dimensions. Padding does not affect a result."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from kernelmill.errors import create_mismatch_error
from kernelmill.ir.graph import Op
from kernelmill.ir.tensor import Array, Shape, TensorType
from kernelmill.ops.conv import Window


@dataclass(frozen=True)
class Pool(Op):
    window: Window
    kernel_size: Shape

    reduction_op: ClassVar[np.ufunc]
    identity_value: ClassVar[float]

    def infer_types(self, inputs: Sequence[TensorType]) -> tuple[TensorType, ...]:
        (x,) = inputs
        self.window.check_input(x)
        if len(self.kernel_size) != self.window.rank or min(self.kernel_size) < 1:
            raise create_mismatch_error(
                "kernel", f"{self.window.rank} values of at least 1", list(self.kernel_size)
            )
        return (
            replace(
                x, shape=(*x.shape[:2], *self.window.get_output_size(x.shape[2:], self.kernel_size))
            ),
        )

    def compute_reference(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        (x,) = inputs
        size = self.window.get_output_size(x.shape[2:], self.kernel_size)
        x = self.window.pad(x, self.identity_value)
        y = np.full((*x.shape[:2], *size), self.identity_value)
        for _, slices in self.window.enumerate_taps(self.kernel_size, size):
            self.reduction_op(y, x[slices], out=y)
        return (y,)


class MaxPool(Pool):
    """Propagates NaN."""

    reduction_op = np.maximum
    identity_value = -np.inf


class SumPool(Pool):
    """Average pooling multiplies this sum by a constant, which may differ at the border."""

    reduction_op = np.add
    identity_value = 0.0

    def compute_magnitudes(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        return self.compute_reference([np.abs(inputs[0])])
