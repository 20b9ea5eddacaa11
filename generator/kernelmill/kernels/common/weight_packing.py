"""Packs weights into the panels that the micro-kernel reads."""

from dataclasses import dataclass, replace
from math import prod

import numpy as np

from kernelmill.ir.index_expr import Index, clamp_index, make_variables
from kernelmill.ir.program import Kernel
from kernelmill.ir.tensor import C0, Array, DType, Shape, TensorType, ceil_div
from kernelmill.ir.view import (
    AccessPattern,
    InputOperand,
    OutputOperand,
    View,
    get_row_major_strides,
)
from kernelmill.kernels.common.cost import estimate_memory_cycles, estimate_operand_cycles
from kernelmill.kernels.common.tile_grid import TileGrid
from kernelmill.targets.target import Target

_REDUCTION_AXES = range(1, 5)


@dataclass(frozen=True)
class PackWeights(Kernel):
    """Weights (output, input, kd, kh, kw, *sets) become (*sets, panel, input, kd, kh, kw, output).

    A panel has `panel_width` output channels, padded with zeros. The set axes index groups, or a
    batch of matrices.
    """

    template = "common/pack_weights.c.j2"
    weight: InputOperand
    packed: OutputOperand
    panel_width: int
    panel_count: int  # in each set
    # If 1 or 2, a panel is tap-major, and each output channel has this many adjacent inputs.
    tap_major_kr: int = 0

    @property
    def summary(self) -> str:
        return f"pack {self.weight.view} into panels of {self.panel_width} output channels"

    @property
    def reduction_shape(self) -> Shape:
        return self.weight.view.shape[1:5]

    @property
    def set_shape(self) -> Shape:
        return self.weight.view.shape[5:]

    @property
    def panel_size(self) -> int:
        return prod(self.reduction_shape) * self.panel_width

    @property
    def strides(self) -> Shape:
        """Within a panel, for each axis of `reduction_shape`."""
        if self.tap_major_kr:
            return self.panel_width, *get_row_major_strides(
                (*self.reduction_shape[1:], self.reduction_shape[0] * self.panel_width)
            )[:-1]
        return get_row_major_strides((*self.reduction_shape, self.panel_width))[:-1]

    @property
    def axis(self) -> int:
        """The vectorized axis of the loads: a contiguous reduction axis, or the outputs."""
        view = self.weight.view
        axis = view.inner_axis
        is_contiguous = (
            axis in _REDUCTION_AXES and view.get_access_pattern(axis) is AccessPattern.CONTIGUOUS
        )
        return (
            axis if is_contiguous and self.target.vector_length > 1 and self.tap_major_kr < 2 else 0
        )

    @property
    def tasks(self) -> TileGrid:
        """A task is one panel of one set."""
        sets = {f"i{axis}": (size, 1) for axis, size in enumerate(self.set_shape, 5)}
        return TileGrid(sets | {"panel_start": (self.panel_count, self.panel_width)})

    @property
    def reduction_steps(self) -> Shape:
        """The increment of the loop over each axis of `reduction_shape`."""
        steps = max(self.tap_major_kr, 1), 1, 1, 1
        return tuple(
            self.target.vector_length if axis == self.axis else step
            for axis, step in zip(_REDUCTION_AXES, steps, strict=True)
        )

    @property
    def valid_channel_count(self) -> Index:
        """How many of the `column_count` output channels from `i0` on are not padding."""
        channel, column_count = make_variables("i0 column_count")
        total = self.weight.view.shape[0]
        if total == self.panel_count * self.panel_width:
            return column_count
        return clamp_index(total - channel, 0, column_count)

    @property
    def cycles(self) -> float:
        vector_cycles = estimate_operand_cycles(self.target, self.weight, self.axis, self.axis != 0)
        vector_count = self.packed.view.size / min(self.panel_width, self.target.vector_length)
        return vector_count * vector_cycles + estimate_memory_cycles(self.target, self.nbytes)

    @property
    def is_foldable(self) -> bool:
        return True

    def fold_constants(self) -> Array:
        weight = np.moveaxis(self.weight.view.get_constant_data(), range(5), range(-5, 0))
        set_count, channel_count, reduction_size = (
            prod(self.set_shape),
            self.weight.view.shape[0],
            prod(self.reduction_shape),
        )
        padded = np.zeros(
            (set_count, self.panel_count * self.panel_width, reduction_size),
            self.packed.view.dtype.numpy,
        )
        padded[:, :channel_count] = weight.reshape(set_count, channel_count, reduction_size)
        if self.tap_major_kr:
            shape = (
                -1,
                self.panel_width,
                self.reduction_shape[0] // self.tap_major_kr,
                self.tap_major_kr,
                prod(self.reduction_shape[1:]),
            )
            return padded.reshape(shape).transpose(0, 4, 2, 1, 3).copy()
        return padded.reshape(-1, self.panel_width, reduction_size).swapaxes(1, 2).copy()


def pack_weights(
    target: Target,
    weight: View,
    panel_width: int,
    min_channel_count: int = 0,
    keep_16_bit: bool = True,
    tap_major_kr: int = 0,
) -> PackWeights:
    """Packs at least `min_channel_count` output channels. With `keep_16_bit`, 16-bit constants keep
    their type."""
    inner_axis = 4
    for axis in (3, 2, 1):
        if not weight.can_merge(axis, inner_axis) or (
            axis == 1 and (weight.inner_axis == 1 or tap_major_kr)
        ):
            break
        weight = weight.merge(axis, inner_axis)
    panel_count = ceil_div(max(min_channel_count, weight.shape[0]), panel_width)
    dtype = weight.dtype if keep_16_bit and weight.buffer.data is not None else DType.F32
    shape = (prod(weight.shape[5:]), panel_count, prod(weight.shape[1:5]), panel_width)
    packed = View.from_type(TensorType(shape, dtype), f"{weight.buffer.name} packed")
    return PackWeights(
        target, InputOperand(weight), OutputOperand(packed), panel_width, panel_count, tap_major_kr
    )


def pack_depthwise_weights(
    target: Target, weight: View, panel_width: int, keep_16_bit: bool = True
) -> PackWeights:
    """Packs the groups as the output channels of one set."""
    return pack_weights(
        target, weight.transpose((5, 1, 2, 3, 4, 0)), panel_width, keep_16_bit=keep_16_bit
    )


def pack_weights_by_input(target: Target, weight: View) -> PackWeights:
    """Packs with the channel axes swapped: a panel is one vector of input channels, for each output
    channel and tap."""
    if weight.block_stride:  # the blocks become sets, which gives the same order
        shape = (weight.shape[0], C0, *weight.shape[2:5], ceil_div(weight.shape[1], C0))
        strides = (*weight.strides[:5], weight.block_stride)
        weight = replace(weight, shape=shape, strides=strides, block_stride=0)
    return pack_weights(target, weight.transpose((1, 0, 2, 3, 4, 5)), target.vector_length)


def split_weight_groups(weight: View, groups: int) -> View:
    """The weights with three spatial axes, and with the groups as the only set axis."""
    weight = weight.insert_axes(2, 5 - weight.rank)
    return weight.split(0, groups, to=5)
