"""Group and layer normalization, and the statistics of a group norm as a separate operator."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from kernelmill.errors import create_mismatch_error
from kernelmill.ir.expr import make_operand
from kernelmill.ir.graph import Op
from kernelmill.ir.tensor import Array, DType, Layout, TensorType

T = TypeVar("T")

# The operands are x and the four outputs of `GroupMoments`. The prescale is a power of two that
# keeps extreme values in range. The offset subtracts the mean, and the shift compensates for the
# rounding error of the offset.
_X, _PRESCALE, _OFFSET, _SCALE, _SHIFT = map(make_operand, range(5))
NORMALIZE = (_X * _PRESCALE + _OFFSET) * _SCALE + _SHIFT


def check_epsilon(name: str, value: float) -> None:
    if not 0 <= value < math.inf:
        raise create_mismatch_error(name, "a finite number of at least 0", value)


class Norm(Op):
    """Inputs: x, then the weight if `has_weight`, then the bias if `has_bias`."""

    eps: float
    has_weight: bool
    has_bias: bool

    def get_weight_and_bias(self, inputs: Sequence[T]) -> tuple[T | None, T | None]:
        """The weight and the bias among a node's inputs."""
        return inputs[1] if self.has_weight else None, inputs[-1] if self.has_bias else None


@dataclass(frozen=True)
class GroupedNorm(Norm):
    """x is (N, C, ...); the weight and the bias are (C)."""

    groups: int
    eps: float = 1e-5
    has_weight: bool = True
    has_bias: bool = True

    def _check_inputs(self, inputs: Sequence[TensorType]) -> None:
        x = inputs[0]
        if x.rank < 2:
            raise create_mismatch_error("input", "at least 2 axes", list(x.shape))
        if self.groups < 1 or x.shape[1] % self.groups:
            raise create_mismatch_error(
                "groups", f"a divisor of the {x.shape[1]} channels", self.groups
            )
        check_epsilon("eps", self.eps)
        for name, type in zip(("weight", "bias"), self.get_weight_and_bias(inputs), strict=True):
            if type and type.shape != x.shape[1:2]:
                raise create_mismatch_error(name, f"shape [{x.shape[1]}]", list(type.shape))

    def _compute_moments(self, inputs: Sequence[Array]) -> tuple[Array, Array, Array]:
        """The mean, weight / standard deviation, and the bias: each (N, C, 1, ...)."""
        x = inputs[0]
        shape = (*x.shape[:2], *[1] * (x.ndim - 2))
        grouped = x.reshape(len(x), self.groups, -1)
        mean, variance = (
            moment.repeat(x.shape[1] // self.groups, 1)
            for moment in (grouped.mean(-1), grouped.var(-1))
        )
        weight, bias = self.get_weight_and_bias(inputs)
        scale = (1 if weight is None else weight) / np.sqrt(variance + self.eps)
        shift = np.broadcast_to(0.0 if bias is None else bias, mean.shape)
        return mean.reshape(shape), scale.reshape(shape), shift.reshape(shape)


@dataclass(frozen=True)
class GroupNorm(GroupedNorm):
    def infer_types(self, inputs: Sequence[TensorType]) -> tuple[TensorType, ...]:
        self._check_inputs(inputs)
        return (inputs[0],)

    def compute_reference(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        mean, scale, bias = self._compute_moments(inputs)
        return ((inputs[0] - mean) * scale + bias,)


@dataclass(frozen=True)
class GroupMoments(GroupedNorm):
    """The operands of NORMALIZE after x: four f32 tensors of (N, C, 1, ...)."""

    def infer_types(self, inputs: Sequence[TensorType]) -> tuple[TensorType, ...]:
        self._check_inputs(inputs)
        x = inputs[0]
        shape = (*x.shape[:2], *[1] * (x.rank - 2))
        return (replace(x, shape=shape, dtype=DType.F32, layout=Layout.PLAIN),) * 4

    def compute_reference(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        mean, scale, bias = self._compute_moments(inputs)
        return np.ones_like(mean), -mean, scale, bias


@dataclass(frozen=True)
class LayerNorm(Norm):
    """Over the axes from `axis` on. The weight and the bias broadcast to x."""

    axis: int
    eps: float = 1e-5
    has_weight: bool = True
    has_bias: bool = True

    def infer_types(self, inputs: Sequence[TensorType]) -> tuple[TensorType, ...]:
        x = inputs[0]
        if not -x.rank <= self.axis < x.rank:
            raise create_mismatch_error(
                "axis", f"a value from {-x.rank} to {x.rank - 1}", self.axis
            )
        if x.batched and self.axis % x.rank == 0:
            raise create_mismatch_error("axis", "an axis after the run-time batch", self.axis)
        check_epsilon("eps", self.eps)
        for name, type in zip(("weight", "bias"), self.get_weight_and_bias(inputs), strict=True):
            if type is None:
                continue
            pairs = zip(reversed(type.shape), reversed(x.shape), strict=False)
            if type.rank > x.rank or any(n not in (1, extent) for n, extent in pairs):
                expected = f"a shape that broadcasts to {list(x.shape)}"
                raise create_mismatch_error(name, expected, list(type.shape))
        return (replace(x, layout=Layout.PLAIN),)

    def compute_reference(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        x = inputs[0]
        axes = tuple(range(self.axis % x.ndim, x.ndim))
        y = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + self.eps)
        weight, bias = self.get_weight_and_bias(inputs)
        return (y * (1 if weight is None else weight) + (0 if bias is None else bias),)
