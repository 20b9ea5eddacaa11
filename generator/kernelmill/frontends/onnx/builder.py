"""Builds a graph's nodes, and folds the operations whose inputs are all constants."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, TypeAlias

import numpy as np

from kernelmill import limits
from kernelmill.errors import Error, create_mismatch_error
from kernelmill.frontends.onnx.model import DTYPES
from kernelmill.ir.graph import Node, Op, Value, create_node
from kernelmill.ir.tensor import Array, DType, Shape, TensorType
from kernelmill.ops.movement import Concat, Expand, Gather, Pad, Reshape, Slice, Transpose
from kernelmill.ops.pointwise import Pointwise
from kernelmill.ops.reduce import Reduce

# A run-time value or a constant. Only a constant can be empty or hold integers.
Tensor: TypeAlias = Value | Array

_MOVEMENT_OPS = (Concat, Expand, Gather, Pad, Reshape, Slice, Transpose)
_VIEW_OPS = (Slice, Transpose)


def get_shape(x: Tensor) -> Shape:
    return x.type.shape if isinstance(x, Value) else x.shape


def get_rank(x: Tensor) -> int:
    return len(get_shape(x))


def get_dtype(x: Tensor) -> np.dtype[Any]:
    return x.type.dtype.numpy if isinstance(x, Value) else x.dtype


def is_float(x: Tensor) -> bool:
    return get_dtype(x) in DTYPES or get_dtype(x) == np.float64


def check_constant_dtype(dtype: np.dtype[Any]) -> None:
    """Rules support NumPy's built-in real types and `DTYPES` only."""
    if dtype not in DTYPES and not (dtype.kind in "biuf" and dtype.isbuiltin == 1):
        raise Error(f"constants of type {dtype} are not supported")


@dataclass
class Builder:
    remaining_bytes: int  # the budget for folded constants
    nodes: list[Node] = field(default_factory=list)
    layer_name: str = ""  # the name of the nodes that are added
    _constants: dict[int, Value] = field(default_factory=dict)  # by the id() of their array

    def reserve_array(self, shape: Sequence[int], itemsize: int = 8) -> None:
        """Call this before allocating an array whose size depends on the model file."""
        if min(shape, default=0) < 0:
            raise create_mismatch_error("shape", "no negative extent", list(shape))
        nbytes = prod(shape) * itemsize
        if nbytes > self.remaining_bytes:
            raise Error(f"folding constants would add over {limits.MAX_FOLDED_BYTES} bytes")
        self.remaining_bytes -= nbytes

    def to_value(self, x: Tensor) -> Value:
        if isinstance(x, Value):
            return x
        if x.dtype not in DTYPES:
            raise create_mismatch_error("type", "float32, float16 or bfloat16 at run time", x.dtype)
        if id(x) not in self._constants:
            self._constants[id(x)] = Value(self.layer_name, TensorType(x.shape, DTYPES[x.dtype]), x)
        return self._constants[id(x)]

    def add_op(self, op: Op, *inputs: Tensor) -> Tensor:
        arrays = [x for x in inputs if not isinstance(x, Value)]
        if len(arrays) == len(inputs) and isinstance(op, (*_MOVEMENT_OPS, Pointwise, Reduce)):
            return self._fold_constants(op, arrays)
        self.nodes.append(create_node(op, *map(self.to_value, inputs), name=self.layer_name))
        return self.nodes[-1].outputs[0]

    def _fold_constants(self, op: Op, arrays: list[Array]) -> Array:
        shape = op.infer_types([TensorType(x.shape) for x in arrays])[0].shape
        first = arrays[0]
        if isinstance(op, _MOVEMENT_OPS):
            if not (
                isinstance(op, _VIEW_OPS) or (isinstance(op, Reshape) and first.flags.c_contiguous)
            ):
                self.reserve_array(shape, first.itemsize)
            return op.compute_reference(arrays)[0]
        if not is_float(first):
            raise create_mismatch_error("type", "a floating-point type", first.dtype)
        self.reserve_array(max(shape, first.shape, key=prod))
        return np.asarray(
            op.compute_reference([x.astype(np.float64) for x in arrays])[0], first.dtype
        )

    def add_pointwise(
        self, function: str, *inputs: Tensor, parameters: Sequence[float] = ()
    ) -> Tensor:
        """Expands `inputs` to the same rank, so that axis 1 is the channel axis of each."""
        rank = max(map(get_rank, inputs))
        aligned = (self.expand_rank(x, rank) for x in inputs)
        return self.add_op(Pointwise(function, tuple(parameters)), *aligned)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x if factor == 1 else self.add_pointwise("mul", x, np.array(factor, np.float32))

    def cast(self, x: Tensor, dtype: np.dtype[Any]) -> Tensor:
        if get_dtype(x) == dtype:
            return x
        if isinstance(x, Value):
            if dtype not in DTYPES:
                raise create_mismatch_error("to", "float32, float16 or bfloat16 at run time", dtype)
            return self.add_op(Pointwise("identity", dtype=DTYPES[dtype]), x)
        check_constant_dtype(dtype)
        self.reserve_array(x.shape, dtype.itemsize)
        return x.astype(dtype)

    def cast_to_f32(self, x: Tensor) -> Tensor:
        """For an operator's intermediate values: only its result is rounded to 16 bits."""
        return self.cast(x, DType.F32.numpy) if get_dtype(x) in DTYPES else x

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        if get_shape(x) == tuple(shape):
            return x
        if not isinstance(x, Value) and not x.size:
            return x.reshape(shape)
        return self.add_op(Reshape(tuple(shape)), x)

    def expand_rank(self, x: Tensor, rank: int) -> Tensor:
        return self.reshape(x, (1,) * (rank - get_rank(x)) + get_shape(x))

    def transpose(self, x: Tensor, *order: int) -> Tensor:
        return self.add_op(Transpose(order), x)

    def slice(self, x: Tensor, ranges: dict[int, range]) -> Tensor:
        # The step of a one-element range is arbitrary, and may overflow every C type.
        ranges = {
            axis: range(span[0], span[0] + 1) if len(span) == 1 else span
            for axis, span in ranges.items()
        }
        op = Slice.from_ranges(get_shape(x), ranges)
        shape = tuple(map(len, op.ranges))
        return self.add_op(op, x) if all(shape) else np.empty(shape, get_dtype(x))

    def expand(self, x: Tensor, shape: Shape) -> Tensor:
        if 0 in shape:
            return np.empty(shape, get_dtype(x))
        return self.add_op(Expand(shape), self.expand_rank(x, len(shape)))
