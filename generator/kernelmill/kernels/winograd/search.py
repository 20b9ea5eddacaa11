"""Generates the Winograd candidates: tiles and block sizes that are within tolerance."""

from collections.abc import Iterator
from itertools import islice, product
from math import lcm, prod

import numpy as np

from kernelmill.ir.program import Kernel
from kernelmill.ir.tensor import TensorType, balance_tile_size, ceil_div, round_up
from kernelmill.ir.view import InputOperand, OutputOperand, View
from kernelmill.kernels.common.geometry import CHANNEL_AXIS, ConvDimension, Geometry
from kernelmill.kernels.common.microkernel import (
    MAX_MR,
    RegisterTile,
    VectorizedAxis,
    select_lane_reduction_tiles,
    select_register_tiles,
)
from kernelmill.kernels.common.registry import Candidate
from kernelmill.kernels.common.weight_packing import pack_weights, pack_weights_by_input
from kernelmill.kernels.winograd.accuracy import AccuracyBound, WeightNorms
from kernelmill.kernels.winograd.gains import create_gains_kernel
from kernelmill.kernels.winograd.kernel import Winograd, count_tiles, select_channel_block
from kernelmill.kernels.winograd.locality import estimate_repair_cycles
from kernelmill.kernels.winograd.matrices import MAX_ALPHA, Transform, derive_transform
from kernelmill.kernels.winograd.one_axis.search import generate_winograd_1d_candidates
from kernelmill.kernels.winograd.weights import TransformWeights, WeightLayout, fits_stack
from kernelmill.targets.target import Target

MAX_POINT_COUNT = 1000
MAX_DILATION = 32  # along the width, where an M block contains all interleaved tiles
MIN_GROUP_CHANNEL_COUNT = 4
MAX_MERGED_INPUT_CHANNEL_COUNT = 16  # above it, merging phases saves too little
COMPARED_SHAPE_COUNT, KEPT_SHAPE_COUNT = 100, 4

Transforms = tuple[Transform, ...]


def generate_winograd_candidates(
    target: Target, geometry: Geometry, weight: View, relaxed_accuracy: bool, is_tuned: bool
) -> Iterator[Candidate]:
    if geometry.tap_count == 1 or (geometry.groups > 1 and not _supports_groups(geometry)):
        return
    if any(
        max(dimension.kernel_size, dimension.stride, dimension.upsample) > MAX_ALPHA
        for dimension in geometry.dimensions
    ):
        return
    if geometry.dimensions[2].dilation > MAX_DILATION:
        return
    bound = AccuracyBound(
        relaxed_accuracy, None if weight.buffer.data is None else _measure_norms(weight)
    )
    yield from generate_winograd_1d_candidates(target, geometry, weight, bound)
    shapes = _select_transforms(target, geometry, bound, is_tuned, merges_phases=False)
    if geometry.input_channel_count <= MAX_MERGED_INPUT_CHANNEL_COUNT and all(
        dimension.upsample == 1 for dimension in geometry.dimensions
    ):
        shapes += _select_transforms(target, geometry, bound, is_tuned, merges_phases=True)
    for transforms in shapes:
        tile_count = geometry.batch * prod(count_tiles(geometry.dimensions, transforms))
        max_mr = 14 if target.is_hosted else MAX_MR
        register_tiles = select_register_tiles(
            target, VectorizedAxis.OUTPUTS, tile_count, geometry.output_channel_count, 2, max_mr
        )
        if (
            target.is_hosted
            and geometry.groups == 1
            and geometry.input_channel_count > MAX_MERGED_INPUT_CHANNEL_COUNT
        ):
            register_tiles += select_lane_reduction_tiles(
                target, geometry.input_channel_count, geometry.output_channel_count
            )
        for tile in register_tiles:
            for is_exact in (False, True) if _has_unused_vectors(target, geometry) else (False,):
                for layout in _generate_weight_layouts(
                    geometry, weight, transforms, tile, bound, is_exact
                ):
                    yield from _generate_blockings(geometry, weight, layout, tile, bound, is_exact)


def _measure_norms(weight: View) -> WeightNorms:
    by_group = np.moveaxis(weight.get_constant_data(), -1, 0)
    return WeightNorms.from_weights(by_group.reshape(-1, weight.shape[1], prod(weight.shape[2:5])))


def _select_channel_blocks(target: Target, geometry: Geometry, is_exact: bool) -> list[int]:
    operands = (
        (geometry.x, geometry.input_channel_count),
        (geometry.y, geometry.output_channel_count),
    )
    return [select_channel_block(target, operand, count, is_exact) for operand, count in operands]


def _has_unused_vectors(target: Target, geometry: Geometry) -> bool:
    exact_blocks = _select_channel_blocks(target, geometry, is_exact=True)
    blocks_differ = exact_blocks != _select_channel_blocks(target, geometry, is_exact=False)
    return blocks_differ and target.is_hosted and target.vector_length > 1


def _supports_groups(geometry: Geometry) -> bool:
    return (
        min(geometry.input_channel_count, geometry.output_channel_count) >= MIN_GROUP_CHANNEL_COUNT
        and geometry.has_aligned_groups
    )


def _generate_axis_transforms(dimension: ConvDimension, merges_phases: bool) -> Iterator[Transform]:
    if dimension.dilation > 1 and (dimension.stride > 1 or dimension.upsample > 1):
        return
    max_output_size = (
        min(MAX_ALPHA, ceil_div(dimension.output_size, dimension.dilation))
        if dimension.kernel_size > 1
        else 1
    )
    for output_size in range(
        dimension.upsample, round_up(max_output_size, dimension.upsample) + 1, dimension.upsample
    ):
        choice = derive_transform(
            output_size,
            dimension.kernel_size,
            dimension.stride,
            dimension.upsample,
            dimension.padding_before,
            merges_phases,
        )
        if choice:
            yield choice


def _select_transforms(
    target: Target, geometry: Geometry, bound: AccuracyBound, is_tuned: bool, merges_phases: bool
) -> list[Transforms]:
    """Returns the best few tile shapes by a rough count of GEMM and transform operations."""
    input_channel_count = geometry.input_channel_count
    output_channel_count = round_up(geometry.output_channel_count, target.vector_length)

    def estimate_rough_cost(transforms: Transforms) -> float:
        tile_count = geometry.batch * prod(count_tiles(geometry.dimensions, transforms))
        point_count = prod(t.alpha for t in transforms)
        transform_cost = 3 + sum(t.alpha for t in transforms) / 4
        # With many points, an M block has few tiles, so the weights are reloaded more often.
        weight_cost = 4 + tile_count * point_count / 4000
        transformed_channel_count: float = input_channel_count + output_channel_count
        if merges_phases:
            phase_count = prod(t.phase_count for t in transforms)
            padded_input_count = round_up(input_channel_count, target.vector_length)
            transformed_channel_count = padded_input_count + output_channel_count / phase_count
        cost_per_point = tile_count * (
            input_channel_count * output_channel_count
            + 2 * transform_cost * transformed_channel_count
        )
        return point_count * (
            cost_per_point + weight_cost * input_channel_count * output_channel_count
        )

    # Scratch grows with the point count, and microcontrollers have little RAM.
    max_point_count = MAX_POINT_COUNT if target.is_hosted else 36
    min_k_block = min(input_channel_count, 32)
    axis_choices = (_generate_axis_transforms(d, merges_phases) for d in geometry.dimensions)
    choices = [
        transforms
        for transforms in product(*axis_choices)
        if prod(t.alpha for t in transforms) <= max_point_count
        and any(t.output_size > 1 for t in transforms)
        and merges_phases == any(t.phase_count > 1 for t in transforms)
        and fits_stack(target, transforms)
    ]

    def estimate_cost_with_repair(transforms: Transforms) -> float:
        """Adds the cost of the outputs that the locality guard recomputes."""
        term_count = min(input_channel_count, 64) * prod(t.phase_count for t in transforms)
        gain = bound.find_error_gain(
            bound.create_error_model(transforms, input_channel_count, term_count)
        )
        tile_shape = tuple(t.output_size for t in transforms)
        cycles = estimate_repair_cycles(target, geometry, tile_shape, gain)
        return (
            estimate_rough_cost(transforms)
            + cycles * target.vector_length * target.fmas_per_cycle / geometry.groups
        )

    accurate_choices = (
        t
        for t in sorted(choices, key=estimate_rough_cost)
        if bound.is_within_tolerance(t, input_channel_count, min_k_block)
    )
    compared_choices = list(islice(accurate_choices, COMPARED_SHAPE_COUNT))

    def keep_first_shapes(ranked_choices: list[Transforms]) -> list[Transforms]:
        """Transposed shapes cost the same, so keeps the one that is largest along the width."""
        distinct: dict[tuple[float, int], Transforms] = {}
        for transforms in ranked_choices:
            key = round(estimate_rough_cost(transforms)), prod(t.output_size for t in transforms)
            if key not in distinct and len(distinct) == KEPT_SHAPE_COUNT:
                break
            same_cost_shapes = distinct.get(key, transforms), transforms
            distinct[key] = max(same_cost_shapes, key=_get_reversed_tile_shape)
        return list(distinct.values())

    shapes = keep_first_shapes(sorted(compared_choices, key=estimate_cost_with_repair))
    if is_tuned:  # a record's shape stays a candidate, whatever its repair cost
        shapes += keep_first_shapes(compared_choices)
    return list(dict.fromkeys(shapes))


def _get_reversed_tile_shape(transforms: Transforms) -> list[int]:
    return [t.output_size for t in reversed(transforms)]


def _generate_weight_layouts(
    geometry: Geometry,
    weight: View,
    transforms: Transforms,
    tile: RegisterTile,
    bound: AccuracyBound,
    is_exact: bool,
) -> Iterator[WeightLayout]:
    target = tile.target
    input_channel_count = geometry.input_channel_count
    output_channel_count = geometry.output_channel_count
    input_block, output_block = _select_channel_blocks(target, geometry, is_exact)
    min_n_block = lcm(tile.channel_count, output_block)
    dtype = pack_weights(target, weight, tile.channel_count).packed.view.dtype

    def generate_layouts(
        k_block_limit: int, is_pretransformed: bool, n_blocks: set[int]
    ) -> Iterator[WeightLayout]:
        """Yields layouts with the largest K block that is within tolerance."""
        for max_k_block in (size for size in (128, 64, 32) if size <= k_block_limit):
            k_block = min(
                input_channel_count,
                balance_tile_size(input_channel_count, max_k_block, input_block),
            )
            if bound.is_within_tolerance(transforms, input_channel_count, k_block):
                for n_block in sorted(n_blocks):
                    panel_count = n_block // tile.channel_count
                    yield WeightLayout(
                        target,
                        transforms,
                        input_channel_count,
                        k_block,
                        is_pretransformed,
                        tile.channel_count,
                        panel_count,
                        dtype,
                    )
                return

    if not target.is_hosted:
        yield from generate_layouts(128, True, {min_n_block})
        return
    # The weights of a K block may use half of L1. The inputs need the rest.
    k_block_limit = max(32, target.l1_bytes // 2 // (4 * tile.channel_count))
    yield from generate_layouts(
        k_block_limit,
        True,
        {
            balance_tile_size(output_channel_count, 64, min_n_block),
            round_up(output_channel_count, min_n_block),
        },
    )
    if (
        input_channel_count >= 32
        and not tile.reduces_lanes
        and all(t.phase_count == 1 for t in transforms)
    ):
        yield from dict.fromkeys(
            [
                *generate_layouts(32, False, {min_n_block}),
                *generate_layouts(64, False, {min_n_block}),
            ]
        )


def _generate_blockings(
    geometry: Geometry,
    weight: View,
    layout: WeightLayout,
    tile: RegisterTile,
    bound: AccuracyBound,
    is_exact: bool,
) -> Iterator[Candidate]:
    target, n_block = layout.target, layout.panels_per_n_block * layout.panel_width
    packing = pack_weights(
        target, weight, layout.panel_width, round_up(geometry.output_channel_count, n_block)
    )
    x, y, dimensions = geometry.x, geometry.y, geometry.dimensions
    packed = InputOperand(packing.packed.view)
    tile_counts = count_tiles(dimensions, layout.transforms)
    tile_count = geometry.batch * prod(tile_counts)
    grain_size = lcm(tile.mr, dimensions[2].dilation)
    term_count = layout.k_block * layout.phase_count + layout.k_block_count - 1
    model = bound.create_error_model(layout.transforms, layout.input_channel_count, term_count)
    gains_kernel, error_gain = create_gains_kernel(packing, model), bound.find_error_gain(model)
    weight_kernels: list[Kernel] = [packing, gains_kernel]
    transformed = None
    if layout.is_pretransformed:
        transformed_layout, source = layout.adapt_to_tile(tile), packing
        if tile.reduces_lanes:
            weight_kernels.append(source := pack_weights_by_input(target, weight))
        shape = (
            geometry.groups * ceil_div(geometry.output_channel_count, n_block),
            transformed_layout.n_block_floats,
        )
        transformed = InputOperand(View.from_type(TensorType(shape), "transformed weights"))
        weight_operands = InputOperand(source.packed.view), OutputOperand(transformed.view)
        weight_kernels.append(
            TransformWeights(target, *weight_operands, transformed_layout, tile_count)
        )

    target_sizes = (
        ((12, 24, 48) if layout.is_pretransformed else (64, 144)) if target.is_hosted else (1,)
    )
    if tile.reduces_lanes:  # its weights are small, and need not be shared by many tiles
        target_sizes = tile.mr, 2 * tile.mr, 4 * tile.mr
    # An even number of blocks, so that two threads finish together.
    block_counts = {
        count + count % 2 * (count > 1)
        for count in (ceil_div(tile_count, size) for size in target_sizes)
    }
    m_blocks = {
        min(tile_count, round_up(ceil_div(tile_count, count), grain_size)) for count in block_counts
    }
    if y.view.batched and tile_count < max(target_sizes) // 2:
        # Several batch elements share each load of the weights.
        m_blocks = {round_up(max(target_sizes) // 2, grain_size)}
    span_lengths = list(_generate_span_lengths(geometry, layout, tile_counts[2], is_exact))
    for m_block in sorted(m_blocks):
        for width_tile_count in sorted({min(length, m_block) for length in span_lengths}):
            operands = (
                x,
                packed,
                y,
                dimensions,
                geometry.groups,
                InputOperand(gains_kernel.gains.view),
                transformed,
            )
            kernel = Winograd(
                target, *operands, layout, tile, m_block, width_tile_count, is_exact, error_gain
            )
            yield Candidate(kernel.schedule, (*weight_kernels, kernel))


def _generate_span_lengths(
    geometry: Geometry, layout: WeightLayout, tiles_per_row: int, is_exact: bool
) -> Iterator[int]:
    """Yields the longest span whose packed input fits in L1, and a longer span if packing
    transposes, has a prologue or covers several planes."""
    target, dilation = layout.target, geometry.dimensions[2].dilation
    d, h, w = layout.transforms
    channel_block, _ = _select_channel_blocks(target, geometry, is_exact)
    bytes_per_tile = 4 * channel_block * h.alpha * w.input_step * min(d.alpha, 3)
    max_length = max(1, target.l1_bytes * 3 // 4 // (bytes_per_tile * dilation))
    yield balance_tile_size(tiles_per_row // dilation, max_length) * dilation
    is_channels_first = any(
        operand.view.inner_axis != CHANNEL_AXIS for operand in (geometry.x, geometry.y)
    )
    if target.is_hosted and (is_channels_first or geometry.x.is_fused or d.alpha > 1):
        yield (
            balance_tile_size(
                tiles_per_row // dilation, max(max_length, 96 // (w.input_step * dilation))
            )
            * dilation
        )
