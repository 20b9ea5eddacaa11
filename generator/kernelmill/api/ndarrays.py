"""The `ArrayBackend` for NumPy arrays."""

from ctypes import c_size_t
from math import prod

import numpy as np

from kernelmill.api.array_descriptors import Allocator, ArrayDescriptor, DenseArraySpec, Tensor
from kernelmill.errors import create_mismatch_error
from kernelmill.execution.forking import defer_forks
from kernelmill.ir.tensor import Array

_CACHE_LINE_BYTES = 64
_MAX_UNALIGNED_BYTES = 2**14  # aligning a smaller output costs more time than it saves
_BYTE = np.dtype(np.uint8)

# In NumPy's C ABI the data pointer is an array's first member. `array.ctypes.data` is several times
# slower, and would dominate a small call.
_DATA_OFFSET = object.__basicsize__
_view_pointer = c_size_t.from_address


def view_as_ndarray(name: str, tensor: Tensor) -> Tensor:
    """Returns a NumPy view of an object that supports DLPack or the buffer protocol.

    NumPy and PyTorch objects, and objects that support neither protocol, are returned unchanged.
    """
    if isinstance(tensor, np.ndarray | np.generic) or hasattr(tensor, "is_neg"):
        return tensor
    try:
        if hasattr(tensor, "__dlpack__"):
            return np.from_dlpack(tensor)
        return np.asarray(memoryview(tensor)) if _is_buffer(tensor) else tensor
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        actual = f"{type(tensor).__name__} ({error})"
        raise create_mismatch_error(
            name, "an array on the CPU that NumPy can view", actual
        ) from None


def _is_buffer(tensor: Tensor) -> bool:
    try:
        memoryview(tensor).release()
    except TypeError:
        return False
    return True


def scan_arrays(tensors: tuple[Tensor, ...]) -> tuple[object, list[int]]:
    key: list[object] = []
    addresses = []
    for tensor in tensors:
        if tensor is None:
            key.append(None)
        elif issubclass(type(tensor), np.ndarray):
            address = _view_pointer(id(tensor) + _DATA_OFFSET).value
            addresses.append(address)
            key += type(tensor), tensor.shape, tensor.strides, tensor.dtype, address & 3
        else:
            raise TypeError
    return tuple(key), addresses


@defer_forks()  # NumPy imports `np.ma` on first use
def describe_array(name: str, tensor: Tensor) -> ArrayDescriptor:
    if not issubclass(type(tensor), np.ndarray):
        raise create_mismatch_error(
            name, "a NumPy array, as the first argument is", type(tensor).__name__
        )
    if type(tensor) is not np.ndarray and isinstance(tensor, np.ma.MaskedArray):  # a slow import
        raise create_mismatch_error(
            name, "an array without a mask, such as `array.filled(value)`", "a masked array"
        )
    is_native_order = tensor.dtype.isnative
    numpy_dtype = tensor.dtype if is_native_order else tensor.dtype.newbyteorder()
    strides = tuple(stride // max(tensor.itemsize, 1) for stride in tensor.strides)
    return ArrayDescriptor(
        name, tensor.shape, numpy_dtype, strides, is_native_order and tensor.flags.aligned
    )


def create_allocator(spec: DenseArraySpec) -> Allocator:
    shape, numpy_dtype = spec.shape, spec.numpy_dtype
    strides = tuple(stride * numpy_dtype.itemsize for stride in spec.strides)
    nbytes = prod(shape) * numpy_dtype.itemsize + _CACHE_LINE_BYTES

    def allocate() -> tuple[Array, int]:
        array = np.empty(shape, numpy_dtype)
        return array, _view_pointer(id(array) + _DATA_OFFSET).value

    def allocate_aligned() -> tuple[Array, int]:
        # NumPy aligns to 16 bytes only, and a vector store across two cache lines costs double.
        buffer = np.empty(nbytes, _BYTE)
        start = _view_pointer(id(buffer) + _DATA_OFFSET).value
        offset = -start % _CACHE_LINE_BYTES
        return np.ndarray(shape, numpy_dtype, buffer, offset, strides), start + offset

    return allocate_aligned if spec.is_channels_last or nbytes > _MAX_UNALIGNED_BYTES else allocate


def to_numpy(tensor: Tensor) -> Array:
    return np.asarray(tensor)


def from_numpy(array: Array) -> Tensor:
    return array
