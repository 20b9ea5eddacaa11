"""Enumerates the register tiles, spatial tiles and channel blocks of a direct convolution."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from math import gcd, lcm, prod

from kernelmill.ir.tensor import C0, DType, Shape, balance_tile_size, ceil_div, round_up
from kernelmill.ir.view import AccessPattern, InputOperand, View
from kernelmill.kernels.common.geometry import CHANNEL_AXIS, WIDTH_AXIS, Geometry
from kernelmill.kernels.common.microkernel import (
    MAX_MR,
    MAX_SUMMATION_LENGTH,
    RegisterTile,
    VectorizedAxis,
    select_lane_reduction_tiles,
    select_register_tiles,
)
from kernelmill.kernels.common.registry import Candidate
from kernelmill.kernels.common.weight_packing import (
    PackWeights,
    pack_depthwise_weights,
    pack_weights,
    pack_weights_by_input,
)
from kernelmill.kernels.gemm.direct.kernel import DirectConv, InputPacking
from kernelmill.targets.target import Target

MIN_REDUCTION_LENGTH = 36  # terms that are accumulated in registers
SHORT_REDUCTION_LENGTH = 100


def generate_direct_candidates(
    target: Target,
    geometry: Geometry,
    weight: View | None,
    reduction_op: str = "fma",
    has_batched_weights: bool = False,
) -> Iterator[Candidate]:
    """`weight` is as `pack_weights` takes it. If batched, its sets follow the axes n, d and h."""
    geometry = geometry if has_batched_weights else geometry.flatten_axes()
    tile_options = [
        (tile, False) for tile in _generate_register_tiles(target, geometry, weight is not None)
    ]
    tile_options += [
        (tile, True) for tile in _select_constant_stride_tiles(target, geometry) if weight
    ]
    for tile, has_constant_row_stride in tile_options:
        if tile.reduces_lanes and has_batched_weights:
            continue
        packing = _pack_tile_weights(weight, tile) if weight else None
        weights = InputOperand(packing.packed.view) if packing else None
        strides = _get_set_strides(packing) if packing and has_batched_weights else (0, 0, 0)
        operands = geometry.x, weights, geometry.y, geometry.dimensions, geometry.groups
        create_kernel = partial(DirectConv, target, *operands)
        spatial_tiles = _select_spatial_tiles(
            target, geometry, tile, is_single_row=has_batched_weights
        )
        for input_packing, spatial_tile, n_block in product(
            _generate_input_packings(geometry, tile),
            spatial_tiles,
            _select_n_blocks(geometry, tile),
        ):
            width = geometry.dimensions[2].output_size
            has_partial_tile = spatial_tile[2] % tile.pixel_count and (
                spatial_tile[2] < width or input_packing == "none"
            )
            if has_constant_row_stride and (
                has_partial_tile or (input_packing == "none" and width % tile.pixel_count)
            ):
                continue  # only a packed row may end inside a register tile
            for k_block in _select_k_blocks(geometry, tile, input_packing, spatial_tile):
                kernel = create_kernel(
                    tile,
                    spatial_tile,
                    n_block,
                    k_block,
                    input_packing,
                    reduction_op,
                    strides,
                    has_constant_row_stride,
                )
                yield Candidate(kernel.schedule, (packing, kernel) if packing else (kernel,))


def _generate_register_tiles(
    target: Target, geometry: Geometry, has_weights: bool
) -> Iterator[RegisterTile]:
    depth, height, width = (dimension.output_size for dimension in geometry.dimensions)
    if geometry.input_channel_count == geometry.output_channel_count == 1 and (
        geometry.groups > 1 or not has_weights
    ):
        channel_count = min(geometry.groups, max(C0, target.vector_length))
        yield from select_register_tiles(
            target, VectorizedAxis.GROUPS, depth * height * width, channel_count, max_count=2
        )
    else:
        yield from select_register_tiles(
            target,
            VectorizedAxis.OUTPUTS,
            depth * height * width,
            geometry.output_channel_count,
            max_count=3,
        )
    if geometry.groups == 1 and has_weights:
        yield from select_lane_reduction_tiles(
            target, geometry.input_channel_count, geometry.output_channel_count
        )
    if geometry.dimensions[2].stride <= 2 and target.vector_length > 1:
        pixel_count = depth * height * round_up(width, target.vector_length)
        yield from select_register_tiles(
            target, VectorizedAxis.WIDTH, pixel_count, geometry.output_channel_count, max_count=2
        )


def _select_constant_stride_tiles(target: Target, geometry: Geometry) -> list[RegisterTile]:
    """Tiles with a constant row stride, for reductions so short that `mr` pointer loads matter."""
    is_short = (
        geometry.input_channel_count * geometry.tap_count <= SHORT_REDUCTION_LENGTH
        and geometry.output_channel_count > 1
    )
    # A single reduction loop with many FMAs already amortizes the pointers.
    is_amortized = geometry.tap_count == 1 and geometry.output_channel_count > target.vector_length
    if not is_short or is_amortized or not target.l2_bytes or target.vector_length == 1:
        return []
    tiles = select_register_tiles(
        target,
        VectorizedAxis.OUTPUTS,
        geometry.dimensions[2].output_size,
        geometry.output_channel_count,
        max_count=2,
        max_mr=14,
    )
    return [tile for tile in tiles if tile.mr >= MAX_MR - 1]


def _pack_tile_weights(weight: View, tile: RegisterTile) -> PackWeights:
    if tile.is_depthwise:
        return pack_depthwise_weights(tile.target, weight, tile.channel_count)
    if tile.reduces_lanes:
        return pack_weights_by_input(tile.target, weight)
    return pack_weights(
        tile.target, weight, tile.channel_count, keep_16_bit=not tile.broadcasts_weights
    )


def _get_set_strides(packing: PackWeights) -> Shape:
    strides, size = [], packing.panel_count * packing.panel_size
    for count in reversed(packing.set_shape):
        strides.append(size if count > 1 else 0)
        size *= count
    return tuple(reversed(strides))


def _generate_input_packings(geometry: Geometry, tile: RegisterTile) -> Iterator[InputPacking]:
    view = geometry.x.view
    prefers_channels_first = (
        view.inner_axis != CHANNEL_AXIS or view.shape[CHANNEL_AXIS] < tile.target.vector_length // 2
    )
    if tile.broadcasts_weights or (tile.broadcasts_pixels and prefers_channels_first):
        yield "channels_first"
    has_one_panel = geometry.groups == 1 and geometry.output_channel_count <= tile.channel_count
    if (
        tile.broadcasts_weights
        and has_one_panel
        and view.inner_axis != CHANNEL_AXIS
        and not view.block_stride
    ):
        yield "k_blocked"
    if not tile.broadcasts_weights:
        yield "channels_last"
    if view.dtype is not DType.F32 or geometry.x.is_fused or geometry.is_padded:
        return
    if tile.broadcasts_pixels:
        is_readable = not view.block_stride or geometry.input_channel_count % C0 == 0
    elif tile.broadcasts_weights:
        has_full_vectors = geometry.dimensions[2].output_size % tile.pixels_per_m == 0
        is_readable = (
            view.strides[WIDTH_AXIS] == 1 == geometry.dimensions[2].stride and has_full_vectors
        )
    elif tile.reduces_lanes:
        is_contiguous = view.get_access_pattern(CHANNEL_AXIS) is AccessPattern.CONTIGUOUS
        is_readable = is_contiguous and (
            not view.block_stride or geometry.input_channel_count % C0 == 0
        )
    else:
        is_readable = False
    if is_readable and not (view.block_stride and (tile.broadcasts_weights or geometry.groups > 1)):
        yield "none"


def _select_spatial_tiles(
    target: Target, geometry: Geometry, tile: RegisterTile, is_single_row: bool
) -> list[Shape]:
    """Spatial tiles near a few pixel counts, which divide each axis evenly where `tile` allows."""
    depth, height, width = (dimension.output_size for dimension in geometry.dimensions)
    sizes = (
        (48, 120, 300, 900) if target.is_hosted else (tile.pixel_count, 3 * tile.pixel_count, 64)
    )
    spatial_tiles = set()
    for size in sizes:
        for max_width in {size, max(size // 4, tile.pixel_count)}:
            balanced_width = balance_tile_size(width, max_width)
            for tile_width in {
                round_up(balanced_width, tile.pixels_per_m),
                round_up(balanced_width, tile.pixel_count),
            }:
                tile_width = min(tile_width, width)
                tile_depth = tile_height = 1
                if not is_single_row:
                    tile_height = _select_row_count(height, size // tile_width, tile_width, tile)
                    plane_size = tile_width * tile_height
                    tile_depth = _select_row_count(depth, size // plane_size, plane_size, tile)
                spatial_tiles.add((tile_depth, tile_height, tile_width))
    if target.is_hosted and not is_single_row and geometry.dimensions[0].kernel_size > 1:
        # Deep tiles pack each input less often, which matters for short reductions.
        tile_depth = balance_tile_size(depth, 4)
        tile_width = min(width, round_up(balance_tile_size(width, 64), tile.pixels_per_m))
        spatial_tiles |= {
            (tile_depth, balance_tile_size(height, tile_height), tile_width)
            for tile_height in (3, 8)
        }
    return sorted(spatial_tiles)


def _select_row_count(total: int, target_count: int, pixel_count: int, tile: RegisterTile) -> int:
    """A row count near `target_count` that fills the register tiles, for rows of `pixel_count`."""
    m_per_row = ceil_div(pixel_count, tile.pixels_per_m)

    def get_cost(count: int) -> tuple[int, int]:
        full_count, tail_size = divmod(total, count)
        tile_count = full_count * ceil_div(count * m_per_row, tile.mr) + ceil_div(
            tail_size * m_per_row, tile.mr
        )
        return tile_count, abs(count - target_count)

    low, high = max(1, min(total, target_count * 2 // 3)), max(1, min(total, target_count * 4 // 3))
    return min(range(low, min(high, low + 16) + 1), key=get_cost)


def _select_n_blocks(geometry: Geometry, tile: RegisterTile) -> list[int]:
    """An n block starts at a full vector of channels; in the input too, if it packs its groups."""
    vector_length, total = tile.target.vector_length, geometry.y.view.shape[CHANNEL_AXIS]
    views = geometry.x.views + geometry.y.views
    alignment = C0 if any(view.block_stride for view in views) else vector_length
    if not any(view.inner_axis == CHANNEL_AXIS for view in views) and tile.broadcasts_weights:
        alignment = 1
    if geometry.groups == 1 or tile.is_depthwise:
        min_size = lcm(tile.channel_count, alignment)
    else:
        min_size = (
            geometry.output_channel_count
            * alignment
            // gcd(alignment, geometry.input_channel_count, geometry.output_channel_count)
        )
    sizes = {min_size, min_size * max(1, 64 // min_size), min_size * max(1, 256 // min_size)}
    if geometry.groups > 1 and not tile.is_depthwise:
        sizes.add(total)  # so that a task reads all channels of a pixel
    max_size = round_up(total, tile.channel_count) if tile.is_depthwise else total
    return sorted({min(size, max_size) for size in sizes})


def _select_k_blocks(
    geometry: Geometry, tile: RegisterTile, input_packing: InputPacking, spatial_tile: Shape
) -> list[int]:
    """The largest k block whose shared operands fit in L1. Short sums are also more accurate."""
    budget_bytes = tile.target.l1_bytes * 5 // 8 or 2048 * 4 * tile.channel_count
    floats_per_channel = geometry.tap_count * tile.output_channel_count
    if (
        tile.broadcasts_weights
        and tile.target.l1_bytes
        and (geometry.tap_count > 1 or input_packing == "k_blocked")
    ):
        floats_per_channel += prod(
            dimension.get_input_extent(extent)
            for dimension, extent in zip(geometry.dimensions, spatial_tile, strict=True)
        )
    max_size = max(
        1,
        budget_bytes // (4 * floats_per_channel),
        min(geometry.input_channel_count, MIN_REDUCTION_LENGTH // geometry.tap_count),
    )
    if input_packing == "k_blocked":
        max_size = min(max_size, C0)
    granularity = tile.target.vector_length if tile.reduces_lanes else 1
    if input_packing == "none" and geometry.x.view.block_stride:
        granularity = C0
    if max_size >= C0 and geometry.input_channel_count > max_size:
        granularity = C0
    max_size = max(granularity, max_size // granularity * granularity)
    k_block = balance_tile_size(geometry.input_channel_count, max_size, granularity)
    if (
        geometry.input_channel_count * geometry.tap_count <= SHORT_REDUCTION_LENGTH
        and input_packing != "k_blocked"
    ):
        return sorted({k_block, geometry.input_channel_count})
    # The partial sums of the k blocks are accumulated too: MAX_SUMMATION_LENGTH limits their count.
    return [
        max(
            k_block,
            round_up(ceil_div(geometry.input_channel_count, MAX_SUMMATION_LENGTH), granularity),
        )
    ]
