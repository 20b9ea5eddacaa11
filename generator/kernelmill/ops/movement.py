"""Operators that only move elements. Their references work on arrays of any type."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Literal

import numpy as np

from kernelmill.errors import create_mismatch_error
from kernelmill.ir.graph import Op
from kernelmill.ir.tensor import Array, Shape, TensorType

PadMode = Literal["constant", "edge", "reflect", "wrap"]


@dataclass(frozen=True)
class Reshape(Op):
    shape: Shape

    def infer_types(self, inputs: Sequence[TensorType]) -> tuple[TensorType, ...]:
        (x,) = inputs
        if prod(self.shape) != x.size:
            raise create_mismatch_error("shape", f"{x.size} elements", list(self.shape))
        return (TensorType(self.shape, x.dtype),)

    def compute_reference(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        return (inputs[0].reshape(self.shape),)


@dataclass(frozen=True)
class Transpose(Op):
    """Axis i of the output is axis `order[i]`."""

    order: Shape

    @staticmethod
    def swap_last_axes(rank: int) -> "Transpose":
        return Transpose((*range(rank - 2), rank - 1, rank - 2))

    def infer_types(self, inputs: Sequence[TensorType]) -> tuple[TensorType, ...]:
        (x,) = inputs
        if sorted(self.order) != list(range(x.rank)):
            raise create_mismatch_error("perm", f"a permutation of {x.rank} axes", list(self.order))
        return (TensorType(tuple(x.shape[axis] for axis in self.order), x.dtype),)

    def compute_reference(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        return (inputs[0].transpose(self.order),)


@dataclass(frozen=True)
class Slice(Op):
    """The indices to keep, for each axis."""

    ranges: tuple[range, ...]

    @staticmethod
    def from_ranges(shape: Shape, ranges_by_axis: dict[int, range]) -> "Slice":
        return Slice(tuple(ranges_by_axis.get(axis, range(n)) for axis, n in enumerate(shape)))

    def infer_types(self, inputs: Sequence[TensorType]) -> tuple[TensorType, ...]:
        return (replace(inputs[0], shape=tuple(map(len, self.ranges))),)

    def compute_reference(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        slices = (slice(r.start, r.stop if r.stop >= 0 else None, r.step) for r in self.ranges)
        return (inputs[0][*slices, ...],)


@dataclass(frozen=True)
class Expand(Op):
    """Broadcasts to `shape`, which has the input's rank."""

    shape: Shape

    def infer_types(self, inputs: Sequence[TensorType]) -> tuple[TensorType, ...]:
        return (replace(inputs[0], shape=self.shape),)

    def compute_reference(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        return (np.broadcast_to(inputs[0], self.shape),)


@dataclass(frozen=True)
class Concat(Op):
    axis: int  # not negative

    def infer_types(self, inputs: Sequence[TensorType]) -> tuple[TensorType, ...]:
        other_extents = {(x.rank, x.shape[: self.axis], x.shape[self.axis + 1 :]) for x in inputs}
        if len(other_extents) != 1:
            expected = f"shapes that differ only on axis {self.axis}"
            raise create_mismatch_error("inputs", expected, [list(x.shape) for x in inputs])
        _, before, after = other_extents.pop()
        extent = sum(x.shape[self.axis] for x in inputs)
        return (replace(inputs[0], shape=(*before, extent, *after)),)

    def compute_reference(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        return (np.concatenate(inputs, self.axis),)


@dataclass(frozen=True)
class Pad(Op):
    padding_before: Shape  # for each axis; not negative
    padding_after: Shape
    mode: PadMode = "constant"
    value: float = 0.0

    def infer_types(self, inputs: Sequence[TensorType]) -> tuple[TensorType, ...]:
        (x,) = inputs
        shape = tuple(map(sum, zip(self.padding_before, x.shape, self.padding_after, strict=True)))
        return (replace(x, shape=shape),)

    def compute_reference(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        widths = list(zip(self.padding_before, self.padding_after, strict=True))
        if self.mode == "constant":
            return (np.pad(inputs[0], widths, constant_values=self.value),)
        return (np.pad(inputs[0], widths, self.mode),)


@dataclass(frozen=True, eq=False)
class Gather(Op):
    """Selects `indices` along some axes, each independently of the others."""

    indices: Mapping[int, Array]  # for each gathered axis, indices within its extent

    def infer_types(self, inputs: Sequence[TensorType]) -> tuple[TensorType, ...]:
        (x,) = inputs
        shape = tuple(len(self.indices.get(axis, range(n))) for axis, n in enumerate(x.shape))
        return (replace(x, shape=shape),)

    def compute_reference(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        (x,) = inputs
        # Axes that shrink go first, so that no intermediate exceeds the input or the output.
        for axis in sorted(self.indices, key=lambda axis: len(self.indices[axis]) / x.shape[axis]):
            x = x.take(self.indices[axis], axis)
        return (x,)
