"""Resizing by interpolation, one axis after another, as ONNX defines it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import ceil

import numpy as np

from kernelmill import limits
from kernelmill.errors import create_mismatch_error
from kernelmill.ir.graph import Op
from kernelmill.ir.tensor import Array, Shape, TensorType

# The input coordinate of output index i, given the scale, input extent n and output extent m.
COORDINATES: dict[str, Callable[[Array, float, int, int], Array]] = {
    "half_pixel": lambda i, scale, n, m: (i + 0.5) / scale - 0.5,
    "half_pixel_symmetric": lambda i, scale, n, m: (i + 0.5 - m / 2) / scale + n / 2 - 0.5,
    "pytorch_half_pixel": lambda i, scale, n, m: (i + 0.5) / scale - 0.5 if m > 1 else i,
    "align_corners": lambda i, scale, n, m: i * (n - 1) / max(m - 1, 1),
    "asymmetric": lambda i, scale, n, m: i / scale,
}

ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}

MODES = ("nearest", "linear", "cubic")


@dataclass(frozen=True, eq=False)
class ResampleTable:
    """Along one axis, output i is the sum over k of `weights[i, k]` times input `indices[i, k]`."""

    indices: Array
    weights: Array

    @staticmethod
    def from_indices(indices: Array) -> "ResampleTable":
        return ResampleTable(indices[:, None], np.ones((len(indices), 1)))


@dataclass(frozen=True)
class Resize(Op):
    shape: Shape  # of the output
    scales: tuple[float, ...]  # for each axis; output extent = floor(scale * input extent)
    source: Shape  # the input's shape
    mode: str = "nearest"
    coordinates: str = "half_pixel"
    rounding: str = "round_prefer_floor"
    cubic_a: float = -0.75
    exclude_outside: bool = False
    antialias: bool = False

    def infer_types(self, inputs: Sequence[TensorType]) -> tuple[TensorType, ...]:
        extents = [n for axis in self.axes for n in (self.source[axis], self.shape[axis])]
        if max(extents, default=0) > limits.MAX_TABLE:
            raise create_mismatch_error(
                "resized axes", f"extents up to {limits.MAX_TABLE}", max(extents)
            )
        return (replace(inputs[0], shape=self.shape),)

    @property
    def axes(self) -> list[int]:
        return [axis for axis, scale in enumerate(self.scales) if scale != 1]

    @property
    def repeats(self) -> Shape | None:
        """The repeat count for each spatial axis, or None if this is not a pure repetition."""
        factors = tuple(m // n for n, m in zip(self.source, self.shape, strict=True))
        if self.mode != "nearest" or min(self.axes, default=2) < 2:
            return None
        for axis in self.axes:
            repeated = np.arange(self.source[axis]).repeat(factors[axis])
            if not np.array_equal(self.compute_table(axis).indices[:, 0], repeated):
                return None
        return factors[2:]

    def compute_table(self, axis: int) -> ResampleTable:
        n, m, scale = self.source[axis], self.shape[axis], self.scales[axis]
        # Rounded, so that a scale such as 7/3 gives exact ties and exact integers.
        positions = COORDINATES[self.coordinates](np.arange(m, dtype=float), scale, n, m).round(9)
        if self.mode == "nearest":
            return ResampleTable.from_indices(
                ROUNDINGS[self.rounding](positions).clip(0, n - 1).astype(int)
            )
        filter_scale = min(scale, 1) if self.antialias else 1
        radius = ceil((1 if self.mode == "linear" else 2) / filter_scale)
        indices = np.floor(positions).astype(int)[:, None] + np.arange(1 - radius, 1 + radius)
        weights = self._evaluate_filter(np.abs(indices - positions[:, None]) * filter_scale)
        if self.exclude_outside:
            weights *= (indices >= 0) & (indices < n)
        # A tap of weight 0 reads the nearest element, so that it cannot introduce a NaN.
        indices = np.where(weights == 0, np.rint(positions).astype(int)[:, None], indices)
        return ResampleTable(indices.clip(0, n - 1), weights / weights.sum(1, keepdims=True))

    def _evaluate_filter(self, distance: Array) -> Array:
        if self.mode == "linear":
            return (1 - distance).clip(0)
        inner_lobe = ((self.cubic_a + 2) * distance - (self.cubic_a + 3)) * distance**2 + 1
        outer_lobe = self.cubic_a * (distance - 1) * (distance - 2) ** 2
        return np.asarray(np.select([distance < 1, distance < 2], [inner_lobe, outer_lobe]))

    def compute_reference(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        (x,) = inputs
        for axis in self.axes:
            table = self.compute_table(axis)
            weights = table.weights.T.reshape(-1, self.shape[axis], *[1] * (x.ndim - axis - 1))
            terms = zip(table.indices.T, weights, strict=True)
            x = np.asarray(sum(x.take(indices, axis) * weight for indices, weight in terms))
        return (x,)
