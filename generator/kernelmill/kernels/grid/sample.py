"""grid_sample, with a stored grid or with an affine grid that is computed on the fly."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import gcd, prod
from operator import mul

from kernelmill.errors import create_mismatch_error
from kernelmill.ir.program import Kernel
from kernelmill.ir.tensor import Layout, Shape, round_up
from kernelmill.ir.view import AccessPattern, InputOperand, OutputOperand, View
from kernelmill.kernels.common.axes import merge_axes
from kernelmill.kernels.common.cost import estimate_memory_cycles, estimate_operand_cycles
from kernelmill.kernels.common.registry import (
    BoundNode,
    Candidate,
    LayoutConstraint,
    register_schedules,
)
from kernelmill.kernels.dense_copy import copy_to_layout
from kernelmill.kernels.grid.axes import GridAxis, ImageAxis, get_grid_axes
from kernelmill.kernels.grid.lowering import SampleLowering
from kernelmill.kernels.interleave import can_interleave
from kernelmill.kernels.norm.moments import PREFETCH_DISTANCE_BYTES
from kernelmill.ops.grid import AffineGrid, AffineSample, GridSample
from kernelmill.targets.target import Target
from kernelmill.tuning.schedule import Schedule


@dataclass(frozen=True)
class SampleImage(Kernel):
    """A task is `point_tile` points. It computes a table of their window offsets and tap weights,
    then interpolates every channel with that table."""

    template = "grid/sample.c.j2"
    op: GridSample
    affine_grid: AffineGrid | None
    x: InputOperand
    points: InputOperand  # theta with `affine_grid`, else the grid as (N, points, coordinates)
    y: OutputOperand
    vectorizes_channels: bool  # otherwise the points are vectorized
    interleave_factor: int  # with vectorized points: the channels that are stored interleaved

    @property
    def offset_unit(self) -> int:
        """The number of elements that a 32-bit window offset is multiplied by."""
        return max(1, gcd(*self._spatial_strides)) if self.vectorizes_channels else 1

    @cached_property
    def axes(self) -> tuple[ImageAxis, ...]:
        return tuple(
            ImageAxis(self.op, extent, stride // self.offset_unit)
            for extent, stride in zip(self.x.view.shape[2:], self._spatial_strides, strict=True)
        )

    @property
    def grid_axes(self) -> list[GridAxis]:
        return get_grid_axes(self.affine_grid) if self.affine_grid else []

    @property
    def tap_count(self) -> int:
        return prod(axis.window_size for axis in self.axes)

    @property
    def store_axis(self) -> int:
        is_channels_last = self.vectorizes_channels or self.interleave_factor > 1
        return 1 if is_channels_last else self.y.view.rank - 1

    @property
    def prefetch_bytes(self) -> int:
        """The prefetch distance in a stored grid; 0 if the grid fits in L2."""
        return PREFETCH_DISTANCE_BYTES if 0 < self.target.l2_bytes < self.points.view.nbytes else 0

    @property
    def point_tile(self) -> int:
        """Limited to a power of two for which the table takes at most a third of L1."""
        max_table_floats = max(self.target.l1_bytes // 12, 128)
        max_point_count = 2 ** (max_table_floats // self._scratch_row_count).bit_length() // 2
        return round_up(min(max_point_count, self.y.view.shape[-1]), self.target.vector_length)

    @property
    def tile_shape(self) -> Shape:
        return (1, self.y.view.shape[1], *[1] * (self.y.view.rank - 3), self.point_tile)

    @property
    def table_stride(self) -> int:
        """Padded for a vector store that starts at the last point."""
        return self.point_tile + self.target.vector_length

    @property
    def scratch_floats(self) -> int:
        return self._scratch_row_count * self.table_stride

    @cached_property
    def lowering(self) -> SampleLowering:
        return SampleLowering(
            self.x.view, self.y.view, self.axes, self.table_stride, self.interleave_factor
        )

    @property
    def summary(self) -> str:
        modes = f"{self.op.mode}, {self.op.padding_mode}{', affine' * bool(self.affine_grid)}"
        vectorized_axis = "channels" if self.vectorizes_channels else "points"
        tiles = f"tiles of {self.point_tile} points, vectorized along the {vectorized_axis}"
        return f"sample ({modes}) {self.x.view} -> {self.y.view}, {tiles}"

    @property
    def cycles(self) -> float:
        y, target = self.y.view, self.target
        cycles_per_tap = 1 if self.vectorizes_channels else target.vector_length / 3
        store_cycles = estimate_operand_cycles(target, self.y, y.inner_axis)
        table_cycles = 10 * len(self.axes) / y.shape[1]
        cycles_per_vector = self.tap_count * cycles_per_tap + store_cycles + table_cycles
        compute_cycles = y.size / target.vector_length * cycles_per_vector
        return max(compute_cycles, estimate_memory_cycles(target, self.nbytes))

    @property
    def _scratch_row_count(self) -> int:
        """The window offsets, then the table."""
        return 1 + max(self.tap_count, 2 * len(self.axes))

    @property
    def _spatial_strides(self) -> Shape:
        axes = zip(self.x.view.shape[2:], self.x.view.strides[2:], strict=True)
        return tuple(stride * (extent > 1) for extent, stride in axes)


@register_schedules(GridSample, LayoutConstraint.STRIDES, epilogue=True)
def generate_grid_sample_candidates(bound_node: BoundNode[GridSample]) -> Iterator[Candidate]:
    target, (x, grid), (y,) = bound_node.target, bound_node.inputs, bound_node.outputs
    copy_kernels: tuple[Kernel, ...] = ()
    if not (points := _flatten_grid(grid.view)):
        copy_kernels, dense = copy_to_layout(target, grid.view, Layout.PLAIN)
        points = dense.reshape((dense.shape[0], prod(dense.shape[1:-1]), dense.shape[-1]))
    kernels = _create_sample_kernels(target, bound_node.op, None, x.view, points, y)
    yield Candidate(Schedule("grid_sample"), copy_kernels + kernels)


@register_schedules(AffineSample, LayoutConstraint.STRIDES, epilogue=True)
def generate_affine_sample_candidates(bound_node: BoundNode[AffineSample]) -> Iterator[Candidate]:
    op, (x, theta), (y,) = bound_node.op, bound_node.inputs, bound_node.outputs
    kernels = _create_sample_kernels(bound_node.target, op.sample, op.grid, x.view, theta.view, y)
    yield Candidate(Schedule("grid_sample"), kernels)


def _create_sample_kernels(
    target: Target,
    op: GridSample,
    affine_grid: AffineGrid | None,
    x: View,
    points: View,
    y: OutputOperand,
) -> tuple[Kernel, ...]:
    _, y = merge_axes(InputOperand(y.view), y, range(2, y.view.rank))
    interleave_factor = _select_interleave_factor(target, x, y)
    vectorizes_channels = y.view.inner_axis == 1 and interleave_factor == 1
    copy_kernels: tuple[Kernel, ...] = ()
    if (
        vectorizes_channels
        and x.get_access_pattern(1) is AccessPattern.STRIDED
        and y.view.size > x.size // 8
    ):
        copy_kernels, x = copy_to_layout(target, x, Layout.CHANNELS_LAST)
    elif min(x.strides) < 0:
        copy_kernels, x = copy_to_layout(target, x, Layout.PLAIN)
    operands = InputOperand(x), InputOperand(points), y
    kernel = SampleImage(target, op, affine_grid, *operands, vectorizes_channels, interleave_factor)
    if sum((axis.extent - 1) * axis.stride for axis in kernel.axes) >= 2**32:
        raise create_mismatch_error(
            "input", "an image that spans fewer than 2^32 pixels", list(x.shape)
        )
    return (*copy_kernels, kernel)


def _select_interleave_factor(target: Target, x: View, y: OutputOperand) -> int:
    """The channel count, if `y` is channels-last and that is under half a vector; else 1."""
    channel_count = x.shape[1]
    has_few_channels = y.view.inner_axis == 1 and 2 * channel_count < target.vector_length
    has_32_bit_offsets = sum(map(mul, x.shape[2:], x.strides[2:])) < 2**32
    if has_few_channels and has_32_bit_offsets and can_interleave(target, y, 1, x.rank - 1):
        return channel_count
    return 1


def _flatten_grid(grid: View) -> View | None:
    """`grid` as (N, points, coordinates), or None if its strides prevent it."""
    for axis in range(1, grid.rank - 2):
        if not grid.can_merge(axis, axis + 1):
            return None
        grid = grid.merge(axis, axis + 1)
    shape, strides = (grid.shape[0], *grid.shape[-2:]), (grid.strides[0], *grid.strides[-2:])
    return replace(grid, shape=shape, strides=strides)
