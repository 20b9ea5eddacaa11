"""Element types, layouts and the type of a tensor."""

from dataclasses import dataclass, replace
from enum import Enum
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelmill import limits
from kernelmill.errors import create_mismatch_error

Array = NDArray[Any]
Shape = tuple[int, ...]

C0 = 16


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def balance_tile_size(total: int, max_size: int, unit: int = 1) -> int:
    """The size of the fewest equal parts of at most `max_size`, rounded up to whole units."""
    return round_up(ceil_div(total, ceil_div(total, max_size)), unit)


class DType(Enum):
    """How an element is stored. Arithmetic is always in f32 or wider."""

    F32 = "f32"
    F16 = "f16"
    BF16 = "bf16"

    def __str__(self) -> str:
        return self.value

    @property
    def size(self) -> int:
        return 4 if self is DType.F32 else 2

    @property
    def numpy(self) -> np.dtype[Any]:
        if self is DType.BF16:
            import ml_dtypes  # slow to import, so only where it is needed

            bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
            return bfloat16
        return np.dtype(np.float32 if self is DType.F32 else np.float16)

    @property
    def precision(self) -> tuple[float, float]:
        """The machine epsilon, and the smallest subnormal value."""
        mantissa_bits, subnormal_bits = {"f32": (23, 149), "f16": (10, 24), "bf16": (7, 133)}[
            self.value
        ]
        return 2.0**-mantissa_bits, 2.0**-subnormal_bits


class Layout(Enum):
    """The order in memory. A shape is always logical, (N, C, *spatial), whatever the layout."""

    PLAIN = "plain"  # row-major: NCHW, NCDHW, OIHW
    CHANNELS_LAST = "channels_last"  # NHWC, NDHWC, OHWI
    BLOCKED = "blocked"  # NC1HWC0, NDC1HWC0
    FRACTAL_Z = "fractal_z"  # convolution weights only: FRACTAL_Z_3D, of depth 1 in 2-D

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class TensorType:
    shape: Shape
    dtype: DType = DType.F32
    layout: Layout = Layout.PLAIN
    batched: bool = False  # the leading extent is a run-time value, and is 1 in `shape`

    def __post_init__(self) -> None:
        if self.rank > limits.MAX_RANK:
            raise create_mismatch_error("shape", f"at most {limits.MAX_RANK} axes", self.rank)
        if not all(1 <= extent <= limits.MAX_EXTENT for extent in self.shape):
            raise create_mismatch_error(
                "shape", f"extents from 1 to {limits.MAX_EXTENT}", list(self.shape)
            )
        if self.size > limits.MAX_ELEMENTS:
            raise create_mismatch_error(
                "shape", f"at most {limits.MAX_ELEMENTS} elements", list(self.shape)
            )

    def __str__(self) -> str:
        layout = "" if self.layout is Layout.PLAIN else f" {self.layout}"
        return format_type(self.dtype, self.shape, self.batched) + layout

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def storage_shape(self) -> Shape:
        """The shape of the row-major array that holds this tensor."""
        if self.layout is Layout.PLAIN:
            return self.shape
        n, c, *spatial = self.shape
        if self.layout is Layout.CHANNELS_LAST:
            return (n, *spatial, c)
        if self.layout is Layout.BLOCKED:
            return (n, *spatial[:-2], ceil_div(c, C0), *spatial[-2:], C0)
        return (ceil_div(c, C0) * prod(spatial), ceil_div(n, C0), C0, C0)

    @property
    def nbytes(self) -> int:
        return prod(self.storage_shape) * self.dtype.size

    def with_batch(self, batch: int) -> "TensorType":
        """The type in a call whose run-time batch size is `batch`."""
        if not self.batched:
            return self
        return replace(self, shape=(batch, *self.shape[1:]), batched=False)


def format_type(dtype: DType, shape: Shape, batched: bool) -> str:
    extents = ["N" if batched and i == 0 else str(n) for i, n in enumerate(shape)]
    return f"{dtype}[{', '.join(extents)}]"
