"""Estimates the cycles of a direct convolution."""

from math import prod
from typing import TYPE_CHECKING

from kernelmill.ir.tensor import ceil_div
from kernelmill.kernels.common.cost import (
    CostEstimate,
    estimate_imbalance_cycles,
    estimate_operand_cycles,
)
from kernelmill.kernels.common.geometry import CHANNEL_AXIS
from kernelmill.kernels.common.prefetch import has_cache_line_vectors
from kernelmill.kernels.common.row_packing import estimate_traffic_bytes

if TYPE_CHECKING:
    from kernelmill.kernels.gemm.direct.kernel import DirectConv

# Measured for tiles that are vectorized along the width: wide vectors cross cache lines, and narrow
# vectors stall on the shuffles of a strided load.
UNALIGNED_FACTOR, STRIDED_FACTOR = 1.08, 1.28
TRANSPOSE_OVERLAP = 0.33  # measured: narrow transposes hide part of the memory stalls


def estimate_cycles(kernel: "DirectConv") -> float:
    estimate = _estimate_terms(kernel)
    total_cycles = estimate.cycles
    spatial_tile_count = kernel.geometry.batch * prod(kernel.spatial_tile_counts)
    has_narrow_vectors = kernel.target.is_hosted and not has_cache_line_vectors(kernel.target)
    if (
        has_narrow_vectors
        and kernel.tile.broadcasts_weights
        and kernel.packer
        and kernel.packer.is_transposed
    ):
        total_cycles -= TRANSPOSE_OVERLAP * (total_cycles - estimate.arithmetic_cycles)
    # Two threads that share a spatial tile both pack its input.
    repeated_cycles = (
        _estimate_packing_cycles(kernel)
        * (spatial_tile_count % 2)
        * (not kernel.block_group_count and kernel.n_block_count > 1)
    )
    return total_cycles + estimate_imbalance_cycles(
        kernel.target, total_cycles, spatial_tile_count * kernel.n_block_count, repeated_cycles
    )


def _estimate_terms(kernel: "DirectConv") -> CostEstimate:
    tile, geometry = kernel.tile, kernel.geometry
    spatial_tile_count = geometry.batch * prod(kernel.spatial_tile_counts)
    panel_count = kernel.group_panel_count * ceil_div(
        kernel.y.view.shape[CHANNEL_AXIS], kernel.group_output_count
    )
    k_block_count = geometry.input_channel_count / kernel.k_block
    tile_count = geometry.batch * _count_register_tiles(kernel)

    estimate = CostEstimate(kernel.target)
    tile_cycles = kernel.microkernel.estimate_cycles(prod(kernel.valid_tap_fractions))
    if tile.broadcasts_weights and has_cache_line_vectors(kernel.target):
        tile_cycles *= UNALIGNED_FACTOR
    elif tile.broadcasts_weights and kernel.target.is_hosted and kernel.dimensions[2].stride > 1:
        tile_cycles *= STRIDED_FACTOR
    estimate.add_arithmetic(
        panel_count * k_block_count * tile_count * tile_cycles,
        panel_count * k_block_count * spatial_tile_count,
    )
    row_count = (
        geometry.batch
        * kernel.dimensions[0].output_size
        * kernel.dimensions[1].output_size
        * kernel.spatial_tile_counts[2]
    )
    estimate.add_moves(
        spatial_tile_count * kernel.n_block_count * 40
        + spatial_tile_count
        * _estimate_packing_cycles(kernel)
        * (kernel.n_block_count if kernel.block_group_count else 1)
    )

    weight_bytes = kernel.weights.view.nbytes if kernel.weights else 0
    packed_bytes = 4 * kernel.packed_input_floats or kernel.x.view.nbytes / spatial_tile_count
    packing_count = spatial_tile_count * (
        kernel.n_block_count if kernel.block_group_count else _count_packings(kernel)
    )
    accumulator_bytes = 4 * kernel.accumulator_floats
    panel_bytes: float = 4 * kernel.k_block * geometry.tap_count * tile.channel_count
    if tile.reduces_lanes:
        panel_bytes = weight_bytes / panel_count / k_block_count
    hot_bytes = panel_bytes + (
        packed_bytes * _count_packings(kernel) / k_block_count + accumulator_bytes
    ) / max(kernel.block_group_count, 1)
    estimate.add_weight_traffic(spatial_tile_count * weight_bytes, weight_bytes + packed_bytes)
    estimate.add_memory_traffic(
        panel_count * k_block_count * tile_count * panel_bytes,
        1.2 * panel_bytes,
        is_prefetched=True,
    )
    estimate.add_memory_traffic(
        panel_count * (k_block_count - 1) * tile_count * 8 * tile.pixel_count * tile.channel_count,
        hot_bytes,
        is_prefetched=True,
    )
    if not kernel.block_group_count:
        estimate.add_memory_traffic(
            spatial_tile_count * panel_count * packed_bytes * _count_packings(kernel),
            max(hot_bytes, packed_bytes),
            is_prefetched=True,
        )

    if kernel.packer:
        estimate.add_memory_traffic(packing_count * packed_bytes, packed_bytes)
        packed_row_count = prod(len(axis.offsets) for axis in kernel.packed_axes)
        overlap = packed_row_count / prod(
            extent * dimension.stride
            for extent, dimension in zip(kernel.spatial_tile[:2], kernel.dimensions, strict=False)
        )
        kernel.packer.add_memory_traffic(
            estimate, kernel.packed_width, overlap, is_prefetched=bool(kernel.prefetch_regions[0])
        )
    else:
        nbytes = estimate_traffic_bytes(
            kernel.x,
            kernel.dimensions[2].get_input_extent(kernel.spatial_tile[2]),
            min(kernel.k_block, kernel.packed_channel_count),
        )
        estimate.add_memory_traffic(
            nbytes,
            2 * kernel.x.view.nbytes,
            is_prefetched=bool(kernel.prefetch_regions[0]) or not kernel.block_group_count,
        )
        # Each reduction step reads a new cache line, which is not prefetched.
        if kernel.x.view.inner_axis != CHANNEL_AXIS:
            estimate.add_memory_traffic(
                spatial_tile_count * panel_count * packed_bytes, packed_bytes
            )
    if kernel.prefetch_schedule:
        # Prefetches for the next spatial tile evict the current tile from L2, if both are large.
        prefetched_bytes = kernel.x.view.nbytes + kernel.y.view.nbytes
        estimate.add_eviction_stalls(
            2 * prefetched_bytes, 4 * kernel.scratch_floats + 2 * prefetched_bytes / packing_count
        )
        # They also evict it from L1.
        estimate.add_memory_traffic(
            prefetched_bytes,
            min(prefetched_bytes / packing_count, kernel.target.l2_bytes / 2),
            is_prefetched=True,
        )
    if kernel.m_output_strides:
        store_cycles = (
            estimate_operand_cycles(kernel.target, kernel.y, kernel.unpacker.axis)
            - 3 / kernel.target.loads_per_cycle
        )
        estimate.add_moves(
            panel_count
            * tile_count
            * tile.mr
            * tile.result_vector_count
            * (store_cycles + (not kernel.unpacker.has_full_vectors))
        )
        nbytes = estimate_traffic_bytes(kernel.y, kernel.spatial_tile[2], tile.channel_count)
        estimate.add_memory_traffic(nbytes, 2 * kernel.y.view.nbytes, is_prefetched=True)
    else:
        merged_row_count = prod(kernel.spatial_tile[2 - kernel.merged_axis_count : 2])
        estimate.add_moves(
            row_count
            / merged_row_count
            * kernel.n_block_count
            * kernel.unpacker.estimate_cycles(merged_row_count * kernel.spatial_tile[2])
        )
        estimate.add_memory_traffic(8 * kernel.y.view.size, packed_bytes / 2 + accumulator_bytes)
        kernel.unpacker.add_memory_traffic(
            estimate,
            merged_row_count * kernel.spatial_tile[2],
            1,
            is_prefetched=bool(kernel.prefetch_regions[1]),
        )
    return estimate


def _count_register_tiles(kernel: "DirectConv") -> int:
    """The register tiles of one batch element and one panel. Border tiles are smaller."""
    sizes = [(1, 1)]  # pairs of an M count and the number of spatial tiles that have it
    for axis, (dimension, size) in enumerate(
        zip(kernel.dimensions, kernel.spatial_tile, strict=True)
    ):
        full_tile_count, tail_size = divmod(dimension.output_size, size)
        extents = [
            (kernel.count_m_per_row(extent) if axis == 2 else extent, multiplicity)
            for extent, multiplicity in ((size, full_tile_count), (tail_size, 1))
        ]
        sizes = [
            (m_count * factor, count * multiplicity)
            for m_count, count in sizes
            for factor, multiplicity in extents
        ]
    return sum(ceil_div(m_count, kernel.tile.mr) * multiplicity for m_count, multiplicity in sizes)


def _estimate_packing_cycles(kernel: "DirectConv") -> float:
    """Cycles to pack the inputs of one spatial tile."""
    if not kernel.packer:
        return 0.0
    row_count = prod(len(axis.offsets) for axis in kernel.packed_axes) * _count_packings(kernel)
    return row_count * kernel.packer.estimate_cycles(kernel.packed_width)


def _count_packings(kernel: "DirectConv") -> float:
    """How many times a spatial tile packs inputs."""
    return (
        kernel.geometry.input_channel_count / kernel.k_block
        if kernel.input_packing == "k_blocked"
        else 1
    )
