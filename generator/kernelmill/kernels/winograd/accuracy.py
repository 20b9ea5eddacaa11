"""The rounding error model of Winograd tiles. test_error_constants.py measures its constants."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, reduce
from math import prod, sqrt

import numpy as np

from kernelmill import reference
from kernelmill.ir.tensor import Array
from kernelmill.kernels.winograd.matrices import Transform

# A sum of n products has the relative error ROUNDING_ERROR * sqrt(TRANSFORM_TERM_COUNT + n).
ROUNDING_ERROR, TRANSFORM_TERM_COUNT = 1.48e-8, 14
L2_TOLERANCE_FRACTION = 0.65  # the rest is a margin for weights that are far from random

# The maximum error, divided by the maximum output and by `worst_amplification`. It occurs at a
# tile's corner, when the weights only shift an image whose pixels have equal magnitudes.
PEAK_ROUNDING_ERROR = 4.2e-7
RELAXED_TOLERANCE_FRACTION = 0.75  # the largest tiles' coefficients are themselves rounded

# Measured on inputs of one magnitude with random signs, drawn per element and per pixel.
PEAK_OVER_RMS = 11.5  # the largest error at a tile's corner over its root mean square
EQUAL_TERM_ROUNDING_ERROR = 4e-8  # per term of a sum whose terms all round the same way


@dataclass(frozen=True, eq=False)
class WeightNorms:
    """Norms of the weights, indexed by output channel."""

    l1_norms: Array
    squares: Array  # for each tap: summed over the input channels
    squared_sums: Array  # for each tap: the square of the sum over the input channels

    @staticmethod
    def from_weights(weights: Array) -> "WeightNorms":
        """`weights` has the shape (output channels, input channels, taps)."""
        values = np.asarray(weights, np.float64)
        with np.errstate(all="ignore"):
            squares = np.einsum("oit,oit->ot", values, values)
            return WeightNorms(abs(values).sum(axis=(1, 2)), squares, values.sum(axis=1) ** 2)


@dataclass(frozen=True)
class ErrorModel:
    """The largest rounding error of a tile whose inputs are at most 1, in units of `tolerance`."""

    transforms: tuple[Transform, ...]
    input_channel_count: int
    term_count: int  # of one accumulation
    tolerance: float

    @property
    def corner_variances(self) -> Array:
        """The squared error amplification, indexed by (tile corner, tap)."""
        return _combine_variances(self.transforms)

    @property
    def random_error(self) -> float:
        """The error of a sum whose terms round independently."""
        return (
            PEAK_OVER_RMS
            * ROUNDING_ERROR
            * sqrt(TRANSFORM_TERM_COUNT + self.term_count)
            / self.tolerance
        )

    @property
    def coherent_error(self) -> float:
        """The error of a sum of equal terms, as in the channel mean of a gray image. It is per unit
        of `coherent / independent`, which then equals the input channel count."""
        equal_term_count = min(self.term_count, self.input_channel_count) - 1
        return (
            EQUAL_TERM_ROUNDING_ERROR * equal_term_count / self.input_channel_count / self.tolerance
        )

    def compute_error_gains(self, norms: WeightNorms) -> Array:
        """Returns each output channel's error divided by the 1-norm of its weights, for independent
        or equal input channels. measure_gains.c.j2 does the same for run-time weights."""
        with np.errstate(all="ignore"):
            independent, coherent = (
                (squares @ self.corner_variances.T).max(axis=1)
                for squares in (norms.squares, norms.squared_sums)
            )
            rounding = self.random_error + self.coherent_error * coherent / independent
            gains = rounding * np.sqrt(np.maximum(independent, coherent)) / norms.l1_norms
            return np.where(norms.l1_norms == 0, 0, gains)


@cache
def _combine_variances(transforms: tuple[Transform, ...]) -> Array:
    return reduce(np.kron, (t.corner_variances for t in transforms))


@dataclass(frozen=True)
class AccuracyBound:
    relaxed_accuracy: bool  # a 16-bit result, or HF32
    norms: WeightNorms | None  # of constant weights: only L2 error and locality are bounded

    def create_error_model(
        self, transforms: tuple[Transform, ...], input_channel_count: int, term_count: int
    ) -> ErrorModel:
        tolerance = (
            reference.RELAXED_TOLERANCE if self.relaxed_accuracy else reference.STRICT_TOLERANCE
        )
        return ErrorModel(transforms, input_channel_count, term_count, tolerance)

    def find_error_gain(self, model: ErrorModel) -> float:
        """Returns the maximum error gain of constant weights, or 0 for run-time weights, which are
        assumed to be evenly distributed."""
        if self.norms is None:
            return 0
        return float(np.nan_to_num(model.compute_error_gains(self.norms), nan=1).max())

    def is_within_tolerance(
        self, transforms: Sequence[Transform], input_channel_count: int, k_block: int
    ) -> bool:
        """Whether `transforms` meet the tolerance with partial sums of `k_block` channels."""
        term_count = min(k_block, input_channel_count) * prod(t.phase_count for t in transforms)
        rounding = ROUNDING_ERROR * sqrt(
            TRANSFORM_TERM_COUNT + term_count + input_channel_count / k_block
        )
        rms_error = rounding * prod(t.amplification for t in transforms)
        peak_error = PEAK_ROUNDING_ERROR * prod(t.worst_amplification for t in transforms)
        if (
            self.relaxed_accuracy
            and peak_error <= RELAXED_TOLERANCE_FRACTION * reference.RELAXED_TOLERANCE
        ):
            return True
        is_peak_acceptable = self.norms is not None or peak_error <= reference.STRICT_TOLERANCE
        return (
            is_peak_acceptable
            and rms_error <= L2_TOLERANCE_FRACTION * reference.STRICT_L2_TOLERANCE
        )
