"""Enumerates the output-stationary candidates: variant, tiled axis and register tile."""

from collections.abc import Iterator
from itertools import product

from kernelmill.ir.tensor import C0, balance_tile_size, ceil_div
from kernelmill.ir.view import AccessPattern, InputOperand, View
from kernelmill.kernels.common.geometry import CHANNEL_AXIS, WIDTH_AXIS, Geometry
from kernelmill.kernels.common.microkernel import MAX_SUMMATION_LENGTH
from kernelmill.kernels.common.registry import Candidate
from kernelmill.kernels.common.weight_packing import pack_depthwise_weights
from kernelmill.kernels.depthwise.output_stationary.channels_first import (
    ChannelsFirstDepthwise,
    StridedDepthwise,
)
from kernelmill.kernels.depthwise.output_stationary.channels_last import ChannelsLastDepthwise
from kernelmill.kernels.depthwise.output_stationary.kernel import DepthwiseConv
from kernelmill.kernels.depthwise.output_stationary.packed import PackedDepthwise
from kernelmill.targets.target import Target

MAX_OUTPUT_TILE = 14
MAX_BORDER_OUTPUT_COUNT = 256  # each border tile is a `case` label in the generated code
MAX_UNROLLED_TERM_COUNT = 1000  # summed over all border cases
MIN_PACKED_CHANNEL_COUNT = 32
MAX_PROLOGUE_SIZE = 8  # the prologue is recomputed for each load of an input


def generate_depthwise_candidates(
    target: Target, geometry: Geometry, weight: View | None, reduction_op: str = "fma"
) -> Iterator[Candidate]:
    geometry = geometry.flatten_axes()
    x, y, dimensions = geometry.x, geometry.y, geometry.dimensions
    if (
        not geometry.input_channel_count == geometry.output_channel_count == 1
        or geometry.tap_count > MAX_SUMMATION_LENGTH
    ):
        return
    if not target.is_hosted or x.expr.size > MAX_PROLOGUE_SIZE:
        return
    for kernel_class, tiled_axis, vector_count in _enumerate_variants(target, geometry):
        dimension = dimensions[tiled_axis]
        unpadded = dimension.get_unpadded_outputs(x.view.shape[2 + tiled_axis])
        border_output_count = dimension.output_size - len(unpadded) + dimension.dilation
        if (
            min(dimension.stride, dimension.dilation) > 1
            or border_output_count > MAX_BORDER_OUTPUT_COUNT
        ):
            continue
        packing = weight and pack_depthwise_weights(
            target, weight, vector_count * target.vector_length, keep_16_bit=False
        )
        weights = InputOperand(packing.packed.view) if packing else None
        arguments = target, x, weights, y, dimensions, geometry.groups, reduction_op
        # For the accumulators and weights of one channel vector. One register holds the input.
        register_count = (target.register_count - 1) // vector_count
        max_sizes = {4, 6, 8} | {
            min(register_count - min(dimension.kernel_size, tap_group_size), MAX_OUTPUT_TILE)
            for tap_group_size in (3, 7)
        }
        output_count = ceil_div(dimension.output_size, dimension.dilation)
        output_tiles = {balance_tile_size(output_count, size) for size in max_sizes if size > 2}
        for output_tile in sorted(output_tiles):
            kernel = kernel_class(*arguments, tiled_axis, output_tile, vector_count)
            terms_per_case = output_tile * vector_count * dimension.kernel_size
            if (
                kernel.is_valid
                and output_tile + min(dimension.kernel_size, 3) <= register_count
                and (len(kernel.border_cases) + 1) * terms_per_case <= MAX_UNROLLED_TERM_COUNT
            ):
                yield Candidate(kernel.schedule, (packing, kernel) if packing else (kernel,))


def _enumerate_variants(
    target: Target, geometry: Geometry
) -> Iterator[tuple[type[DepthwiseConv], int, int]]:
    """Each kernel class that supports the layouts, with `tiled_axis` and `channel_vector_count`."""
    x, y, stride = geometry.x, geometry.y, geometry.dimensions[2].stride

    def is_contiguous(axis: int) -> bool:
        return all(
            view.get_access_pattern(axis) is AccessPattern.CONTIGUOUS for view in (x.view, y.view)
        )

    if is_contiguous(CHANNEL_AXIS):
        vectors_per_block = ceil_div(min(geometry.groups, C0), target.vector_length)
        vector_counts = [count for count in (1, 2, 4) if count < 2 * vectors_per_block]
        yield from product([ChannelsLastDepthwise], (1, 2), vector_counts)
        if not x.view.block_stride and geometry.groups >= MIN_PACKED_CHANNEL_COUNT:
            yield from product([PackedDepthwise], [2], vector_counts)
    is_blocked = any(view.block_stride for view in x.views + y.views)
    if is_contiguous(WIDTH_AXIS) and not is_blocked and target.vector_length > 1 and stride <= 2:
        yield ChannelsFirstDepthwise if stride == 1 else StridedDepthwise, 1, 1
