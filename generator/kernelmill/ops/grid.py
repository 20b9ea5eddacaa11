"""Sampling grids: affine grid generation, grid sampling, and the fusion of the two."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kernelmill.errors import create_mismatch_error
from kernelmill.ir.graph import Op
from kernelmill.ir.problem import CHOICES
from kernelmill.ir.tensor import Array, Layout, Shape, TensorType

CUBIC_COEFFICIENT = -0.75  # the free parameter of Keys' cubic, as PyTorch sets it
MAX_IMAGE_EXTENT = 2**21  # f32 represents every quarter pixel up to twice this extent


@dataclass(frozen=True)
class AffineGrid(Op):
    """theta (N, 2, 3) gives (N, H, W, 2), and theta (N, 3, 4) gives (N, D, H, W, 3)."""

    size: Shape  # spatial only: (H, W) or (D, H, W)
    align_corners: bool = False

    def infer_types(self, inputs: Sequence[TensorType]) -> tuple[TensorType, ...]:
        (theta,) = inputs
        rank = len(self.size)
        if rank not in (2, 3) or min(self.size) < 1:
            raise create_mismatch_error(
                "size", "2 or 3 spatial extents of at least 1", list(self.size)
            )
        if theta.shape[1:] != (rank, rank + 1):
            raise create_mismatch_error(
                "theta", f"shape [N, {rank}, {rank + 1}]", list(theta.shape)
            )
        return (replace(theta, shape=(theta.shape[0], *self.size, rank), layout=Layout.PLAIN),)

    def compute_reference(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        return (self._transform_points(inputs[0], self._create_points()),)

    def compute_magnitudes(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        return (self._transform_points(np.abs(inputs[0]), np.abs(self._create_points())),)

    @property
    def spans(self) -> Shape:
        """Before theta is applied, index i of an axis of length n lies at (2i + 1 - n) / span."""
        return tuple(max(n - self.align_corners, 1) for n in self.size)

    def _create_points(self) -> Array:
        """(x, y, [z,] 1) at each position."""
        pairs = zip(self.size, self.spans, strict=True)
        axes = [(2 * np.arange(n) + 1 - n) / span for n, span in pairs]
        return np.stack([*np.meshgrid(*axes, indexing="ij")[::-1], np.ones(self.size)], -1)

    @staticmethod
    def _transform_points(theta: Array, points: Array) -> Array:
        return np.asarray(np.einsum("nij,...j->n...i", theta, points))


@dataclass(frozen=True)
class GridSample(Op):
    """Inputs: x (N, C, *spatial) and a grid (N, *size, 2 or 3) of (x, y, [z]) from -1 to 1.

    A NaN coordinate gives NaN. An infinite one lies outside the image, and has no reflection.
    A pixel whose weight is zero is ignored, even if it is not finite.
    """

    mode: str = "bilinear"
    padding_mode: str = "zeros"
    align_corners: bool = False

    def infer_types(self, inputs: Sequence[TensorType]) -> tuple[TensorType, ...]:
        x, grid = inputs
        for name, value in (("mode", self.mode), ("padding_mode", self.padding_mode)):
            if value not in CHOICES[name]:
                raise create_mismatch_error(name, f"one of {', '.join(CHOICES[name])}", repr(value))
        if x.rank not in (4, 5):
            raise create_mismatch_error("input", "4 or 5 axes", list(x.shape))
        if max(x.shape[2:]) > MAX_IMAGE_EXTENT:
            raise create_mismatch_error(
                "input", f"spatial extents up to {MAX_IMAGE_EXTENT}", list(x.shape)
            )
        if self.mode == "bicubic" and x.rank == 5:
            raise create_mismatch_error(
                "mode", "bilinear or nearest for a 3-D input", repr(self.mode)
            )
        if grid.rank != x.rank or (grid.shape[0], grid.shape[-1]) != (x.shape[0], x.rank - 2):
            expected = f"shape [{x.shape[0]}, {'H, W, 2' if x.rank == 4 else 'D, H, W, 3'}]"
            raise create_mismatch_error("grid", expected, list(grid.shape))
        return (replace(x, shape=(*x.shape[:2], *grid.shape[1:-1])),)

    def compute_reference(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        x, grid = inputs
        pixels = [
            self._unnormalize_coordinate(grid[..., -1 - axis], n)
            for axis, n in enumerate(x.shape[2:])
        ]
        taps = [
            self._compute_taps(np.nan_to_num(p), n)
            for p, n in zip(pixels, x.shape[2:], strict=True)
        ]
        batch_index = np.arange(len(x)).reshape(-1, *[1] * (x.ndim - 2))
        # Indices -1 and `length` both read the zero padding.
        padded = np.moveaxis(np.pad(x, [(0, 0), (0, 0), *[(0, 1)] * len(taps)]), 1, -1)
        y = np.zeros((*grid.shape[:-1], x.shape[1]))
        for corner in itertools.product(*taps):
            indices, weights = zip(*corner, strict=True)
            weight = np.prod(weights, 0)[..., None]
            y += np.where(weight == 0, 0, padded[batch_index, *indices]) * weight
        y[np.isnan(pixels).any(0)] = np.nan
        return (np.moveaxis(y, -1, 1),)

    def _unnormalize_coordinate(self, coordinate: Array, length: int) -> Array:
        if self.padding_mode != "reflection":
            coordinate = np.clip(coordinate, -16, 16)
        else:
            coordinate = np.fmod(coordinate, 4)  # 4 is the period, and fmod is exact
        if self.align_corners:
            return np.asarray((coordinate + 1) * (length - 1) / 2)
        return np.asarray(((coordinate + 1) * length - 1) / 2)

    def _compute_taps(self, pixel: Array, length: int) -> list[tuple[Array, Array]]:
        """Each tap's index, from -1 to `length`, and its weight."""
        if self.mode != "bicubic":
            pixel = self._apply_padding(pixel, length)
        low = np.floor(pixel)
        if self.mode == "nearest":
            taps = [(np.rint(pixel), np.ones_like(pixel))]
        elif self.mode == "bilinear":
            taps = [(low, 1 - (pixel - low)), (low + 1, pixel - low)]
        else:
            taps = [
                (self._apply_padding(low + k, length), _compute_cubic_weight(pixel - low - k))
                for k in range(-1, 3)
            ]
        # In the other padding modes, a tap outside the image has weight 0.
        first, last = (-1, length) if self.padding_mode == "zeros" else (0, length - 1)
        return [(np.clip(index, first, last).astype(np.intp), weight) for index, weight in taps]

    def _apply_padding(self, pixel: Array, length: int) -> Array:
        if self.padding_mode == "zeros":
            return pixel
        if self.padding_mode == "reflection" and length > 1:
            edge, span = (0, length - 1) if self.align_corners else (-0.5, length)
            pixel = span - np.abs(np.mod(pixel - edge, 2 * span) - span) + edge
        return np.asarray(np.clip(pixel, 0, length - 1))


def _compute_cubic_weight(distance: Array) -> Array:
    d = np.abs(distance)
    inner_lobe = ((CUBIC_COEFFICIENT + 2) * d - (CUBIC_COEFFICIENT + 3)) * d * d + 1
    return np.where(d <= 1, inner_lobe, (((d - 5) * d + 8) * d - 4) * CUBIC_COEFFICIENT)


@dataclass(frozen=True)
class AffineSample(Op):
    """Inputs: x and theta. `GridSample` at an `AffineGrid` that is neither rounded nor stored."""

    size: Shape  # spatial only
    mode: str = "bilinear"
    padding_mode: str = "zeros"
    align_corners: bool = False

    @property
    def grid(self) -> AffineGrid:
        return AffineGrid(self.size, self.align_corners)

    @property
    def sample(self) -> GridSample:
        return GridSample(self.mode, self.padding_mode, self.align_corners)

    def infer_types(self, inputs: Sequence[TensorType]) -> tuple[TensorType, ...]:
        x, theta = inputs
        (grid,) = self.grid.infer_types([theta])
        if x.rank != grid.rank:
            raise create_mismatch_error("input", f"{grid.rank} axes", list(x.shape))
        if theta.shape[0] != x.shape[0]:
            raise create_mismatch_error("theta", f"a batch of {x.shape[0]}", theta.shape[0])
        return self.sample.infer_types([x, grid])

    def compute_reference(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        x, theta = inputs
        (grid,) = self.grid.compute_reference([np.where(np.isfinite(theta), theta, np.nan)])
        return self.sample.compute_reference([x, grid])
