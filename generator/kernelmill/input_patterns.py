"""Seeded structured inputs. They expose errors that noise of one magnitude hides.

A region covers all batch elements and channels of a logical shape (N, C, *spatial). With fewer than
three axes, it lies along the last one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator

from kernelmill.ir.tensor import Array, DType, Shape, TensorType

NOISE = "noise"
_SPIKE_DENSITY = 0.01  # of the pixels
_SPARSE_DENSITY = 0.05


def _get_spatial_shape(x: Array) -> Shape:
    return x.shape[2:] or x.shape[-1:]


def _fill_box(value: float, x: Array, random: Generator) -> Array:
    """The box spans a third to two thirds of each spatial axis."""
    box = [slice(None)] * (x.ndim - len(_get_spatial_shape(x)))
    for size in _get_spatial_shape(x):
        length = max(1, round(size * random.uniform(1 / 3, 2 / 3)))
        start = random.integers(size - length + 1)
        box.append(slice(start, start + length))
    x[tuple(box)] = value
    return x


def _zero_outside_sphere(x: Array, random: Generator) -> Array:
    axes = [(np.arange(n) + 0.5) / n - random.uniform(0.4, 0.6) for n in _get_spatial_shape(x)]
    squared_distance = sum(axis**2 for axis in np.ix_(*axes))
    return np.where(squared_distance < random.uniform(0.25, 0.4) ** 2, x, 0)


def _select_pixels(x: Array, density: float, random: Generator) -> Array:
    """A spatial mask with at least one pixel set."""
    draws = np.asarray(random.random(_get_spatial_shape(x)))
    return np.asarray(draws <= max(density, draws.min()))


def _zero_most_pixels(x: Array, random: Generator) -> Array:
    return np.where(_select_pixels(x, _SPARSE_DENSITY, random), x, 0)


def _insert_spikes(magnitude: float, x: Array, random: Generator) -> Array:
    """Each spike is in one channel, so that a kernel must examine all channels to detect it."""
    mask = _select_pixels(x, _SPIKE_DENSITY, random)
    if x.ndim > 2:
        channels = np.arange(x.shape[1]).reshape(-1, *[1] * mask.ndim)
        mask = mask & (channels == random.integers(x.shape[1], size=mask.shape))
    return np.where(mask, np.copysign(magnitude, x), x)


def _add_offset(offset: float, x: Array, random: Generator) -> Array:
    return x + offset


@dataclass(frozen=True)
class _Pattern:
    transform: Callable[[Array, Generator], Array]  # may modify its float32 argument
    dtypes: tuple[DType, ...] = tuple(DType)  # those whose range holds its values


_WIDE_RANGE = (DType.F32, DType.BF16)
_PATTERNS = {
    NOISE: _Pattern(lambda x, random: x),
    "zero box": _Pattern(partial(_fill_box, 0)),
    "zero outside a sphere": _Pattern(_zero_outside_sphere),
    "sparse pixels": _Pattern(_zero_most_pixels),
    "fill value -9999": _Pattern(partial(_fill_box, -9999)),
    "fill value 1e20": _Pattern(partial(_fill_box, 1e20), _WIDE_RANGE),
    "spikes of 1e3": _Pattern(partial(_insert_spikes, 1e3)),
    "spikes of 1e8": _Pattern(partial(_insert_spikes, 1e8), _WIDE_RANGE),
    "offset 1000": _Pattern(partial(_add_offset, 1000)),
}


def list_patterns(*dtypes: DType) -> tuple[str, ...]:
    """The names of the patterns that all of `dtypes` can hold. `NOISE` is the first."""
    return tuple(name for name, pattern in _PATTERNS.items() if set(dtypes) <= set(pattern.dtypes))


def apply_pattern(name: str, noise: Array, seed: int) -> Array:
    """A copy of `noise`, in its dtype, with the structure of the pattern `name`."""
    structured = _PATTERNS[name].transform(noise.astype(np.float32), np.random.default_rng(seed))
    return np.asarray(structured).astype(noise.dtype)


def create_input(name: str, type: TensorType, seed: int) -> Array:
    """Standard normal noise of `type`, in its logical shape, with the pattern `name`."""
    noise = np.random.default_rng(seed).standard_normal(type.shape, np.float32)
    return apply_pattern(name, np.asarray(noise, type.dtype.numpy), seed)
