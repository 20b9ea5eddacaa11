"""1-D Winograd for few input channels, with the packed input vectorized along the width.

Each register tile runs the GEMMs of all points and then the output transform. Its accumulators stay
in L1, and its stores overlap with the next tile's arithmetic.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import prod

from kernelmill.ir.tensor import C0, Shape, ceil_div, round_up
from kernelmill.ir.view import get_row_major_strides
from kernelmill.kernels.common.geometry import CHANNEL_AXIS, WIDTH_AXIS
from kernelmill.kernels.common.microkernel import Microkernel, ReductionLoop
from kernelmill.kernels.common.prefetch import (
    CACHE_LINE_BYTES,
    PrefetchSchedule,
    get_footprint_bytes,
)
from kernelmill.kernels.common.row_packing import RowPacker, allocate_scratch
from kernelmill.kernels.winograd.one_axis import cost
from kernelmill.kernels.winograd.one_axis.kernel import Winograd1d
from kernelmill.kernels.winograd.one_axis.lowering import FewInputsLowering


@dataclass(frozen=True)
class Winograd1dFewInputs(Winograd1d):
    """An N block of its weights is one panel, which may be wider than a register tile."""

    template = "winograd/one_axis/few_inputs.c.j2"

    @property
    def vectorized_axis(self) -> int:
        """The axis along which the outputs are vectorized."""
        return WIDTH_AXIS if self.tile.broadcasts_weights else CHANNEL_AXIS

    @property
    def is_deinterleaved(self) -> bool:
        """Whether a transformed row stores its even pixels before its odd pixels, so that a stride
        of 2 needs no shuffles in the micro-kernel."""
        return self.tile.broadcasts_weights and self.dimensions[2].stride == 2

    @cached_property
    def packed_input_shape(self) -> Shape:
        """(planes, rows, pixels) of one channel, in both the packed and the transformed input."""
        depth, _, width = self.dimensions
        pixel_count = round_up(
            width.get_input_extent(self.spatial_tile[2]),
            self.target.vector_length * (1 + self.is_deinterleaved),
        )
        return (
            depth.get_input_extent(self.spatial_tile[0]),
            self.height_transform.input_size,
            pixel_count,
        )

    @cached_property
    def input_packer(self) -> RowPacker:
        # Packing may overrun the last row.
        channel_stride = prod(self.packed_input_shape) + self.target.vector_length
        return RowPacker(
            self.target,
            self.x,
            self.geometry.input_channel_count,
            channel_stride,
            1,
            is_channels_first=True,
        )

    @property
    def row_stride(self) -> int:
        return self.packed_input_shape[2]

    @property
    def accumulator_stride(self) -> int:
        return self.tile.pixel_count * self.tile.channel_count

    @cached_property
    def scratch_offsets(self) -> dict[str, int]:
        channel_stride = self.input_packer.channel_stride
        channel_count = self.geometry.input_channel_count
        return allocate_scratch(
            self.target,
            queue=self.prefetch_schedule.scratch_floats if self.prefetch_schedule else 0,
            packed_input=channel_stride
            * round_up(
                channel_count, self.target.vector_length if self.input_packer.is_transposed else 1
            ),
            transformed_input=channel_stride * channel_count,
            accumulators=self.accumulator_stride * self.height_transform.alpha,
        )

    @cached_property
    def microkernel(self) -> Microkernel:
        """Computes one point."""
        vector_length = self.target.vector_length
        tile = self.tile
        depth, _, width = self.dimensions
        weight_plane_stride, _, weight_tap_stride = self.weight_layout.matrix_strides
        channel_loop = ReductionLoop(
            self.geometry.input_channel_count,
            self.input_packer.channel_stride,
            self.weight_layout.panel_width,
        )
        depth_loop = ReductionLoop(
            depth.kernel_size,
            get_row_major_strides(self.packed_input_shape)[0],
            weight_plane_stride,
        )
        width_loop = ReductionLoop(
            width.kernel_size,
            1,
            weight_tap_stride,
            odd_offset=self.row_stride // 2 * self.is_deinterleaved,
        )
        stride = 1 if self.is_deinterleaved else width.stride
        return Microkernel(
            tile,
            (channel_loop, *(loop for loop in (depth_loop, width_loop) if loop.trip_count > 1)),
            tile.pixels_per_m * stride,
            (tile.nr * vector_length, vector_length),
            pixel_step=stride if tile.broadcasts_weights else 1,
            prefetch_schedule=self.prefetch_schedule,
            reload_inputs=True,
            is_inlined=True,
        )

    @cached_property
    def prefetch_schedule(self) -> PrefetchSchedule | None:
        """Prefetches the next task's new input rows."""
        plane_count, _, pixel_count = self.packed_input_shape
        rows = [
            (region, plane_count * self.height_transform.input_step, pixel_count)
            for region in self.prefetch_regions
        ]
        tile_count = (
            self.spatial_tile[0]
            * ceil_div(self.spatial_tile[2], self.tile.pixel_count)
            * self.n_tile_count
        )
        return PrefetchSchedule.from_regions(
            rows, tile_count * self.height_transform.alpha, trip_count=1
        )

    @property
    def output_prefetch_indices(self) -> list[tuple[int, int]]:
        """The (channel, pixel) of each cache line that one output row of a register tile writes.
        Empty if the output fits in L2."""
        view, tile = self.y.view, self.tile
        if not 0 < self.target.l2_bytes < get_footprint_bytes(view):
            return []
        line_element_count = CACHE_LINE_BYTES // view.dtype.size
        channel_step, pixel_step = (
            (1, line_element_count) if tile.broadcasts_weights else (min(line_element_count, C0), 1)
        )
        return [
            *product(
                range(0, tile.channel_count, channel_step), range(0, tile.pixel_count, pixel_step)
            )
        ]

    @cached_property
    def lowering(self) -> FewInputsLowering:
        return FewInputsLowering(self)

    @cached_property
    def cycles(self) -> float:
        return cost.estimate_few_inputs_cycles(self) + self.guard.estimate_cycles(self.error_gain)
