"""The cost models of the 1-D Winograd kernels."""

from typing import TYPE_CHECKING

from kernelmill.ir.tensor import ceil_div
from kernelmill.kernels.common.cost import (
    CostEstimate,
    estimate_imbalance_cycles,
    estimate_operand_cycles,
)
from kernelmill.kernels.common.prefetch import get_footprint_bytes

if TYPE_CHECKING:
    from kernelmill.kernels.winograd.one_axis.few_inputs import Winograd1dFewInputs
    from kernelmill.kernels.winograd.one_axis.few_outputs import Winograd1dFewOutputs
    from kernelmill.kernels.winograd.one_axis.kernel import Winograd1d

# Measured with few input channels: for the short reduction, for each plane and row that a tile
# writes to memory, and for a tile that leaves no register to the output transform.
SHORT_REDUCTION_PENALTY = 1.05
PENALTY_PER_PLANE = 0.08
PENALTY_PER_ROW = 0.045
REGISTER_PRESSURE_PENALTY = 0.05


def estimate_few_inputs_cycles(kernel: "Winograd1dFewInputs") -> float:
    target = kernel.target
    tile = kernel.tile
    input_transform, output_transform = kernel.axis_transforms
    plane_count, _, pixel_count = kernel.packed_input_shape
    store_cycles = (
        kernel.spatial_tile[1]
        * estimate_operand_cycles(target, kernel.y, kernel.vectorized_axis)
        / 2
    )
    transform_cycles = (
        kernel.geometry.input_channel_count
        * pixel_count
        / target.vector_length
        * input_transform.estimate_cycles(target)
    )

    estimate = CostEstimate(target)
    estimate.add_arithmetic(
        _count_register_tiles(kernel)
        * kernel.height_transform.alpha
        * kernel.microkernel.estimate_cycles(),
        kernel.task_count,
    )
    estimate.add_moves(
        _count_register_tiles(kernel)
        * tile.mr
        * tile.nr
        * (output_transform.estimate_cycles(target) + store_cycles)
    )
    estimate.add_moves(
        kernel.task_count
        * plane_count
        * (
            kernel.height_transform.input_step * kernel.input_packer.estimate_cycles(pixel_count)
            + transform_cycles
        )
    )
    # The packed input and the transformed input are each written once and read once.
    estimate.add_memory_traffic(
        kernel.task_count * 2 * 4 * kernel.scratch_offsets["end"], 4 * kernel.scratch_offsets["end"]
    )
    estimate.add_memory_traffic(
        get_footprint_bytes(kernel.y.view),
        2 * get_footprint_bytes(kernel.y.view),
        is_prefetched=True,
    )
    kernel.input_packer.add_memory_traffic(
        estimate,
        pixel_count,
        plane_count / (kernel.spatial_tile[0] * kernel.dimensions[0].stride),
        is_prefetched=bool(kernel.prefetch_regions),
    )
    factor = SHORT_REDUCTION_PENALTY + REGISTER_PRESSURE_PENALTY * (
        tile.register_count == target.register_count
    )
    if kernel.output_prefetch_indices:
        is_channels_first = tile.broadcasts_weights
        factor += (
            PENALTY_PER_PLANE * (tile.nr - 3)
            if is_channels_first
            else PENALTY_PER_ROW * (kernel.spatial_tile[1] - 4)
        )
    total_cycles = estimate.cycles * factor
    return total_cycles + estimate_imbalance_cycles(target, total_cycles, kernel.task_count)


def estimate_few_outputs_cycles(kernel: "Winograd1dFewOutputs") -> float:
    target = kernel.target
    input_transform, output_transform = kernel.axis_transforms
    alpha = kernel.height_transform.alpha
    plane_count = kernel.dimensions[0].kernel_size * (
        1 - kernel.dimensions[0].get_padding_fraction(kernel.x.view.shape[2])
    )
    iteration_count = kernel.k_block_count * plane_count
    vector_count = kernel.k_block * kernel.input_width / target.vector_length
    packer, input_width = kernel.input_packer, kernel.input_width
    input_cycles = vector_count * input_transform.estimate_cycles(target)
    input_cycles += alpha * packer.estimate_cycles(input_width, fuses_packing=True)
    # Tasks at the top and bottom borders pack their rows first.
    border_fraction = min(2 / kernel.spatial_tile_counts[1], 1)
    input_cycles += alpha * packer.estimate_cycles(input_width) * border_fraction
    output_cycles = (
        kernel.accumulator_floats
        / target.vector_length
        * (output_transform.estimate_cycles(target) + alpha)
    )

    estimate = CostEstimate(target)
    call_count = kernel.task_count * iteration_count * alpha * kernel.n_tile_count
    estimate.add_arithmetic(
        _count_register_tiles(kernel)
        * iteration_count
        * alpha
        * kernel.microkernel.estimate_cycles(),
        call_count,
    )
    estimate.add_moves(
        kernel.task_count
        * (
            iteration_count * input_cycles
            + output_cycles
            + kernel.spatial_tile[1]
            * kernel.output_unpacker.estimate_cycles(kernel.spatial_tile[2])
        )
    )
    input_bytes = 4 * alpha * kernel.row_stride
    accumulator_bytes = 4 * alpha * kernel.accumulator_stride
    estimate.add_memory_traffic(
        kernel.task_count * iteration_count * (2 * input_bytes + accumulator_bytes),
        input_bytes + accumulator_bytes,
    )
    kernel.input_packer.add_memory_traffic(
        estimate,
        kernel.input_width,
        plane_count * alpha / kernel.spatial_tile[1],
        is_prefetched=bool(kernel.prefetch_regions),
    )
    kernel.output_unpacker.add_memory_traffic(
        estimate, kernel.spatial_tile[2], 1, is_prefetched=False
    )
    return estimate.cycles + estimate_imbalance_cycles(target, estimate.cycles, kernel.task_count)


def _count_register_tiles(kernel: "Winograd1d") -> int:
    tile_width, pixel_count = kernel.spatial_tile[2], kernel.tile.pixel_count
    full_tile_count, tail_width = divmod(kernel.dimensions[2].output_size, tile_width)
    tiles_per_row = full_tile_count * ceil_div(tile_width, pixel_count)
    tiles_per_row += ceil_div(tail_width, pixel_count)
    return (
        kernel.geometry.batch
        * kernel.dimensions[0].output_size
        * kernel.spatial_tile_counts[1]
        * tiles_per_row
        * kernel.n_tile_count
    )
