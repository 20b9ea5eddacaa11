"""The cost model of the output-stationary schedules. Its constants are fitted to AVX2 timings."""

from math import prod
from typing import TYPE_CHECKING

import numpy as np

from kernelmill.ir.tensor import ceil_div
from kernelmill.kernels.common.cost import (
    CostEstimate,
    estimate_expr_cycles,
    estimate_imbalance_cycles,
    estimate_miss_rate,
    estimate_operand_cycles,
)
from kernelmill.kernels.common.geometry import CHANNEL_AXIS, WIDTH_AXIS
from kernelmill.kernels.common.prefetch import CACHE_LINE_BYTES, has_cache_line_vectors

if TYPE_CHECKING:
    from kernelmill.kernels.depthwise.output_stationary.kernel import DepthwiseConv
    from kernelmill.kernels.depthwise.output_stationary.packed import PackedDepthwise

FMA_FRACTION, LOAD_FRACTION = 0.85, 0.5  # of each one's cycles, not overlapped with the other
DEINTERLEAVE_PENALTY = 1.85  # for channels-first inputs with stride 2 along the width
ROW_BORDER_CYCLES = 100  # per channels-first task
L2_RELOAD_CYCLES = 1.8  # per cache line
WEIGHT_MISS_CYCLES, RING_MISS_CYCLES = 0.8, 0.4  # per vector that misses L1
PARTIAL_LINE_STORE_CYCLES = 0.7  # per vector, if a packed tile writes part of a cache line
# The fraction of the bytes that are not prefetched when the access order is nonsequential.
NONSEQUENTIAL_MISS_RATE, PACKED_MISS_RATE = 0.4, 0.15
HARDWARE_STREAM_COUNT = 10  # input rows that the hardware prefetcher tracks
EXTRA_STREAM_PENALTY = 0.035  # per input row above HARDWARE_STREAM_COUNT
UNCALIBRATED_PENALTY = 1.15  # for 64-byte vectors, where only sliding_window has been timed
L1_WAY_BYTES = 4096


def estimate_cycles(kernel: "DepthwiseConv") -> float:
    target, x, geometry = kernel.target, kernel.x.view, kernel.geometry
    input_load_count, weight_load_count = _count_loads(kernel)
    # If a tile reads part of a cache line, a conflict miss evicts the other part unused.
    is_partial_line = kernel.channel_tile * x.dtype.size < CACHE_LINE_BYTES
    miss_cycles = L2_RELOAD_CYCLES / kernel.channel_vector_count + is_partial_line
    stall_cycles = input_load_count * (
        estimate_expr_cycles(target, kernel.x.expr)
        + _estimate_conflict_miss_rate(kernel) * miss_cycles
    )
    if kernel.vector_axis == CHANNEL_AXIS and kernel.weights:
        # The channel loop is innermost, so the working set spans all contiguous channels.
        input_count = kernel.input_tile * geometry.tap_count // kernel.tiled_dimension.kernel_size
        channel_bytes = input_count * x.dtype.size + 4 * geometry.tap_count
        working_set_bytes = geometry.contiguous_channel_count * channel_bytes
        miss_rate = estimate_miss_rate(working_set_bytes, target.l1_bytes)
        stall_cycles += WEIGHT_MISS_CYCLES * weight_load_count * miss_rate

    estimate = CostEstimate(target)
    arithmetic_cycles = _estimate_arithmetic_cycles(kernel, input_load_count, weight_load_count)
    estimate.add_arithmetic(arithmetic_cycles + stall_cycles, kernel.task_count)
    estimate.add_memory_traffic(
        kernel.nbytes * NONSEQUENTIAL_MISS_RATE * kernel.is_nonsequential, 2 * kernel.nbytes
    )
    row_count = kernel.input_tile if kernel.tiled_axis == 1 else 0
    extra_stream_count = max(row_count - HARDWARE_STREAM_COUNT, 0) / kernel.tiled_dimension.stride
    return _estimate_total_cycles(kernel, estimate, 1 + EXTRA_STREAM_PENALTY * extra_stream_count)


def estimate_packed_cycles(kernel: "PackedDepthwise") -> float:
    target, (plane_count, _, pixel_count, _) = kernel.target, kernel.ring_shape
    input_load_count, weight_load_count = _count_loads(kernel)
    ring_miss_rate = estimate_miss_rate(4 * kernel.scratch_floats, target.l1_bytes)
    stall_cycles = RING_MISS_CYCLES * input_load_count * ring_miss_rate
    if kernel.channel_tile < kernel.channel_block:
        reload_cycles = 2 * L2_RELOAD_CYCLES * _estimate_conflict_miss_rate(kernel)
        stall_cycles += (PARTIAL_LINE_STORE_CYCLES + reload_cycles) * _count_output_vectors(kernel)
    row_count = min(kernel.dimensions[1].get_input_extent(kernel.row_block), kernel.x.view.shape[3])
    row_cycles = kernel.input_packer.estimate_cycles(pixel_count)

    estimate = CostEstimate(target)
    arithmetic_cycles = _estimate_arithmetic_cycles(kernel, input_load_count, weight_load_count)
    estimate.add_arithmetic(arithmetic_cycles + stall_cycles, kernel.task_count)
    estimate.add_moves(kernel.task_count * plane_count * row_count * row_cycles)
    estimate.add_memory_traffic(kernel.nbytes * PACKED_MISS_RATE, 2 * kernel.nbytes)
    return _estimate_total_cycles(kernel, estimate, 1)


def _estimate_total_cycles(
    kernel: "DepthwiseConv", estimate: CostEstimate, penalty: float
) -> float:
    estimate.add_memory_traffic(kernel.nbytes, 2 * kernel.nbytes, is_prefetched=True)
    cycles = estimate.cycles * penalty
    cycles *= UNCALIBRATED_PENALTY if has_cache_line_vectors(kernel.target) else 1
    return cycles + estimate_imbalance_cycles(kernel.target, cycles, kernel.task_count)


def _count_output_vectors(kernel: "DepthwiseConv") -> float:
    extent = kernel.y.view.shape[kernel.vector_axis]
    return kernel.y.view.size / extent * ceil_div(extent, kernel.target.vector_length)


def _count_valid_taps(kernel: "DepthwiseConv") -> list[float]:
    """For each spatial axis, the mean number of an output's taps that are not padding."""
    return [
        dimension.kernel_size * (1 - dimension.get_padding_fraction(input_size))
        for dimension, input_size in zip(kernel.dimensions, kernel.x.view.shape[2:], strict=True)
    ]


def _count_loads(kernel: "DepthwiseConv") -> tuple[float, float]:
    """The number of vector loads of inputs, and of weights."""
    tap_counts, dimension = _count_valid_taps(kernel), kernel.tiled_dimension
    # How often the unrolled body runs for each tile index along the tiled axis.
    trip_count = _count_output_vectors(kernel) / dimension.output_size
    trip_count = trip_count * tap_counts[0] * tap_counts[kernel.cross_axis]
    tile_counts = {case: len(tiles) for case, tiles in kernel.border_cases.items()}
    tile_counts[kernel.interior_case] = kernel.interior_tile_count
    input_indices = [index for group in kernel.tap_groups for index in group]
    input_count = sum(
        tile_count * (case.input_start <= index < case.input_stop)
        for case, tile_count in tile_counts.items()
        for index in input_indices
    )
    return trip_count * input_count, trip_count * kernel.tile_count * dimension.kernel_size


def _estimate_arithmetic_cycles(
    kernel: "DepthwiseConv", input_load_count: float, weight_load_count: float
) -> float:
    target, output_count = kernel.target, _count_output_vectors(kernel)
    fma_cycles = output_count * prod(_count_valid_taps(kernel)) / target.fmas_per_cycle
    load_count = input_load_count + weight_load_count * bool(kernel.weights)
    cycles = FMA_FRACTION * fma_cycles + LOAD_FRACTION * load_count / target.loads_per_cycle
    if kernel.vector_axis == WIDTH_AXIS:
        cycles *= DEINTERLEAVE_PENALTY if kernel.dimensions[2].stride > 1 else 1
        cycles += ROW_BORDER_CYCLES * kernel.task_count
    # With too few independent accumulators, the FMA latency is the limit.
    latency_cycles = weight_load_count / kernel.channel_vector_count * target.fma_latency
    cycles += max(latency_cycles - fma_cycles, 0) / 4
    return cycles + output_count * estimate_operand_cycles(target, kernel.y, kernel.vector_axis) / 2


def _estimate_conflict_miss_rate(kernel: "DepthwiseConv") -> float:
    """The fraction of a tile's inputs that miss L1 because their strides map to the same sets."""
    x, offsets = kernel.x.view, np.zeros(1, int)
    for axis, dimension in enumerate(kernel.dimensions):
        input_count = kernel.input_tile if axis == kernel.tiled_axis else dimension.kernel_size
        indices = np.arange(min(input_count, x.shape[2 + axis]))
        byte_stride = dimension.dilation * x.strides[2 + axis] * x.dtype.size % 2**32
        offsets = np.add.outer(offsets, indices * byte_stride).ravel()
    set_indices = np.unique(offsets // CACHE_LINE_BYTES) % (L1_WAY_BYTES // CACHE_LINE_BYTES)
    lines_per_set = float(np.bincount(set_indices)[set_indices].mean())
    return min(max(lines_per_set * L1_WAY_BYTES / kernel.target.l1_bytes - 1, 0) / 2, 1)
