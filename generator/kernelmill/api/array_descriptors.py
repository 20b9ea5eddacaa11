"""Array metadata, independent of the array library."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any, Protocol

import numpy as np

from kernelmill.errors import Error, create_mismatch_error
from kernelmill.ir.tensor import Array, DType, Layout, Shape, TensorType

Tensor = Any  # a NumPy array or a PyTorch tensor

# By name, so that ml_dtypes, which is slow to import, is loaded only for bfloat16.
_DTYPES = {"float32": DType.F32, "float16": DType.F16, "bfloat16": DType.BF16}


@dataclass(frozen=True)
class DenseArraySpec:
    """The shape, dtype and axis order of a dense array that a kernel reads or writes."""

    shape: Shape
    numpy_dtype: np.dtype[Any]
    is_channels_last: bool = False  # axis 1 is innermost

    @property
    def strides(self) -> Shape:
        """In elements."""
        if not self.is_channels_last:
            return tuple(prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))
        n, c, *spatial = self.shape
        outer, *inner, channel = DenseArraySpec((n, *spatial, c), self.numpy_dtype).strides
        return outer, channel, *inner


@dataclass(frozen=True)
class ArrayDescriptor:
    """The metadata of an array argument, as the caller passed it."""

    name: str
    shape: Shape
    numpy_dtype: np.dtype[Any]  # in native byte order
    strides: Shape  # in elements
    is_readable: bool  # aligned, in native byte order and not lazily negated

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        if self.numpy_dtype.name not in _DTYPES:
            raise create_mismatch_error(
                self.name, "dtype float32, float16 or bfloat16", self.numpy_dtype
            )
        return _DTYPES[self.numpy_dtype.name]

    @property
    def is_channels_last(self) -> bool:
        if self.rank < 3:
            return False
        contiguous = self.get_dense_spec()
        channels_last = self.get_dense_spec(is_channels_last=True)
        # Extents of 1 may match both orders: compare all strides.
        if self._has_strides_of(contiguous):
            return self.strides == channels_last.strides != contiguous.strides
        return self._has_strides_of(channels_last) or (
            self.shape[1] > 1 and 0 < abs(self.strides[1]) < abs(self.strides[-1])
        )

    def get_dense_spec(self, is_channels_last: bool = False) -> DenseArraySpec:
        return DenseArraySpec(self.shape, self.numpy_dtype, is_channels_last)

    def matches_spec(self, spec: DenseArraySpec) -> bool:
        return self.is_readable and self._has_strides_of(spec)

    def _has_strides_of(self, spec: DenseArraySpec) -> bool:
        axes = zip(self.shape, self.strides, spec.strides, strict=True)
        return all(extent == 1 or actual == expected for extent, actual, expected in axes)

    def get_tensor_type(
        self, shape: Shape | None = None, layout: Layout = Layout.PLAIN, batched: bool = False
    ) -> TensorType:
        """`shape`, if given, replaces the array's own shape as the logical shape."""
        if not all(self.shape):
            raise create_mismatch_error(
                self.name, "at least one element", f"shape {list(self.shape)}"
            )
        dtype = self.dtype
        try:
            return TensorType(shape or self.shape, dtype, layout, batched)
        except Error as error:
            raise Error(f"{self.name}: {error}") from None


Allocator = Callable[[], tuple[Tensor, int]]  # returns a new array and its address


class ArrayBackend(Protocol):
    """The operations of an array library. The modules `ndarrays` and `pytorch` implement it."""

    def scan_arrays(self, tensors: tuple[Tensor, ...]) -> tuple[object, list[int]]:
        """Returns a key that identifies the descriptors, and the addresses of the present tensors.

        It runs on every call, so it validates nothing, and may raise for an invalid argument.
        """

    def describe_array(self, name: str, tensor: Tensor) -> ArrayDescriptor: ...

    def create_allocator(self, spec: DenseArraySpec) -> Allocator: ...

    def to_numpy(self, tensor: Tensor) -> Array: ...

    def from_numpy(self, array: Array) -> Tensor: ...
