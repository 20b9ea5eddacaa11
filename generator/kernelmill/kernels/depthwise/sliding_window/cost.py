"""The cost model of the sliding-window schedules."""

from dataclasses import replace
from math import prod
from typing import TYPE_CHECKING

from kernelmill.ir.tensor import C0, ceil_div
from kernelmill.kernels.common.cost import (
    CostEstimate,
    estimate_imbalance_cycles,
    estimate_operand_cycles,
)
from kernelmill.kernels.common.prefetch import has_cache_line_vectors

if TYPE_CHECKING:
    from kernelmill.kernels.depthwise.sliding_window.kernel import SlidingWindowDepthwise
    from kernelmill.kernels.depthwise.sliding_window.packed import PackedSlidingWindowDepthwise

# Measured slowdowns of a step.
# If a strip reads part of a cache line from each channels-last pixel: as a loop, and unrolled.
PARTIAL_LINE_PENALTY, UNROLLED_PARTIAL_LINE_PENALTY = 1.35, 1.15
SHORT_STRIP_PENALTY = 1.3  # if an unrolled strip gains nothing from its sequential reads
REGISTER_PRESSURE_PENALTY = 1.1
DEINTERLEAVE_PENALTY = 1.3  # for channels-first inputs with stride 2 along the width
OVERLAPPED_CHAIN_COUNT = 3.5  # dependency chains per strip that out-of-order execution overlaps
EXTRA_STREAM_PENALTY = 0.1  # memory traffic, per additional strip whose reads interleave


def estimate_cycles(kernel: "SlidingWindowDepthwise") -> float:
    target = kernel.target
    estimate = _estimate_arithmetic(
        kernel,
        load_cycles=estimate_operand_cycles(target, kernel.x, kernel.vector_axis),
        store_cycles=estimate_operand_cycles(target, kernel.y, kernel.vector_axis),
    )
    # Each group of strips reloads its channels-last rows from L2, which offsets the first three.
    extra_stream_count = max(kernel.strip_count - (1 if kernel.channel_block == C0 else 3), 0)
    penalty = 1 + EXTRA_STREAM_PENALTY * extra_stream_count * has_cache_line_vectors(target)
    estimate.add_memory_traffic(kernel.nbytes * penalty, 2 * kernel.nbytes, is_prefetched=True)
    return _estimate_total_cycles(kernel, estimate)


def estimate_packed_cycles(kernel: "PackedSlidingWindowDepthwise") -> float:
    access_cycles = 3 / kernel.target.loads_per_cycle
    estimate = _estimate_arithmetic(kernel, load_cycles=access_cycles, store_cycles=access_cycles)
    for packer in (kernel.input_packer, kernel.output_unpacker):
        batch_size, channel_count, depth, _, pixel_count = packer.operand.view.shape
        plane_count = batch_size * ceil_div(channel_count, kernel.channel_block) * depth
        estimate.add_moves(plane_count * packer.estimate_cycles(pixel_count))
        estimate.add_memory_traffic(
            2 * 4 * packer.operand.view.size, 4 * kernel.scratch_floats, is_prefetched=True
        )
    estimate.add_memory_traffic(kernel.nbytes, 2 * kernel.nbytes)
    return _estimate_total_cycles(kernel, estimate)


def _estimate_total_cycles(kernel: "SlidingWindowDepthwise", estimate: CostEstimate) -> float:
    cycles = estimate.cycles
    return cycles + estimate_imbalance_cycles(kernel.target, cycles, _count_tasks(kernel))


def _estimate_arithmetic(
    kernel: "SlidingWindowDepthwise", load_cycles: float, store_cycles: float
) -> CostEstimate:
    """`load_cycles` and `store_cycles` are per vector."""
    target, dimension, shape = kernel.target, kernel.sliding_dimension, list(kernel.y.view.shape)
    shape[kernel.vector_axis] = ceil_div(shape[kernel.vector_axis], target.vector_length)
    shape[2 + kernel.cross_axis] = ceil_div(shape[2 + kernel.cross_axis], kernel.strip_count)
    storing_step_count = prod(shape)
    sweep_count = storing_step_count / dimension.output_size  # traversals of the sliding axis
    strips_per_sweep = ceil_div(dimension.output_size, kernel.strip_length)
    loop_count = sweep_count * strips_per_sweep * dimension.dilation
    warmup_count = loop_count - 0.5 * sweep_count  # steps in the padding are skipped
    step_count = storing_step_count + warmup_count * (kernel.live_accumulator_count - 1)

    term_fraction = storing_step_count / step_count if kernel.is_unrolled else 1
    step_cycles = _estimate_step_cycles(kernel, load_cycles, store_cycles, term_fraction)
    weight_count = kernel.geometry.tap_count * bool(kernel.weights)
    preload_count = loop_count * weight_count * kernel.has_weights_in_registers
    estimate = CostEstimate(target)
    estimate.add_arithmetic(
        step_count * step_cycles + preload_count / target.loads_per_cycle,
        loop_count + 2 * _count_tasks(kernel),
    )
    return estimate


def _estimate_step_cycles(
    kernel: "SlidingWindowDepthwise", load_cycles: float, store_cycles: float, term_fraction: float
) -> float:
    """`term_fraction` is the fraction of the terms that remain after dead code elimination."""
    target, tap_count, strip_count = kernel.target, kernel.geometry.tap_count, kernel.strip_count
    load_count = kernel.dimensions[0].kernel_size * kernel.phase_count * kernel.input_vector_count
    if kernel.is_channels_first and not kernel.has_row_in_registers:
        load_count *= kernel.cross_dimension.stride
    fma_cycles = term_fraction * strip_count * tap_count / target.fmas_per_cycle
    input_cycles = load_cycles * load_count
    is_reloading_weights = bool(kernel.weights) and not kernel.has_weights_in_registers
    weight_cycles = tap_count * is_reloading_weights / target.loads_per_cycle
    other_cycles = strip_count * store_cycles + weight_cycles
    if not target.is_hosted:
        rotation_cycles = 2 * kernel.live_accumulator_count * strip_count
        return fma_cycles + input_cycles / 2 + other_cycles + 4 * load_count + rotation_cycles + 8

    memory_cycles = input_cycles / 3 + term_fraction * (other_cycles - strip_count)
    cycles = max(fma_cycles, memory_cycles) + 0.15 * min(fma_cycles, memory_cycles) + load_count / 4
    if (
        kernel.is_channels_first
        and is_reloading_weights
        and replace(kernel, strip_count=1).has_weights_in_registers
    ):
        cycles += weight_cycles  # the additional strips displace the weights from the registers
    if kernel.is_unrolled:
        cycles *= 1 + 0.6 * _get_border_task_fraction(kernel)
    else:
        cycles = cycles + 1.5 + 2 * kernel.is_channels_first
    if kernel.dimensions[0].kernel_size > 1:  # the terms of all planes form one dependency chain
        chain_cycles = tap_count * target.fma_latency / (OVERLAPPED_CHAIN_COUNT * strip_count)
        cycles = max(cycles, chain_cycles)
    if kernel.register_count + 4 > target.register_count:
        cycles *= REGISTER_PRESSURE_PENALTY
    if kernel.is_channels_first and kernel.cross_dimension.stride > 1:
        cycles *= DEINTERLEAVE_PENALTY
    if has_cache_line_vectors(target) or (
        kernel.is_unrolled
        and (kernel.live_accumulator_count > 3 or kernel.get_prefetch_offsets(kernel.x))
    ):
        if kernel.is_unrolled and kernel.strip_length < kernel.sliding_dimension.output_size:
            cycles *= SHORT_STRIP_PENALTY
    elif kernel.channel_block > C0:
        cycles *= UNROLLED_PARTIAL_LINE_PENALTY if kernel.is_unrolled else PARTIAL_LINE_PENALTY
    return cycles


def _count_tasks(kernel: "SlidingWindowDepthwise") -> int:
    return prod(map(ceil_div, kernel.y.view.shape, kernel.task_shape))


def _get_border_task_fraction(kernel: "SlidingWindowDepthwise") -> float:
    """The fraction of an unrolled schedule's tasks that check bounds at run time."""
    if kernel.strip_length == kernel.sliding_dimension.output_size:
        return 0  # the checks are constant-folded
    if not kernel.interior_task_starts:
        return 1
    tasks_per_plane = prod(map(ceil_div, kernel.y.view.shape[3:], kernel.task_shape[3:]))
    return 1 - prod(map(len, kernel.interior_task_starts)) / tasks_per_plane
