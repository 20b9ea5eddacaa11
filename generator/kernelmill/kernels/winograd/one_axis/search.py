"""Generates the 1-D Winograd candidates: register tiles and spatial tiles."""

from collections.abc import Iterator
from itertools import product
from math import prod

from kernelmill.ir.tensor import C0, TensorType, balance_tile_size, round_up
from kernelmill.ir.view import AccessPattern, InputOperand, OutputOperand, View
from kernelmill.kernels.common.geometry import CHANNEL_AXIS, WIDTH_AXIS, ConvDimension, Geometry
from kernelmill.kernels.common.microkernel import (
    MAX_SUMMATION_LENGTH,
    RegisterTile,
    VectorizedAxis,
    select_lane_reduction_tiles,
    select_register_tiles,
)
from kernelmill.kernels.common.registry import Candidate
from kernelmill.kernels.common.weight_packing import (
    PackWeights,
    pack_weights,
    pack_weights_by_input,
)
from kernelmill.kernels.winograd.accuracy import AccuracyBound
from kernelmill.kernels.winograd.gains import MeasureGains, create_gains_kernel
from kernelmill.kernels.winograd.matrices import Transform, derive_transform
from kernelmill.kernels.winograd.one_axis.few_inputs import Winograd1dFewInputs
from kernelmill.kernels.winograd.one_axis.few_outputs import Winograd1dFewOutputs
from kernelmill.kernels.winograd.weights import TransformWeights, WeightLayout, fits_stack
from kernelmill.targets.target import Target

MAX_INPUT_CHANNEL_COUNT, MAX_OUTPUT_CHANNEL_COUNT = 8, 16  # for few inputs, few outputs
MAX_TILE_DEPTH, MAX_TILE_WIDTH = 4, 128  # of a task with few input channels
MAX_EPILOGUE_SIZE = 200  # expression size times the number of inlined copies
MAX_PROLOGUE_SIZE = 16

Transforms = tuple[Transform, ...]


def generate_winograd_1d_candidates(
    target: Target, geometry: Geometry, weight: View, bound: AccuracyBound
) -> Iterator[Candidate]:
    depth, height, width = dimensions = geometry.dimensions
    if not target.is_hosted or target.vector_length == 1 or geometry.groups > 1:
        return
    if any(
        dimension.dilation > 1
        or dimension.upsample > 1
        or dimension.stride > min(dimension.kernel_size, 2)
        for dimension in dimensions
    ):
        return
    tile_heights = {balance_tile_size(height.output_size, size) for size in (2, 4, 6)} - {1}
    for tile_height in sorted(tile_heights) if height.kernel_size > height.stride else ():
        height_transform = derive_transform(tile_height, height.kernel_size, height.stride, 1, 0)
        if not height_transform:
            continue
        transforms = (
            _create_identity_transform(depth),
            height_transform,
            _create_identity_transform(width),
        )
        if not fits_stack(target, transforms):
            continue
        if geometry.input_channel_count <= MAX_INPUT_CHANNEL_COUNT and bound.is_within_tolerance(
            transforms, *[geometry.input_channel_count] * 2
        ):
            yield from _generate_few_inputs_candidates(target, geometry, weight, transforms, bound)
        has_few_outputs = geometry.output_channel_count <= MAX_OUTPUT_CHANNEL_COUNT and all(
            dimension.stride == 1 for dimension in dimensions
        )
        if has_few_outputs and geometry.x.expr.size <= MAX_PROLOGUE_SIZE:
            yield from _generate_few_outputs_candidates(target, geometry, weight, transforms, bound)


def _create_identity_transform(dimension: ConvDimension) -> Transform:
    """For an axis that is convolved directly. The micro-kernel applies its stride."""
    identity = derive_transform(1, dimension.kernel_size, 1, 1, 0, merges_phases=True)
    assert identity
    return identity


def _generate_few_inputs_candidates(
    target: Target, geometry: Geometry, weight: View, transforms: Transforms, bound: AccuracyBound
) -> Iterator[Candidate]:
    (depth, _, width), tile_height = geometry.dimensions, transforms[1].output_size
    for tile in _select_output_tiles(target, geometry):
        tile_width = min(
            balance_tile_size(width.output_size, MAX_TILE_WIDTH, tile.pixel_count),
            width.output_size,
        )
        # The last register tile of a row overlaps the previous one, so it must fit in the row.
        has_full_tiles = (width.output_size % tile_width or tile_width) >= tile.pixel_count
        if has_full_tiles and geometry.y.expr.size * tile_height * tile.nr <= MAX_EPILOGUE_SIZE:
            packing = pack_weights(target, weight, max(tile.channel_count, target.vector_length))
            transform_kernel = _create_weight_transform(packing, transforms, panels_per_n_block=1)
            spatial_tile = (
                balance_tile_size(depth.output_size, MAX_TILE_DEPTH),
                tile_height,
                tile_width,
            )
            term_count = geometry.input_channel_count * depth.kernel_size * width.kernel_size
            model = bound.create_error_model(transforms, geometry.input_channel_count, term_count)
            gains_kernel, gain = create_gains_kernel(packing, model), bound.find_error_gain(model)
            kernel = Winograd1dFewInputs(
                *_get_kernel_arguments(geometry, gains_kernel, transform_kernel),
                tile,
                spatial_tile,
                gain,
            )
            yield Candidate(kernel.schedule, (packing, gains_kernel, transform_kernel, kernel))


def _generate_few_outputs_candidates(
    target: Target, geometry: Geometry, weight: View, transforms: Transforms, bound: AccuracyBound
) -> Iterator[Candidate]:
    input_channel_count, (depth, _, width) = geometry.input_channel_count, geometry.dimensions
    for tile in _select_input_tiles(target, geometry):
        panel_width = round_up(
            round_up(geometry.output_channel_count, tile.channel_count), target.vector_length
        )
        packings = [pack_weights(target, weight, panel_width, keep_16_bit=False)]
        grain_size, sizes = 1, product([512], (4, 8, 16))
        if tile.reduces_lanes:
            packings.append(pack_weights_by_input(target, weight))
            grain_size = C0 if input_channel_count % C0 == 0 else tile.kr
            sizes = product((16, 32), (64, 128))
        transform_kernel = _create_weight_transform(
            packings[-1], transforms, prod(packings[-1].packed.view.shape[:2])
        )
        blockings = {
            (
                balance_tile_size(width.output_size, tile_width, tile.pixel_count),
                _find_largest_divisor(input_channel_count, limit, grain_size),
            )
            for tile_width, limit in sizes
        }
        for tile_width, k_block in sorted(blockings):
            spatial_tile = 1, transforms[1].output_size, min(tile_width, width.output_size)
            term_count = (
                k_block // tile.kr * width.kernel_size
                + input_channel_count // k_block * depth.kernel_size
            )
            model = bound.create_error_model(transforms, input_channel_count, term_count)
            gains_kernel = create_gains_kernel(packings[0], model)
            gain = bound.find_error_gain(model)
            kernel = Winograd1dFewOutputs(
                *_get_kernel_arguments(geometry, gains_kernel, transform_kernel),
                tile,
                spatial_tile,
                gain,
                k_block,
            )
            is_summation_short = depth.kernel_size * kernel.k_block_count <= MAX_SUMMATION_LENGTH
            if is_summation_short and bound.is_within_tolerance(
                transforms, input_channel_count, k_block // tile.kr
            ):
                yield Candidate(
                    kernel.schedule, (*packings, gains_kernel, transform_kernel, kernel)
                )


def _find_largest_divisor(total: int, limit: int, grain_size: int) -> int:
    return max(
        n for n in range(grain_size, max(limit, grain_size) + 1, grain_size) if total % n == 0
    )


def _create_weight_transform(
    packing: PackWeights, transforms: Transforms, panels_per_n_block: int
) -> TransformWeights:
    target, packed = packing.target, packing.packed.view
    input_channel_count = prod(packing.reduction_shape) // prod(t.kernel_size for t in transforms)
    layout = WeightLayout(
        target,
        transforms,
        input_channel_count,
        input_channel_count,
        True,
        packing.panel_width,
        panels_per_n_block,
        packed.dtype,
    )
    shape = prod(packed.shape[:2]) // panels_per_n_block, layout.n_block_floats
    transformed = View.from_type(TensorType(shape), "transformed weights")
    return TransformWeights(
        target, InputOperand(packed), OutputOperand(transformed), layout, tile_count=0
    )


def _get_kernel_arguments(
    geometry: Geometry, gains_kernel: MeasureGains, transform_kernel: TransformWeights
) -> tuple[
    Target,
    InputOperand,
    InputOperand,
    OutputOperand,
    tuple[ConvDimension, ...],
    int,
    InputOperand,
    InputOperand,
    WeightLayout,
]:
    common = (
        transform_kernel.target,
        geometry.x,
        gains_kernel.weights,
        geometry.y,
        geometry.dimensions,
        1,
    )
    return (
        *common,
        InputOperand(gains_kernel.gains.view),
        InputOperand(transform_kernel.transformed_weights.view),
        transform_kernel.weight_layout,
    )


def _is_channels_first(view: View) -> bool:
    return view.get_access_pattern(WIDTH_AXIS) is AccessPattern.CONTIGUOUS and not view.block_stride


def _select_output_tiles(target: Target, geometry: Geometry) -> list[RegisterTile]:
    """Returns tiles vectorized along the output's contiguous axis. The channels of a tile that is
    vectorized along the width lie in one panel."""
    view = geometry.y.view
    if (
        view.inner_axis == CHANNEL_AXIS
        and view.get_access_pattern(CHANNEL_AXIS) is AccessPattern.CONTIGUOUS
    ):
        return select_register_tiles(
            target,
            VectorizedAxis.OUTPUTS,
            geometry.dimensions[2].output_size,
            geometry.output_channel_count,
            3,
            14,
        )
    tiles = (
        RegisterTile(target, VectorizedAxis.WIDTH, *shape)
        for shape in product((2, 3, 4, 6), (2, 4, 8))
    )
    fitting_tiles = [
        t for t in tiles if target.register_count // 2 < t.register_count <= target.register_count
    ]
    return [
        tile
        for tile in fitting_tiles
        if target.vector_length % tile.channel_count == 0 and _is_channels_first(view)
    ]


def _select_input_tiles(target: Target, geometry: Geometry) -> list[RegisterTile]:
    """Returns tiles vectorized along the input's contiguous axis."""
    view = geometry.x.view
    if (
        view.inner_axis == CHANNEL_AXIS
        and view.get_access_pattern(CHANNEL_AXIS) is AccessPattern.CONTIGUOUS
    ):
        return select_lane_reduction_tiles(
            target, geometry.input_channel_count, geometry.output_channel_count
        )
    width = geometry.dimensions[2].output_size
    return (
        select_register_tiles(target, VectorizedAxis.WIDTH, width, geometry.output_channel_count, 2)
        if _is_channels_first(view)
        else []
    )
