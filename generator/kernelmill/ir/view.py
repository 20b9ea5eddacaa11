"""Memory as kernels see it: buffers, and strided views of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from math import prod
from typing import Self

from numpy.lib.stride_tricks import as_strided

from kernelmill.ir.expr import IDENTITY, Expr, make_operand
from kernelmill.ir.index_expr import Index, divmod_unsigned, linearize_index, make_variable
from kernelmill.ir.layouts import to_storage
from kernelmill.ir.tensor import C0, Array, DType, Layout, Shape, TensorType, format_type

BATCH_SIZE = make_variable("args->batch")  # in a kernel


@dataclass(frozen=True, eq=False)
class Buffer:
    """A contiguous span of bytes. The memory planner allocates it."""

    name: str
    nbytes: int
    batched: bool = False  # `nbytes` is per element of a run-time batch
    data: Array | None = field(default=None, repr=False)  # a constant's contents


class AccessPattern(Enum):
    """How the lanes of a vector lie in memory."""

    CONTIGUOUS = "contiguous"
    BROADCAST = "broadcast"
    STRIDED = "strided"


@dataclass(frozen=True)
class View:
    """Element i of an axis lies `i * stride` elements on.

    With a `block_stride`, channel c of axis 1 lies at `c // C0 * block_stride + c % C0`.
    Views compare by geometry alone, so kernels that differ only in their buffers share code.
    """

    dtype: DType
    shape: Shape
    strides: Shape
    buffer: Buffer = field(compare=False, repr=False)
    offset: int = field(default=0, compare=False, repr=False)  # in elements
    block_stride: int = 0
    batched: bool = False  # axis 0 has the run-time batch as its extent
    padded: bool = False  # a store must zero the unused lanes of the last block

    @staticmethod
    def from_type(type: TensorType, name: str = "", data: Array | None = None) -> "View":
        """A dense view of a new buffer: a constant if `data`, in its logical shape, is given."""
        if data is not None:
            data = to_storage(data.astype(type.dtype.numpy, copy=False), type.layout)
        buffer = Buffer(name, type.nbytes, type.batched, data)
        steps = list(get_row_major_strides(type.storage_shape))
        block_stride = 0
        if type.layout is Layout.CHANNELS_LAST:
            steps.insert(1, steps.pop())
        elif type.layout is Layout.BLOCKED:
            block_stride = steps.pop(max(1, type.rank - 3))
            steps.insert(1, steps.pop())
        elif type.layout is Layout.FRACTAL_Z:
            block = prod(type.storage_shape[1:])
            spatial = get_row_major_strides(
                TensorType(type.shape, layout=Layout.BLOCKED).storage_shape[1:-1]
            )
            steps = [C0, 1, *(step * block for step in spatial)]
            block_stride = steps.pop(max(2, type.rank - 2))
        padded = type.layout is Layout.BLOCKED and type.shape[1] % C0 != 0
        return View(
            type.dtype, type.shape, tuple(steps), buffer, 0, block_stride, type.batched, padded
        )

    def __str__(self) -> str:
        layout = "" if self.nearest_layout is Layout.PLAIN else f" {self.nearest_layout}"
        return format_type(self.dtype, self.shape, self.batched) + layout

    @property
    def nearest_layout(self) -> Layout:
        """The layout with the same innermost axis. It is part of a tuning record's workloads."""
        if self.block_stride:
            return Layout.BLOCKED
        is_channels_last = self.rank > 2 and self.inner_axis == 1 and prod(self.shape[2:]) > 1
        return Layout.CHANNELS_LAST if is_channels_last else Layout.PLAIN

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes of the distinct elements."""
        distinct = prod(n for n, step in zip(self.shape, self.strides, strict=True) if step)
        return distinct * self.dtype.size

    @property
    def inner_axis(self) -> int:
        """The axis that is closest to contiguous: the best one to vectorise."""
        if self.block_stride:
            return 1
        strided_axes = [
            i for i in reversed(range(self.rank)) if self.shape[i] > 1 and self.strides[i]
        ]
        return min(strided_axes, key=lambda i: abs(self.strides[i]), default=self.rank - 1)

    @property
    def is_dense(self) -> bool:
        """Whether this is a row-major array."""
        axes = zip(self.shape, self.strides, get_row_major_strides(self.shape), strict=True)
        return not self.block_stride and all(n == 1 or a == b for n, a, b in axes)

    def get_extent(self, axis: int) -> Index:
        return BATCH_SIZE if self.batched and axis == 0 else self.shape[axis]

    def get_offset(self, indices: Sequence[Index]) -> Index:
        """Of the element at `indices`, in elements."""
        strides = [step * (self.get_extent(axis) != 1) for axis, step in enumerate(self.strides)]
        if self.block_stride and self.shape[1] > C0:
            indices = [indices[0], *divmod_unsigned(indices[1], C0), *indices[2:]]
            strides.insert(1, self.block_stride)
        return linearize_index(indices, strides)

    def get_access_pattern(self, axis: int) -> AccessPattern:
        if self.strides[axis] == 1 or self.shape[axis] == 1:
            return AccessPattern.CONTIGUOUS
        return AccessPattern.STRIDED if self.strides[axis] else AccessPattern.BROADCAST

    def is_same(self, other: "View") -> bool:
        """Whether both address the same elements of the same buffer."""
        first, second = (view.broadcast(view.shape) for view in (self, other))
        return (first, self.buffer, self.offset) == (second, other.buffer, other.offset)

    def broadcast(self, shape: Shape) -> Self:
        """By NumPy's rule. A blocked view must keep its rank."""
        extra = len(shape) - self.rank
        assert not (extra and self.block_stride)
        strides = [0] * extra + [
            step if n > 1 or (self.batched and i == 0) else 0
            for i, (n, step) in enumerate(zip(self.shape, self.strides, strict=True))
        ]
        block_stride = self.block_stride if self.block_stride and self.shape[1] > 1 else 0
        return replace(self, shape=shape, strides=tuple(strides), block_stride=block_stride)

    def transpose(self, order: Sequence[int]) -> Self:
        """Axis i of the result is axis `order[i]`. A blocked view must keep axis 1."""
        assert not self.block_stride or order[1] == 1
        shape = tuple(self.shape[i] for i in order)
        return replace(self, shape=shape, strides=tuple(self.strides[i] for i in order))

    def insert_axes(self, axis: int, count: int) -> Self:
        """With `count` axes of extent 1 before `axis`."""
        shape = (*self.shape[:axis], *[1] * count, *self.shape[axis:])
        strides = (*self.strides[:axis], *[0] * count, *self.strides[axis:])
        return replace(self, shape=shape, strides=strides)

    def can_slice(self, axis: int, start: int, step: int = 1) -> bool:
        return not (axis == 1 and self.block_stride) or (start % C0 == 0 and step == 1)

    def slice(self, axis: int, start: int, count: int, step: int = 1) -> Self:
        assert self.can_slice(axis, start, step)
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        channels = axis == 1 and self.block_stride
        skipped = start // C0 * self.block_stride if channels else start * self.strides[axis]
        return replace(
            self,
            shape=tuple(shape),
            strides=tuple(strides),
            offset=self.offset + skipped,
            padded=self.padded and (axis != 1 or start + count == self.shape[1]),
        )

    def can_merge(self, outer: int, inner: int) -> bool:
        """Whether one stride addresses both axes."""
        if (self.block_stride and 1 in (outer, inner)) or (self.batched and 0 in (outer, inner)):
            return False
        if 1 in (self.shape[outer], self.shape[inner]):
            return True
        return self.strides[outer] == self.strides[inner] * self.shape[inner]

    def merge(self, outer: int, inner: int) -> Self:
        """With axis `outer` merged into axis `inner`, and left with extent 1."""
        assert self.can_merge(outer, inner)
        shape, strides = list(self.shape), list(self.strides)
        if shape[inner] == 1:
            strides[inner] = strides[outer]
        shape[inner] *= shape[outer]
        shape[outer], strides[outer] = 1, 0
        return replace(self, shape=tuple(shape), strides=tuple(strides))

    def split(self, axis: int, parts: int, to: int) -> Self:
        """With `axis` cut into equal parts, and a new axis at `to` that counts them."""
        assert axis != 1 or not self.block_stride
        shape, strides = list(self.shape), list(self.strides)
        shape[axis] //= parts
        strides.insert(to, strides[axis] * shape[axis])
        shape.insert(to, parts)
        return replace(self, shape=tuple(shape), strides=tuple(strides))

    def get_constant_data(self) -> Array:
        """The elements that this view addresses in a constant's buffer."""
        assert self.buffer.data is not None and not self.block_stride
        start = self.buffer.data.reshape(-1)[self.offset :]
        return as_strided(start, self.shape, [step * self.dtype.size for step in self.strides])

    def reshape(self, shape: Shape) -> Self:
        assert self.is_dense and prod(shape) == self.size
        return replace(self, shape=shape, strides=get_row_major_strides(shape))


def get_row_major_strides(shape: Shape) -> Shape:
    return tuple(prod(shape[i + 1 :]) for i in range(len(shape)))


@dataclass(frozen=True)
class Operand:
    """A view with a fused `expr` of its element (operand 0) and of `fused_operands`.

    The fused operands are already broadcast to the view's shape.
    """

    view: View
    expr: Expr = IDENTITY
    fused_operands: tuple[View, ...] = ()

    @property
    def views(self) -> tuple[View, ...]:
        return (self.view, *self.fused_operands)

    @property
    def is_fused(self) -> bool:
        return self.expr != IDENTITY

    def map_views(self, change: Callable[[View], View]) -> Self:
        """With the same change of geometry made to every view."""
        return replace(
            self, view=change(self.view), fused_operands=tuple(map(change, self.fused_operands))
        )

    def prepend_expr(self, expr: Expr, *fused_operands: View) -> Self:
        """With `expr` of the element and `fused_operands` applied first."""
        count = len(fused_operands)
        shifted = [make_operand(count + i + 1) for i in range(len(self.fused_operands))]
        first = tuple(extra.broadcast(self.view.shape) for extra in fused_operands)
        return replace(
            self,
            expr=self.expr.substitute([expr, *shifted]),
            fused_operands=first + self.fused_operands,
        )


class InputOperand(Operand):
    """A kernel's input. The expression is its prologue."""


class OutputOperand(Operand):
    """A kernel's output. The expression is its epilogue."""
