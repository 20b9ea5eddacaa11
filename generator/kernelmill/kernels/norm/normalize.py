"""Schedules of the norms: one kernel for contiguous groups, else a moments pass and a map."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from kernelmill.ir.expr import make_operand
from kernelmill.ir.program import Kernel
from kernelmill.ir.tensor import Shape, TensorType, ceil_div, round_up
from kernelmill.ir.view import InputOperand, OutputOperand, View
from kernelmill.kernels.common.axes import merge_axes
from kernelmill.kernels.common.cost import estimate_memory_cycles, estimate_operand_cycles
from kernelmill.kernels.common.loop_fission import get_fission_size, get_row_tile
from kernelmill.kernels.common.registry import (
    BoundNode,
    Candidate,
    LayoutConstraint,
    register_schedules,
)
from kernelmill.kernels.map import create_map_kernels
from kernelmill.kernels.norm.lowering import NormalizeLowering
from kernelmill.kernels.norm.moments import (
    CHAINS,
    TILE_CYCLES,
    MergeMoments,
    create_partial_moments_kernels,
    get_span_tile_size,
    is_dense_from,
)
from kernelmill.ops.norm import NORMALIZE, GroupedNorm, GroupMoments, GroupNorm, LayerNorm
from kernelmill.targets.target import Target
from kernelmill.tuning.schedule import Schedule

# A large tensor with too few groups for the threads is split into tiles instead.
_MIN_PARALLEL_GROUP_COUNT = 8
_MIN_PARALLEL_ELEMENT_COUNT = 2**16


@dataclass(frozen=True)
class Normalize(Kernel):
    """A task computes the moments of one contiguous group, then normalizes it from the cache."""

    template = "norm/normalize.c.j2"
    chain_count = CHAINS
    x: InputOperand
    y: OutputOperand
    weight: InputOperand | None  # indexed by axis 1
    bias: InputOperand | None
    eps: float
    group_shape: Shape  # a group's extent along each axis

    @property
    def group_size(self) -> int:
        return prod(self.group_shape)

    @property
    def tile_size(self) -> int:
        return get_span_tile_size(self.target)

    @property
    def row_tile(self) -> int:
        """The number of groups whose statistics are computed at once: 1, or one per lane."""
        return get_row_tile(self.target, self.group_size)

    @property
    def grain_size(self) -> int:
        return self.row_tile

    @property
    def prefetch_bytes(self) -> int:
        """The distance to the next row tile, which loads while this one is normalized."""
        row_tile_bytes = self.row_tile * self.group_size * self.x.view.dtype.size
        return row_tile_bytes if self.target.l2_bytes else 0

    @property
    def fission_size(self) -> int:
        return get_fission_size(self.target, self.y)

    @cached_property
    def lowering(self) -> NormalizeLowering:
        return NormalizeLowering(self.x.view, self.y.view, self.group_shape, self.fission_size)

    @property
    def summary(self) -> str:
        return f"normalize {self.x.view} -> {self.y.view} in groups of {list(self.group_shape)}"

    @property
    def cycles(self) -> float:
        y, target = self.y.view, self.target
        store_cycles = estimate_operand_cycles(target, self.y, y.rank - 1)
        cycles_per_vector = 3 / target.fmas_per_cycle + store_cycles
        cycles_per_group = TILE_CYCLES / min(self.row_tile, 8)
        vector_count, group_count = y.size / target.vector_length, y.size / self.group_size
        compute_cycles = vector_count * cycles_per_vector + group_count * cycles_per_group
        return max(compute_cycles, estimate_memory_cycles(target, self.nbytes))


@register_schedules(GroupMoments, LayoutConstraint.STRIDES)
def generate_group_moments_candidates(bound_node: BoundNode[GroupMoments]) -> Iterator[Candidate]:
    kernels = _create_moments_kernels(
        bound_node.target, bound_node.op, bound_node.inputs, bound_node.outputs
    )
    yield Candidate(Schedule("moments"), kernels)


@register_schedules(GroupNorm, LayoutConstraint.STRIDES, epilogue=True)
def generate_group_norm_candidates(bound_node: BoundNode[GroupNorm]) -> Iterator[Candidate]:
    op, target, x, (y,) = bound_node.op, bound_node.target, bound_node.inputs[0], bound_node.outputs
    batch_size, channel_count, *spatial_shape = x.view.shape
    needs_tiling = (
        target.is_hosted
        and batch_size * op.groups < _MIN_PARALLEL_GROUP_COUNT
        and x.view.size >= _MIN_PARALLEL_ELEMENT_COUNT
    )
    is_channels_first = is_dense_from(x.view, 1) and y.view.inner_axis == y.view.rank - 1 > 1
    if is_channels_first and not needs_tiling:
        x, y = merge_axes(x, y, range(2, y.view.rank))
        group_shape = (1, channel_count // op.groups, *y.view.shape[2:])
        weight, bias = op.get_weight_and_bias(bound_node.inputs)
        kernel = Normalize(target, x, y, weight, bias, op.eps, group_shape)
        kernels: tuple[Kernel, ...] = (kernel,)
        # On rows of at most half a vector, a long epilogue is faster as a separate map.
        if kernel.fission_size and 2 * group_shape[-1] <= target.vector_length:
            normalized_type = TensorType(y.view.shape, batched=y.view.batched)
            normalized = View.from_type(normalized_type, "normalized")
            kernels = (
                replace(kernel, y=OutputOperand(normalized)),
                *create_map_kernels(target, InputOperand(normalized), y),
            )
        yield Candidate(Schedule("normalize_contiguous"), kernels)
        return
    x, y, replica_count = _widen_channel_axis(target, x, y)
    shape = (*x.view.shape[:2], *[1] * len(spatial_shape))
    parameter_type = TensorType(shape, batched=x.view.batched)
    parameters = [
        View.from_type(parameter_type, name) for name in ("unit", "offset", "scale", "shift")
    ]
    inputs, outputs = (x, *bound_node.inputs[1:]), tuple(map(OutputOperand, parameters))
    kernels = _create_moments_kernels(target, op, inputs, outputs, replica_count)
    yield Candidate(
        Schedule("normalize_two_pass"),
        kernels + create_map_kernels(target, x.prepend_expr(NORMALIZE, *parameters), y),
    )


def _widen_channel_axis(
    target: Target, x: InputOperand, y: OutputOperand
) -> tuple[InputOperand, OutputOperand, int]:
    """Merges adjacent pixels of channels-last operands into the channel axis, if the channels alone
    leave over 1/8 of the lanes unused. Returns the operands and the number of merged pixels."""
    channel_count, vector_length = x.view.shape[1], target.vector_length
    if 8 * channel_count >= 7 * round_up(channel_count, vector_length) or x.view.rank < 3:
        return x, y, 1
    merged_x, merged_y = merge_axes(x, y, range(2, y.view.rank))
    pixel_count = merged_y.view.shape[-1]
    if any(
        view.block_stride or (view.strides[1], view.strides[-1]) != (1, channel_count)
        for view in merged_x.views + merged_y.views
    ):
        return x, y, 1
    divisors = (
        n for n in range(1, 2 * vector_length) if pixel_count % n == 0 and 16 * n <= pixel_count
    )
    replica_count = min(
        divisors, key=lambda n: ceil_div(n * channel_count, vector_length) / n, default=1
    )

    def widen_view(view: View) -> View:
        widened_count = replica_count * channel_count
        shape = (view.shape[0], widened_count, *view.shape[2:-1], pixel_count // replica_count)
        return replace(view, shape=shape, strides=(*view.strides[:-1], widened_count))

    return merged_x.map_views(widen_view), merged_y.map_views(widen_view), replica_count


@register_schedules(LayerNorm, epilogue=True)
def generate_layer_norm_candidates(bound_node: BoundNode[LayerNorm]) -> Iterator[Candidate]:
    x, (y,) = bound_node.inputs[0], bound_node.outputs
    weight, bias = bound_node.op.get_weight_and_bias(bound_node.inputs)
    expr = make_operand(0) * make_operand(1) if weight else make_operand(0)
    expr = expr + make_operand(len(bound_node.inputs) - 1) if bias else expr
    y = y.prepend_expr(expr, *(operand.view for operand in bound_node.inputs[1:]))
    axis = bound_node.op.axis % y.view.rank
    x, y = merge_axes(*merge_axes(x, y, range(axis)), range(axis, y.view.rank))
    group_shape = (*[1] * axis, *y.view.shape[axis:])
    yield Candidate(
        Schedule("normalize_contiguous"),
        (Normalize(bound_node.target, x, y, None, None, bound_node.op.eps, group_shape),),
    )


def _create_moments_kernels(
    target: Target,
    op: GroupedNorm,
    inputs: tuple[InputOperand, ...],
    outputs: tuple[OutputOperand, ...],
    replica_count: int = 1,
) -> tuple[Kernel, ...]:
    kernels, partials = create_partial_moments_kernels(
        target, inputs[0].view, replica_count * op.groups, op.eps
    )
    unit, offset, scale, shift = outputs
    weight, bias = op.get_weight_and_bias(inputs)
    merge_kernel = MergeMoments(
        target, partials, weight, bias, op.eps, unit, offset, scale, shift, replica_count
    )
    return (*kernels, merge_kernel)
