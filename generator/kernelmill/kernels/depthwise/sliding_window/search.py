"""Enumerates the sliding-window candidates: variant, strip length and strip count."""

from collections.abc import Iterator
from itertools import product

from kernelmill.ir.tensor import balance_tile_size, ceil_div
from kernelmill.ir.view import AccessPattern, InputOperand, View
from kernelmill.kernels.common.geometry import CHANNEL_AXIS, WIDTH_AXIS, Geometry
from kernelmill.kernels.common.registry import Candidate
from kernelmill.kernels.common.row_packing import count_merged_axes
from kernelmill.kernels.common.weight_packing import pack_depthwise_weights
from kernelmill.kernels.depthwise.sliding_window.kernel import (
    UNROLLED_STRIP_LENGTHS,
    SlidingWindowDepthwise,
)
from kernelmill.kernels.depthwise.sliding_window.packed import PackedSlidingWindowDepthwise
from kernelmill.targets.target import Target

MAX_PLANE_TAP_COUNT = 169  # all taps of a plane are unrolled
# Limits the prologue's size times the tap count. It must not exceed MAX_SUMMATION_LENGTH, because
# one accumulator sums all taps.
MAX_UNROLLED_PROLOGUE_SIZE = 450
MAX_STRIP_COUNT = 6


def generate_sliding_window_candidates(
    target: Target, geometry: Geometry, weight: View | None, reduction_op: str = "fma"
) -> Iterator[Candidate]:
    geometry = geometry.flatten_axes()
    x, y, dimensions = geometry.x, geometry.y, geometry.dimensions
    _, height, width = dimensions
    if (
        not geometry.input_channel_count == geometry.output_channel_count == 1
        or height.kernel_size * width.kernel_size > MAX_PLANE_TAP_COUNT
        or geometry.tap_count * x.expr.size > MAX_UNROLLED_PROLOGUE_SIZE
    ):
        return
    for kernel_class, is_channels_first in _enumerate_variants(target, geometry):
        sliding = height if is_channels_first else width
        if sliding.stride > 1 and sliding.dilation > 1:
            continue
        packing = weight and pack_depthwise_weights(
            target, weight, target.vector_length, keep_16_bit=not is_channels_first
        )
        weights = InputOperand(packing.packed.view) if packing else None
        arguments = target, x, weights, y, dimensions, x.view.shape[CHANNEL_AXIS], reduction_op
        if is_channels_first:
            max_lengths = [24, 64]
            cross_extent = ceil_div(width.output_size, target.vector_length)
        else:
            max_lengths = [*UNROLLED_STRIP_LENGTHS, _get_max_strip_length(target, geometry)]
            if width.kernel_size > 3 * width.stride:  # a longer strip amortizes the long warm-up
                max_lengths.append(min(3 * max_lengths[-1], 128))
            cross_extent = height.output_size
        lengths = sorted({balance_tile_size(sliding.output_size, size) for size in max_lengths})
        if kernel_class is PackedSlidingWindowDepthwise:
            lengths = [width.output_size]
        counts = {balance_tile_size(cross_extent, size) for size in range(1, MAX_STRIP_COUNT + 1)}
        for length, count in product(lengths, sorted(counts)):
            kernel = kernel_class(*arguments, is_channels_first, length, count)
            if count > 1 and kernel.register_count > target.register_count:
                continue
            is_long = length > max(UNROLLED_STRIP_LENGTHS) or length == lengths[-1]
            if is_long or is_channels_first or kernel.is_unrolled:
                yield Candidate(kernel.schedule, (packing, kernel) if packing else (kernel,))


def _enumerate_variants(
    target: Target, geometry: Geometry
) -> Iterator[tuple[type[SlidingWindowDepthwise], bool]]:
    """Each kernel class that supports the layouts, with `is_channels_first`."""
    views = geometry.x.view, geometry.y.view
    if all(view.get_access_pattern(CHANNEL_AXIS) is AccessPattern.CONTIGUOUS for view in views):
        yield SlidingWindowDepthwise, False
    if all(view.get_access_pattern(WIDTH_AXIS) is AccessPattern.CONTIGUOUS for view in views):
        if _can_vectorize_width(target, geometry):
            yield SlidingWindowDepthwise, True
        if _can_pack_planes(target, geometry):
            yield PackedSlidingWindowDepthwise, False


def _can_pack_planes(target: Target, geometry: Geometry) -> bool:
    """Whether each plane is contiguous, and the packed planes of one window fit in L2."""
    operands, views = (geometry.x, geometry.y), geometry.x.views + geometry.y.views
    depth, height, _ = geometry.dimensions
    padded_height = max(height.get_input_extent(height.output_size), geometry.x.view.shape[3])
    pixel_count = padded_height * max(view.shape[WIDTH_AXIS] for view in views)
    scratch_bytes = 4 * target.vector_length * pixel_count * (depth.effective_kernel_size + 1)
    return (
        all(count_merged_axes(operand, operand.view.shape[2:]) for operand in operands)
        and not any(view.block_stride for view in views)
        and 1 < target.vector_length <= 2 * geometry.groups
        and scratch_bytes <= target.l2_bytes // 4
    )


def _get_max_strip_length(target: Target, geometry: Geometry) -> int:
    """Consecutive tasks advance along the height, and the rows that they share must stay in L2."""
    x, (depth, height, width) = geometry.x.view, geometry.dimensions
    row_count = depth.kernel_size * height.effective_kernel_size + 3
    column_bytes = max(row_count * abs(x.strides[WIDTH_AXIS]) * width.stride * x.dtype.size, 1)
    return min(128, max(12, target.l2_bytes // 4 // column_bytes)) if target.l2_bytes else 128


def _can_vectorize_width(target: Target, geometry: Geometry) -> bool:
    """Whether shuffles support the stride, and few vectors read padding: each one is inlined."""
    width, input_width = geometry.dimensions[2], geometry.x.view.shape[WIDTH_AXIS]
    padding_after = width.get_input_extent(width.output_size) - width.padding_before - input_width
    return (
        target.vector_length > 1
        and width.stride <= 2
        and max(width.padding_before, padding_after) < target.vector_length
        and not any(view.block_stride for view in geometry.x.views + geometry.y.views)
    )
