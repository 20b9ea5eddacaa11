"""Converters to and from Ascend's blocked layouts. They take any dtype."""

from collections.abc import Callable, Sequence

import numpy as np

from kernelmill.api.array_descriptors import ArrayBackend, DenseArraySpec, Tensor
from kernelmill.api.compiled_function import (
    CompiledFunction,
    Descriptors,
    Results,
    Settings,
    Tensors,
)
from kernelmill.errors import create_mismatch_error
from kernelmill.ir.layouts import to_storage
from kernelmill.ir.tensor import C0, Array, Layout

MAX_C0 = 1024


class Converter(CompiledFunction):
    def __init__(
        self, display_name: str, name: str, rank: int, transform: Callable[[Array, int], Array]
    ) -> None:
        super().__init__(display_name, [name])
        self._rank, self._transform = rank, transform

    def infer_outputs(
        self, descriptors: Descriptors, settings: Settings
    ) -> Sequence[DenseArraySpec]:
        (descriptor,) = filter(None, descriptors)
        placeholder = np.empty(descriptor.shape, np.dtype([]))  # its elements take no memory
        return [DenseArraySpec(self._convert(placeholder, *settings).shape, descriptor.numpy_dtype)]

    def run(self, backend: ArrayBackend, tensors: Tensors, settings: Settings) -> Results:
        self.describe_arrays(backend, tensors)
        return [backend.from_numpy(self._convert(backend.to_numpy(tensors[0]), *settings))]

    def _convert(self, array: Array, setting: int) -> Array:
        if array.ndim != self._rank or not array.size:
            raise create_mismatch_error(
                self.tensor_names[0], f"{self._rank} axes, none empty", list(array.shape)
            )
        return self._transform(array, setting)


def _validate_integer(name: str, value: object, minimum: int, maximum: int) -> int:
    if not isinstance(value, int | np.integer) or not minimum <= value <= maximum:
        raise create_mismatch_error(name, f"an integer from {minimum} to {maximum}", repr(value))
    return int(value)


def _create_blocking_transform(layout: Layout) -> Callable[[Array, int], Array]:
    return lambda array, c0: to_storage(array, layout, _validate_integer("c0", c0, 1, MAX_C0))


def _unblock_channels(array: Array, channels: int) -> Array:
    n, d, c1, h, w, c0 = array.shape
    channels = _validate_integer("channels", channels, 1, c1 * c0)
    return array.transpose(0, 2, 5, 1, 3, 4).reshape(n, c1 * c0, d, h, w)[:, :channels].copy()


_TO_BLOCKED = Converter("ncdhw_to_ndc1hwc0", "x", 5, _create_blocking_transform(Layout.BLOCKED))
_FROM_BLOCKED = Converter("ndc1hwc0_to_ncdhw", "x", 6, _unblock_channels)
_TO_FRACTAL = Converter("ncdhw_to_fz3d", "weight", 5, _create_blocking_transform(Layout.FRACTAL_Z))


def ncdhw_to_ndc1hwc0(x: Tensor, c0: int = C0) -> Tensor:
    """(N, C, D, H, W) to (N, D, ceil(C / c0), H, W, c0), with zeros in the unused lanes."""
    return _TO_BLOCKED.apply((x,), (c0,))[0]


def ndc1hwc0_to_ncdhw(x: Tensor, channels: int) -> Tensor:
    """The inverse of `ncdhw_to_ndc1hwc0`."""
    return _FROM_BLOCKED.apply((x,), (channels,))[0]


def ncdhw_to_fz3d(weight: Tensor, c0: int = C0) -> Tensor:
    """(Co, Ci, Kd, Kh, Kw) to (Kd * ceil(Ci / c0) * Kh * Kw, ceil(Co / 16), 16, c0)."""
    return _TO_FRACTAL.apply((weight,), (c0,))[0]
