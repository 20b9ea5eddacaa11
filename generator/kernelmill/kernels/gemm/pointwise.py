"""A 1x1 convolution of a channels-first image, as a GEMM with a packed input panel.

A pixel tile is as wide as the register tile, and may span several image rows. All its input
channels are packed into the input panel, which stays in cache for every panel of weights.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from kernelmill.ir.tensor import ceil_div
from kernelmill.ir.view import AccessPattern, InputOperand, View
from kernelmill.kernels.common.cost import (
    CostEstimate,
    estimate_imbalance_cycles,
    estimate_operand_cycles,
)
from kernelmill.kernels.common.geometry import WIDTH_AXIS, ConvDimension, Geometry, WindowKernel
from kernelmill.kernels.common.microkernel import (
    Microkernel,
    ReductionLoop,
    RegisterTile,
    VectorizedAxis,
    get_unroll_factor,
    select_register_tiles,
)
from kernelmill.kernels.common.prefetch import CACHE_LINE_BYTES, has_cache_line_vectors
from kernelmill.kernels.common.registry import Candidate
from kernelmill.kernels.common.row_packing import count_merged_axes
from kernelmill.kernels.common.weight_packing import pack_weights
from kernelmill.kernels.gemm.direct.kernel import MAX_INLINE_EPILOGUE
from kernelmill.kernels.gemm.pointwise_lowering import PointwiseLowering
from kernelmill.targets.target import Target
from kernelmill.tuning.schedule import Schedule

MAX_INPUT_CHANNEL_COUNT = 1024  # a larger input panel would not fit in L2 with the weights
SEGMENT_CYCLES = 0.3  # per lane: loads and stores of a row segment cross cache lines
NARROW_VECTOR_FACTOR = 0.9  # measured against `direct`; narrow vectors cross fewer lines


@dataclass(frozen=True)
class PointwiseGemm(WindowKernel):
    """A task computes one pixel tile of one group."""

    template = "gemm/pointwise.c.j2"
    # The arithmetic of one pixel tile may be too short to hide the memory latency.
    prefetch_distance_bytes = 4 * CACHE_LINE_BYTES
    tile: RegisterTile

    @property
    def schedule(self) -> Schedule:
        return Schedule("pointwise_gemm", {"register_tile": self.tile.shape})

    @property
    def pixel_count(self) -> int:
        return prod(dimension.output_size for dimension in self.dimensions)

    @property
    def pixel_tile_count(self) -> int:
        return ceil_div(self.pixel_count, self.tile.pixel_count)

    @property
    def panel_count(self) -> int:
        return ceil_div(self.geometry.output_channel_count, self.tile.channel_count)

    @property
    def has_contiguous_input(self) -> bool:
        """If a pixel tile's inputs are contiguous, the first panel's loads also pack them."""
        return self.dimensions[2] == ConvDimension(self.pixel_count)

    @property
    def channel_stride(self) -> int:
        """Between the channels of the input panel. Row segments are packed in full vectors."""
        return self.tile.pixel_count + self.target.vector_length * (not self.has_contiguous_input)

    @property
    def scratch_floats(self) -> int:
        return self.geometry.input_channel_count * self.channel_stride

    def create_microkernel(self, pixel_count: int) -> Microkernel:
        """The micro-kernel for a pixel tile of `pixel_count` pixels."""
        tile = replace(self.tile, mr=ceil_div(pixel_count, self.target.vector_length))
        unroll_factor = get_unroll_factor(self.target, self.geometry.input_channel_count)
        outer = ReductionLoop(
            self.geometry.input_channel_count // unroll_factor,
            unroll_factor * self.channel_stride,
            unroll_factor * tile.nr,
        )
        inner = ReductionLoop(unroll_factor, self.channel_stride, tile.nr)
        return Microkernel(tile, (outer, inner), 1, (0, 0))

    @property
    def uses_prefetch(self) -> bool:
        """Each channel is a separate stream, which is more than the hardware prefetcher tracks."""
        return 2 * self.nbytes > self.target.l2_bytes

    @cached_property
    def lowering(self) -> PointwiseLowering:
        return PointwiseLowering(self)

    @cached_property
    def cycles(self) -> float:
        target, geometry, vector_length = self.target, self.geometry, self.target.vector_length
        image_count = geometry.batch * self.groups
        full_tile_count, tail_size = divmod(self.pixel_count, self.tile.pixel_count)
        panel_cycles = (
            full_tile_count * self.create_microkernel(self.tile.pixel_count).estimate_cycles()
        )
        panel_cycles += self.create_microkernel(tail_size).estimate_cycles() if tail_size else 0
        task_count = image_count * self.pixel_tile_count

        estimate = CostEstimate(target)
        estimate.add_arithmetic(
            image_count * self.panel_count * panel_cycles, task_count * self.panel_count
        )
        store_cycles = (
            estimate_operand_cycles(target, self.y, WIDTH_AXIS) - 3 / target.loads_per_cycle
        )
        estimate.add_moves(self.y.view.size / vector_length * store_cycles + 40 * task_count)
        row_count = prod(dimension.output_size for dimension in self.dimensions[:2])
        vector_count = row_count * ceil_div(self.dimensions[2].output_size, vector_length)
        load_cycles = self.dimensions[2].stride * estimate_operand_cycles(
            target, self.x, WIDTH_AXIS
        )
        if self.has_contiguous_input:
            load_cycles -= 3 / target.loads_per_cycle
        else:
            vector_count += self.pixel_tile_count
            load_cycles += SEGMENT_CYCLES * vector_length
        estimate.add_moves(image_count * geometry.input_channel_count * vector_count * load_cycles)

        packed_bytes = 4 * self.scratch_floats
        weight_bytes = 4 * geometry.input_channel_count * self.panel_count * self.tile.nr
        # Both panels are read sequentially, which takes about half the time.
        estimate.add_memory_traffic(
            task_count * self.panel_count * packed_bytes / 2, packed_bytes, is_prefetched=True
        )
        estimate.add_memory_traffic(
            task_count * weight_bytes / 2,
            self.groups * weight_bytes + packed_bytes,
            is_prefetched=True,
        )
        estimate.add_memory_traffic(
            self.x.view.nbytes, 2 * self.nbytes, is_prefetched=self.has_contiguous_input
        )
        estimate.add_memory_traffic(self.y.view.nbytes, 2 * self.nbytes, is_prefetched=True)
        total_cycles = estimate.cycles * (
            1 if has_cache_line_vectors(target) else NARROW_VECTOR_FACTOR
        )
        return total_cycles + estimate_imbalance_cycles(target, total_cycles, task_count)


def generate_pointwise_candidates(
    target: Target, geometry: Geometry, weight: View
) -> Iterator[Candidate]:
    geometry = geometry.flatten_axes()
    x, y, dimensions = geometry.x, geometry.y, geometry.dimensions
    is_pointwise = geometry.tap_count == 1 and not geometry.is_padded and dimensions[2].stride <= 2
    if (
        not is_pointwise
        or not _is_channels_first(geometry)
        or not 1 < geometry.input_channel_count <= MAX_INPUT_CHANNEL_COUNT
    ):
        return
    if not target.l2_bytes or target.vector_length == 1 or y.expr.size > MAX_INLINE_EPILOGUE:
        return
    pixel_count = prod(dimension.output_size for dimension in dimensions)
    for tile in select_register_tiles(
        target, VectorizedAxis.WIDTH, pixel_count, geometry.output_channel_count, max_count=3
    ):
        packing = pack_weights(target, weight, tile.channel_count, keep_16_bit=False)
        kernel = PointwiseGemm(
            target, x, InputOperand(packing.packed.view), y, dimensions, geometry.groups, tile
        )
        yield Candidate(kernel.schedule, (packing, kernel))


def _is_channels_first(geometry: Geometry) -> bool:
    """Whether the rows are contiguous, and each output channel is one contiguous span."""
    x, y = geometry.x, geometry.y
    has_contiguous_rows = all(
        operand.view.get_access_pattern(WIDTH_AXIS) is AccessPattern.CONTIGUOUS
        and operand.view.shape[WIDTH_AXIS] > 1
        for operand in (x, y)
    )
    has_contiguous_planes = count_merged_axes(y, y.view.shape[2:]) == 2
    return (
        has_contiguous_rows
        and has_contiguous_planes
        and not any(view.block_stride for view in x.views + y.views)
    )
