"""Reductions and softmax."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kernelmill.errors import create_mismatch_error
from kernelmill.ir.graph import Op
from kernelmill.ir.tensor import Array, Shape, TensorType

_REFERENCES: dict[str, Callable[..., Array]] = {
    "sum": np.sum,
    "mean": np.mean,
    "l2": lambda x, **options: np.sqrt(np.sum(x * x, **options)),
    "max": np.max,
    "min": np.min,
}


def _check_axes(name: str, axes: Shape, x: TensorType) -> None:
    if not all(-x.rank <= axis < x.rank for axis in axes):
        raise create_mismatch_error(name, f"values from {-x.rank} to {x.rank - 1}", list(axes))
    if x.batched and any(axis % x.rank == 0 for axis in axes):
        raise create_mismatch_error(name, "axes other than the run-time batch", list(axes))


@dataclass(frozen=True)
class Reduce(Op):
    """The output keeps the reduced axes, with extent 1."""

    kind: str  # sum, mean, l2, max or min
    axes: Shape

    def infer_types(self, inputs: Sequence[TensorType]) -> tuple[TensorType, ...]:
        (x,) = inputs
        if self.kind not in _REFERENCES:
            raise create_mismatch_error("kind", f"one of {', '.join(_REFERENCES)}", repr(self.kind))
        _check_axes("axes", self.axes, x)
        axes = self.normalize_axes(x.rank)
        return (replace(x, shape=tuple(1 if i in axes else n for i, n in enumerate(x.shape))),)

    def normalize_axes(self, rank: int) -> Shape:
        return tuple(sorted({axis % rank for axis in self.axes}))

    def compute_reference(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        (x,) = inputs
        return (
            np.asarray(_REFERENCES[self.kind](x, axis=self.normalize_axes(x.ndim), keepdims=True)),
        )

    def compute_magnitudes(self, inputs: Sequence[Array]) -> tuple[Array, ...] | None:
        return self.compute_reference([np.abs(inputs[0])]) if self.kind in ("sum", "mean") else None


@dataclass(frozen=True)
class Softmax(Op):
    axis: int
    log: bool = False

    def infer_types(self, inputs: Sequence[TensorType]) -> tuple[TensorType, ...]:
        (x,) = inputs
        _check_axes("axis", (self.axis,), x)
        return (x,)

    def compute_reference(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        shifted = inputs[0] - inputs[0].max(self.axis, keepdims=True)
        total = np.exp(shifted).sum(self.axis, keepdims=True)
        return (shifted - np.log(total) if self.log else np.exp(shifted) / total,)
