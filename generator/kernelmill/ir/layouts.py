"""Converts NumPy arrays between their logical shape and a layout's storage shape."""

import numpy as np

from kernelmill.ir.tensor import C0, Array, Layout, TensorType, round_up


def to_storage(array: Array, layout: Layout, c0: int = C0) -> Array:
    """A dense array in `layout`, with zeros in the unused slots of its blocks."""
    if layout is Layout.CHANNELS_LAST:
        array = np.moveaxis(array, 1, -1)
    elif layout is Layout.BLOCKED:
        array = np.moveaxis(_split_axis(array, 1, c0), (1, 2), (_get_block_axis(array.ndim), -1))
    elif layout is Layout.FRACTAL_Z:
        blocked = to_storage(array, Layout.BLOCKED, c0).reshape(len(array), -1, c0)
        array = _split_axis(blocked.swapaxes(0, 1), 1, C0)
    return np.asarray(array, order="C")


def from_storage(array: Array, type: TensorType) -> Array:
    """The logical tensor that `array` holds."""
    array = array.reshape(type.storage_shape)
    if type.layout is Layout.PLAIN:
        return array
    if type.layout is Layout.CHANNELS_LAST:
        return np.moveaxis(array, -1, 1)
    n, c, *spatial = type.shape
    if type.layout is Layout.FRACTAL_Z:
        blocked = array.reshape(len(array), -1, C0).swapaxes(0, 1)[:n]
        return from_storage(blocked, TensorType(type.shape, type.dtype, Layout.BLOCKED))
    merged = np.moveaxis(array, (_get_block_axis(type.rank), -1), (1, 2))
    return merged.reshape(n, -1, *spatial)[:, :c]


def _get_block_axis(rank: int) -> int:
    """The axis of C1: before the last two spatial axes."""
    return max(1, rank - 3)


def _split_axis(array: Array, axis: int, block: int) -> Array:
    before, extent, after = array.shape[:axis], array.shape[axis], array.shape[axis + 1 :]
    padded = np.zeros((*before, round_up(extent, block), *after), array.dtype)
    padded[(slice(None),) * axis + (slice(extent),)] = array
    return padded.reshape(*before, -1, block, *after)
