"""Enumerates the register tiles and spatial tiles of an indirect convolution."""

from collections.abc import Iterator
from math import prod

from kernelmill.ir.tensor import Shape, balance_tile_size, ceil_div
from kernelmill.ir.view import InputOperand, View
from kernelmill.kernels.common.geometry import Geometry
from kernelmill.kernels.common.microkernel import (
    MAX_SUMMATION_LENGTH,
    RegisterTile,
    VectorizedAxis,
    select_lane_reduction_tiles,
    select_register_tiles,
)
from kernelmill.kernels.common.registry import Candidate
from kernelmill.kernels.common.weight_packing import pack_weights, pack_weights_by_input
from kernelmill.kernels.gemm.indirect.kernel import MAX_KERNEL_SIZE, IndirectConv
from kernelmill.targets.target import Target

MIN_K_BLOCK = 8  # with fewer channels, computing the row pointers takes longer than the FMAs
MAX_BORDER_SIZE = 4  # outputs at each end of an axis whose windows contain padding
SPATIAL_TILE_SIZES = 32, 96, 256, 640


def generate_indirect_candidates(
    target: Target, geometry: Geometry, weight: View
) -> Iterator[Candidate]:
    geometry = geometry.flatten_axes()
    if not target.l2_bytes or target.vector_length == 1 or not geometry.has_aligned_groups:
        return
    for dimension, size in zip(geometry.dimensions, geometry.x.view.shape[2:], strict=True):
        border_size = dimension.output_size - len(dimension.get_unpadded_outputs(size))
        if dimension.kernel_size > MAX_KERNEL_SIZE or border_size > 2 * MAX_BORDER_SIZE:
            return
    x, y, dimensions = geometry.x, geometry.y, geometry.dimensions
    for tile in _generate_register_tiles(target, geometry):
        if k_block := _select_k_block(geometry, tile):
            if tile.reduces_lanes:
                packing = pack_weights_by_input(target, weight)
            else:
                packing = pack_weights(target, weight, tile.channel_count, tap_major_kr=tile.kr)
            for spatial_tile in _select_spatial_tiles(geometry):
                operands = x, InputOperand(packing.packed.view), y, dimensions, geometry.groups
                kernel = IndirectConv(target, *operands, tile, spatial_tile, k_block)
                if 4 * kernel.packed_input_floats <= target.l2_bytes:
                    yield Candidate(kernel.schedule, (packing, kernel))


def _generate_register_tiles(target: Target, geometry: Geometry) -> Iterator[RegisterTile]:
    pixel_count = geometry.batch * prod(dimension.output_size for dimension in geometry.dimensions)
    if geometry.tap_count > 1:
        yield from select_register_tiles(
            target, VectorizedAxis.OUTPUTS, pixel_count, geometry.output_channel_count, max_count=3
        )
    if geometry.groups == 1:
        yield from select_lane_reduction_tiles(
            target, geometry.input_channel_count, geometry.output_channel_count
        )
    if (
        target.vector_length >= 8
        and geometry.input_channel_count % 2 == 0
        and geometry.output_channel_count < 3 * target.vector_length
    ):
        for tile in select_register_tiles(
            target, VectorizedAxis.PAIRS, pixel_count, geometry.output_channel_count, max_count=3
        ):
            if (
                tile.channel_count >= geometry.output_channel_count
                or tile.channel_count % target.vector_length == 0
            ):
                yield tile


def _select_k_block(geometry: Geometry, tile: RegisterTile) -> int | None:
    """The largest divisor of the input channel count whose weights fit in L2."""
    max_reduction_length = tile.target.l2_bytes // 4 // (4 * tile.output_channel_count)
    max_size = min(max_reduction_length // geometry.tap_count, geometry.input_channel_count)
    # The partial sums of the k blocks are accumulated too: MAX_SUMMATION_LENGTH limits their count.
    min_size = max(MIN_K_BLOCK, ceil_div(geometry.input_channel_count, MAX_SUMMATION_LENGTH))
    sizes = range(max_size // tile.kr * tile.kr, min_size - 1, -tile.kr)
    return next((size for size in sizes if geometry.input_channel_count % size == 0), None)


def _select_spatial_tiles(geometry: Geometry) -> list[Shape]:
    """Tiles of full rows, planes and images if small, so that border cases fill register tiles."""
    extents = geometry.batch, *(dimension.output_size for dimension in geometry.dimensions)
    spatial_tiles = set()
    for pixel_count in SPATIAL_TILE_SIZES:
        spatial_tile: Shape = ()
        for extent in reversed(extents):
            spatial_tile = (
                balance_tile_size(extent, max(1, pixel_count // prod(spatial_tile))),
                *spatial_tile,
            )
        spatial_tiles.add(spatial_tile)
        # A deep tile reads each input less often.
        if geometry.dimensions[0].kernel_size > 1 and spatial_tile[1] == 1:
            spatial_tiles.add(
                (
                    1,
                    balance_tile_size(extents[1], 4),
                    balance_tile_size(extents[2], max(2, spatial_tile[2] // 4)),
                    spatial_tile[3],
                )
            )
    return sorted(spatial_tiles)
