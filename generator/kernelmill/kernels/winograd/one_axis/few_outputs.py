"""1-D Winograd for few output channels.

Each input contributes to so few accumulators that a transform along a second axis would cost more
than it saves. The input is vectorized along its contiguous axis and transformed as it is loaded,
one K block of one plane at a time, so that the transformed rows stay in L1.
"""

from dataclasses import dataclass
from functools import cached_property

from kernelmill.ir.tensor import ceil_div, round_up
from kernelmill.kernels.common.microkernel import Microkernel, ReductionLoop
from kernelmill.kernels.common.prefetch import PrefetchSchedule
from kernelmill.kernels.common.row_packing import RowPacker, allocate_scratch
from kernelmill.kernels.winograd.axis_transform import pad_leading_dimension
from kernelmill.kernels.winograd.one_axis import cost
from kernelmill.kernels.winograd.one_axis.kernel import Winograd1d
from kernelmill.kernels.winograd.one_axis.lowering import FewOutputsLowering
from kernelmill.tuning.schedule import Schedule


@dataclass(frozen=True)
class Winograd1dFewOutputs(Winograd1d):
    """Its weights are a single N block."""

    template = "winograd/one_axis/few_outputs.c.j2"
    k_block: int

    @property
    def schedule(self) -> Schedule:
        return super().schedule.with_parameters(k_block=self.k_block)

    @property
    def k_block_count(self) -> int:
        return self.geometry.input_channel_count // self.k_block

    @property
    def padded_width(self) -> int:
        """The output width of a task, rounded up to whole register tiles."""
        return round_up(self.spatial_tile[2], self.tile.pixel_count)

    @property
    def input_width(self) -> int:
        return self.dimensions[2].get_input_extent(self.padded_width)

    @cached_property
    def input_packer(self) -> RowPacker:
        if self.tile.broadcasts_weights:  # packing may overrun a row
            channel_stride = round_up(
                self.input_width + self.target.vector_length - 1, self.target.vector_length
            )
            return RowPacker(
                self.target, self.x, self.k_block, channel_stride, 1, is_channels_first=True
            )
        return RowPacker(
            self.target,
            self.x,
            self.k_block,
            1,
            pad_leading_dimension(self.target, self.k_block),
            False,
        )

    @cached_property
    def output_unpacker(self) -> RowPacker:
        is_channels_first = self.tile.broadcasts_weights
        channel_count = self.geometry.output_channel_count
        strides = (self.padded_width, 1) if is_channels_first else (1, self.target.vector_length)
        return RowPacker(self.target, self.y, channel_count, *strides, is_channels_first)

    @property
    def row_stride(self) -> int:
        packer = self.input_packer
        row_floats = max(
            self.k_block * packer.channel_stride, self.input_width * packer.pixel_stride
        )
        return pad_leading_dimension(self.target, row_floats)

    @property
    def accumulator_floats(self) -> int:
        return self.padded_width * self.n_tile_count * self.tile.channel_count

    @property
    def accumulator_stride(self) -> int:
        return pad_leading_dimension(self.target, self.accumulator_floats)

    @cached_property
    def scratch_offsets(self) -> dict[str, int]:
        vector_length = self.target.vector_length
        return allocate_scratch(
            self.target,
            queue=self.prefetch_schedule.scratch_floats if self.prefetch_schedule else 0,
            transformed_input=self.row_stride * self.height_transform.input_size,
            # A transposing unpacker reads whole transpose tiles.
            accumulators=self.accumulator_stride * self.height_transform.alpha
            + vector_length * max(vector_length, self.padded_width),
        )

    @property
    def weight_k_stride(self) -> int:
        """The stride of the transformed weights per `kr` input channels."""
        return (
            self.weight_layout.panel_stride
            if self.tile.reduces_lanes
            else self.weight_layout.panel_width
        )

    @cached_property
    def microkernel(self) -> Microkernel:
        """Computes one point."""
        tile, packer, unpacker = self.tile, self.input_packer, self.output_unpacker
        channel_loop = ReductionLoop(
            self.k_block // tile.kr, tile.kr * packer.channel_stride, self.weight_k_stride
        )
        width_loop = ReductionLoop(
            self.dimensions[2].kernel_size, packer.pixel_stride, self.weight_layout.matrix_stride
        )
        accumulator_strides = unpacker.pixel_stride * tile.pixels_per_m, unpacker.channel_stride
        m_stride = packer.pixel_stride * tile.pixels_per_m
        return Microkernel(
            tile,
            (channel_loop, width_loop),
            m_stride,
            accumulator_strides,
            prefetch_schedule=self.prefetch_schedule,
            reload_inputs=True,
        )

    @cached_property
    def prefetch_schedule(self) -> PrefetchSchedule | None:
        """Prefetches the next K block's rows, except those that the task above has loaded."""
        rows = [
            (region, self.spatial_tile[1], self.input_width) for region in self.prefetch_regions
        ]
        tile_count = (
            self.height_transform.alpha
            * self.n_tile_count
            * ceil_div(self.padded_width, self.tile.pixel_count)
        )
        return PrefetchSchedule.from_regions(rows, tile_count, self.k_block // self.tile.kr)

    @cached_property
    def lowering(self) -> FewOutputsLowering:
        return FewOutputsLowering(self)

    @cached_property
    def cycles(self) -> float:
        return cost.estimate_few_outputs_cycles(self) + self.guard.estimate_cycles(self.error_gain)
