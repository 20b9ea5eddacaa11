"""The cost model of the Winograd kernel."""

from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING

from kernelmill.ir.tensor import ceil_div, round_up
from kernelmill.kernels.common.cost import CostEstimate, estimate_imbalance_cycles
from kernelmill.kernels.common.row_packing import RowPacker
from kernelmill.kernels.winograd.axis_transform import AxisTransform

if TYPE_CHECKING:
    from kernelmill.kernels.winograd.kernel import Winograd

# Measured: merged phases imply few channels and short loops. Peeling the first iteration helps.
MERGED_PHASE_PENALTY, PEELED_MERGED_PHASE_PENALTY = 1.15, 1.05


def estimate_cycles(kernel: "Winograd") -> float:
    target, n_block_count = kernel.target, kernel.n_block_count
    cycles = _estimate_cost(kernel).cycles
    if kernel.weight_layout.phase_count > 1:
        is_peeled = kernel.microkernel.peel_first_iteration
        cycles *= PEELED_MERGED_PHASE_PENALTY if is_peeled else MERGED_PHASE_PENALTY
    m_block_count = ceil_div(kernel.tile_count, kernel.m_block) * kernel.groups
    # Two threads that share an M block both transform its inputs.
    is_shared = m_block_count % 2 == 1 and n_block_count > 1
    repeated_cycles = _estimate_input_cycles(kernel) * kernel.groups / m_block_count * is_shared
    # The scratch of all threads competes for the last-level cache.
    conflict_penalty = 0.1 * 4 * kernel.scratch_floats / max(target.l3_bytes, 1 << 24)
    task_count = m_block_count * n_block_count
    imbalance_cycles = estimate_imbalance_cycles(target, cycles, task_count, repeated_cycles)
    return cycles * (1 + conflict_penalty) + imbalance_cycles


def _estimate_cost(kernel: "Winograd") -> CostEstimate:
    layout, tile, groups = kernel.weight_layout, kernel.tile, kernel.groups
    d, h, w = kernel.transforms
    tile_count, n_block_count = kernel.tile_count, kernel.n_block_count
    m_block_count = groups * ceil_div(tile_count, kernel.m_block)
    panel_count = n_block_count * layout.panels_per_n_block
    gemm_count = prod(kernel.accumulator_counts)
    calls_per_block = panel_count * gemm_count * layout.input_channel_count / layout.k_block
    register_tile_count = calls_per_block * (groups * ceil_div(tile_count, tile.mr))

    estimate = CostEstimate(kernel.target)
    gemm_cycles = register_tile_count * kernel.microkernel.estimate_cycles()
    estimate.add_arithmetic(gemm_cycles, calls_per_block * m_block_count)
    estimate.add_moves(groups * (_estimate_input_cycles(kernel) + _estimate_output_cycles(kernel)))

    add_traffic = estimate.add_memory_traffic
    full_block_count = groups * tile_count / kernel.m_block
    task_count = full_block_count * n_block_count
    m_block = kernel.padded_m_block
    input_bytes = 4 * layout.point_count * m_block * layout.k_block_count * kernel.input_row_stride
    accumulator_bytes = 4 * gemm_count * m_block * kernel.n_block
    matrix_bytes = 4 * panel_count * tile.output_channel_count * layout.input_channel_count
    weight_bytes = layout.matrix_count * matrix_bytes
    weight_traffic = m_block_count * weight_bytes
    scratch_bytes = 4 * kernel.scratch_offsets["end"]
    panel_bytes = 4 * layout.k_block * layout.phase_count * tile.output_channel_count
    if layout.is_pretransformed:
        stored_bytes = weight_bytes
        working_set_bytes = scratch_bytes + weight_bytes / n_block_count
        reuse_bytes = weight_bytes / n_block_count / layout.matrix_count * w.weight_count
        if layout.phase_count == 1:
            estimate.add_weight_traffic(weight_traffic, scratch_bytes + weight_bytes)
        else:
            add_traffic(weight_traffic, scratch_bytes + weight_bytes)
        evicted_bytes = 0 if kernel.is_in_place else working_set_bytes
        add_traffic(task_count * accumulator_bytes, evicted_bytes, is_prefetched=True)
    else:
        stored_bytes, n_block_bytes = 0, 4 * layout.n_block_floats
        working_set_bytes = accumulator_bytes + n_block_bytes + input_bytes / layout.k_block_count
        reuse_bytes = working_set_bytes
        # The stores of the weight transform miss L1.
        estimate.stall_cycles += m_block_count * n_block_count * layout.n_block_cycles
        add_traffic(weight_traffic, working_set_bytes)
        add_traffic(weight_traffic, working_set_bytes, is_prefetched=True)
        packed_bytes = kernel.weights.view.nbytes / groups
        estimate.add_weight_traffic(m_block_count * packed_bytes, scratch_bytes + packed_bytes)
        accumulator_traffic = task_count * layout.k_block_count * accumulator_bytes
        add_traffic(accumulator_traffic, working_set_bytes, is_prefetched=True)
    # Adjacent points reload the matrices that they share.
    shared_bytes = weight_bytes * (layout.point_count / layout.matrix_count - 1)
    add_traffic(m_block_count * shared_bytes, reuse_bytes, is_prefetched=True)
    task_bytes = scratch_bytes + stored_bytes / n_block_count
    add_traffic(task_count * input_bytes, task_bytes, is_prefetched=True)
    add_traffic(register_tile_count * panel_bytes, 2 * panel_bytes, is_prefetched=True)
    add_traffic(full_block_count * input_bytes, scratch_bytes + stored_bytes)
    add_traffic(task_count * accumulator_bytes, working_set_bytes)

    # A span's packed input and output buffer are each written once and read once.
    tile_bytes = input_bytes / m_block / w.alpha * w.input_step
    add_traffic(2 * groups * tile_count * tile_bytes, 4 * prod(kernel.packed_input_shape))
    tile_bytes = n_block_count * accumulator_bytes / m_block / w.merged_alpha * w.output_size
    add_traffic(2 * groups * tile_count * tile_bytes, 4 * prod(kernel.output_buffer_shape))
    tiles_per_span = tile_count / _estimate_span_count(kernel)
    overlap = d.input_size * h.input_size / (d.input_step * h.input_step)
    prefetches_input, prefetches_output = map(bool, kernel.prefetch_regions)
    kernel.input_packer.add_memory_traffic(
        estimate, round(tiles_per_span * w.input_step), overlap, is_prefetched=prefetches_input
    )
    kernel.output_unpacker.add_memory_traffic(
        estimate, round(tiles_per_span * w.output_size), 1, is_prefetched=prefetches_output
    )
    return estimate


def _estimate_span_count(kernel: "Winograd") -> float:
    tile_count, m_block, tiles_per_row = kernel.tile_count, kernel.m_block, kernel.tile_counts[2]
    splits_rows = tile_count % m_block or (m_block % tiles_per_row and tiles_per_row % m_block)
    split_count = (ceil_div(tile_count, m_block) - 1) / 2 if splits_rows else 0
    spans_per_row = ceil_div(tiles_per_row, kernel.width_tile_count)
    return tile_count / tiles_per_row * spans_per_row + split_count


def _estimate_input_cycles(kernel: "Winograd") -> float:
    d, h, w = kernel.transforms
    row_counts = d.input_size * h.input_size, h.input_size, d.alpha, d.alpha * h.alpha
    return _estimate_transform_cycles(
        kernel,
        kernel.input_transforms,
        kernel.input_packer,
        kernel.geometry.input_channel_count,
        w.input_step,
        kernel.halo,
        row_counts,
    )


def _estimate_output_cycles(kernel: "Winograd") -> float:
    d, h, w = kernel.transforms
    alpha = d.merged_alpha
    row_counts = d.output_size * h.output_size, h.output_size, alpha, alpha * h.merged_alpha
    return _estimate_transform_cycles(
        kernel,
        kernel.output_transforms,
        kernel.output_unpacker,
        kernel.geometry.output_channel_count,
        w.output_size,
        0,
        row_counts,
    )


def _estimate_transform_cycles(
    kernel: "Winograd",
    transforms: Sequence[AxisTransform],
    packer: RowPacker,
    channel_count: int,
    pixels_per_tile: int,
    halo: int,
    row_counts: Sequence[int],
) -> float:
    """For each span: packs `row_counts[0]` rows, and transforms `row_counts[1:]` rows along the
    depth, the height and the width."""
    target, span_count = kernel.target, _estimate_span_count(kernel)
    tiles_per_span = kernel.tile_count / span_count
    pixel_count = tiles_per_span * pixels_per_tile + halo
    pairs = zip(row_counts[1:3], transforms, strict=False)
    cycles = sum(n * pixel_count * t.estimate_cycles(target) for n, t in pairs if not t.is_identity)
    cycles += row_counts[3] * (tiles_per_span * transforms[2].estimate_cycles(target) + 6)
    is_fused, channel_block = kernel.fuses_packing(packer), packer.channel_count
    packing_cycles = packer.estimate_cycles(round(pixel_count), fuses_packing=is_fused)
    span_cycles = cycles * channel_block / target.vector_length + row_counts[0] * packing_cycles
    return span_count * span_cycles * round_up(channel_count, channel_block) / channel_block
