"""Estimates the cycles of an indirect convolution."""

from functools import cache
from itertools import product
from math import prod
from typing import TYPE_CHECKING

from kernelmill.ir.tensor import Shape, ceil_div
from kernelmill.kernels.common.cost import CostEstimate, estimate_imbalance_cycles
from kernelmill.kernels.common.geometry import ConvDimension
from kernelmill.kernels.common.prefetch import has_cache_line_vectors
from kernelmill.kernels.common.row_packing import split_rows

if TYPE_CHECKING:
    from kernelmill.kernels.gemm.indirect.kernel import IndirectConv

ROW_POINTER_CYCLES = 0.5  # to compute one row's pointer for one tap
SCALAR_FACTOR = 1.04  # measured: with kr = 1, the pointers advance more often
TABLE_ENTRY_CYCLES = 4  # to build one entry of the offset table

BorderCase = tuple[int, int]  # a count of adjacent outputs, and the mask of their valid taps


def estimate_cycles(kernel: "IndirectConv") -> float:
    geometry, tile = kernel.geometry, kernel.tile
    spatial_tile_count = prod(kernel.spatial_tile_counts) * kernel.groups
    tile_count, tap_count = (
        count * kernel.groups * kernel.panel_count
        for count in _count_tiles_and_taps(kernel.axes, kernel.spatial_tile, tile.mr)
    )
    k_block_count = geometry.input_channel_count // kernel.k_block

    estimate = CostEstimate(kernel.target)
    tile_cycles = kernel.microkernel.estimate_cycles(tap_count / tile_count / geometry.tap_count)
    tile_cycles *= SCALAR_FACTOR if tile.broadcasts_pixels else 1
    estimate.add_arithmetic(
        k_block_count * (tile_count * tile_cycles + tap_count * tile.mr * ROW_POINTER_CYCLES),
        k_block_count * spatial_tile_count,
    )
    estimate.add_moves(
        spatial_tile_count
        * (150 + prod(kernel.spatial_tile) * TABLE_ENTRY_CYCLES + 40 * kernel.panel_count)
    )

    weight_bytes = kernel.weights.view.nbytes if kernel.weights else 0
    panel_bytes = weight_bytes / kernel.groups / kernel.panel_count / k_block_count
    input_tile_bytes = 4 * prod(kernel.input_tile) * geometry.input_channel_count
    # Narrow loads take half a cache line from L2 at a time.
    load_factor = 1 if has_cache_line_vectors(kernel.target) else 2
    estimate.add_memory_traffic(
        load_factor * k_block_count * tap_count * panel_bytes / geometry.tap_count,
        1.2 * panel_bytes,
        is_prefetched=True,
    )
    estimate.add_weight_traffic(
        spatial_tile_count * weight_bytes / kernel.groups, weight_bytes + input_tile_bytes
    )
    input_bytes = tap_count * tile.mr * 4 * geometry.input_channel_count
    estimate.add_memory_traffic(input_bytes / 2, panel_bytes + input_tile_bytes, is_prefetched=True)
    # The table's order is not sequential, so the hardware prefetcher does not follow it.
    estimate.add_eviction_stalls(2 * input_bytes, panel_bytes + input_tile_bytes)

    packing_cycles = 0.0
    if kernel.packer:
        row_count, length = split_rows(kernel.input_tile, kernel.merged_axis_counts[0])
        packing_cycles = row_count * kernel.packer.estimate_cycles(length)
        estimate.add_memory_traffic(spatial_tile_count * input_tile_bytes, input_tile_bytes)
        overlap = (
            spatial_tile_count
            * prod(kernel.input_tile)
            * geometry.input_channel_count
            / kernel.x.view.size
        )
        kernel.packer.add_memory_traffic(
            estimate, length, overlap, is_prefetched=bool(kernel.prefetch_regions)
        )
    else:
        estimate.add_memory_traffic(
            max(spatial_tile_count * input_tile_bytes, kernel.x.view.nbytes),
            2 * kernel.x.view.nbytes,
            is_prefetched=True,
        )
    if kernel.prefetch_schedule:  # prefetches for the next tile may evict this one from L2
        estimate.add_eviction_stalls(
            kernel.x.view.nbytes,
            4 * kernel.scratch_floats + 2 * input_tile_bytes * kernel.groups + panel_bytes,
        )
    row_count, length = split_rows(kernel.spatial_tile, kernel.merged_axis_counts[1])
    estimate.add_moves(
        spatial_tile_count
        * (
            packing_cycles
            + kernel.panel_count * row_count * kernel.unpacker.estimate_cycles(length)
        )
    )
    kernel.unpacker.add_memory_traffic(estimate, length, 1, is_prefetched=False)

    # Two threads that share a spatial tile both pack its input.
    repeated_cycles = packing_cycles * (spatial_tile_count % 2) * (kernel.panel_count > 1)
    return estimate.cycles + estimate_imbalance_cycles(
        kernel.target, estimate.cycles, spatial_tile_count * kernel.panel_count, repeated_cycles
    )


@cache
def _count_tiles_and_taps(
    axes: tuple[tuple[ConvDimension, int], ...], spatial_tile: Shape, mr: int
) -> tuple[int, int]:
    """For one panel: the register tiles of all spatial tiles, and the taps that they compute."""
    tile_count = tap_count = 0
    for cases in product(
        *(
            _count_axis_cases(*axis, extent).items()
            for axis, extent in zip(axes, spatial_tile, strict=True)
        )
    ):
        multiplicity = prod(count for _, count in cases)
        filled_row_count, tile_masks = 0, [0] * len(spatial_tile)
        for border_cases in product(*(border_cases for border_cases, _ in cases)):
            case_masks = [mask for _, mask in border_cases]
            tile_masks = [a | b for a, b in zip(tile_masks, case_masks, strict=True)]
            full_count, filled_row_count = divmod(
                filled_row_count + prod(count for count, _ in border_cases), mr
            )
            if full_count:
                tile_count += multiplicity * full_count
                tap_count += multiplicity * (
                    _count_taps(tile_masks) + (full_count - 1) * _count_taps(case_masks)
                )
                tile_masks = case_masks if filled_row_count else [0] * len(spatial_tile)
        tile_count += multiplicity * (filled_row_count > 0)
        tap_count += multiplicity * _count_taps(tile_masks)
    return tile_count, tap_count


def _count_taps(masks: list[int]) -> int:
    return prod(map(int.bit_count, masks))


def _count_axis_cases(
    dimension: ConvDimension, size: int, length: int
) -> dict[tuple[BorderCase, ...], int]:
    """The distinct sequences of border cases in the tiles along an axis, with the count of each."""
    unpadded = dimension.get_unpadded_outputs(size)
    full_count, tail_size = divmod(dimension.output_size, length)
    interior_tiles = range(
        ceil_div(unpadded.start, length), min(unpadded.stop // length, full_count)
    )
    full_mask = 2**dimension.kernel_size - 1
    cases: dict[tuple[BorderCase, ...], int] = (
        {((length, full_mask),): len(interior_tiles)} if interior_tiles else {}
    )
    border_tiles = [
        *range(min(interior_tiles.start, full_count)),
        *range(max(interior_tiles.stop, interior_tiles.start), full_count),
    ]
    for start in (index * length for index in border_tiles + [full_count] * (tail_size > 0)):
        end = min(start + length, dimension.output_size)
        low, high = (min(max(output, start), end) for output in (unpadded.start, unpadded.stop))
        border_cases = [
            (1, dimension.get_valid_tap_mask(output, size)) for output in range(start, low)
        ]
        border_cases += [(high - low, full_mask)] * (high > low)
        border_cases += [
            (1, dimension.get_valid_tap_mask(output, size)) for output in range(high, end)
        ]
        cases[tuple(border_cases)] = cases.get(tuple(border_cases), 0) + 1
    return cases
