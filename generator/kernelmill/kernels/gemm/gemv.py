"""GEMV: a 1x1 convolution as dot products along the input channels.

With few pixels, the kernel is bound by weight bandwidth. It reads the weights unpacked, since
packing would take longer than the product, and in several concurrent streams.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from kernelmill.ir.program import Kernel
from kernelmill.ir.tensor import balance_tile_size, ceil_div, round_up
from kernelmill.ir.view import AccessPattern, InputOperand, OutputOperand, View
from kernelmill.kernels.common.cost import CostEstimate, estimate_operand_cycles
from kernelmill.kernels.common.geometry import CHANNEL_AXIS, WIDTH_AXIS, ConvDimension, Geometry
from kernelmill.kernels.common.microkernel import MAX_SUMMATION_LENGTH
from kernelmill.kernels.common.registry import Candidate
from kernelmill.kernels.common.tile_grid import TileGrid
from kernelmill.kernels.common.weight_packing import pack_weights
from kernelmill.targets.target import Target
from kernelmill.tuning.schedule import Schedule

MAX_PIXEL_COUNT = 8
ROW_TILE = 4  # weight rows that the micro-kernel reads together
MIN_PARTITION_SIZE = 8  # in vectors; the last partition is padded to the size of the others


@dataclass(frozen=True)
class Gemv(Kernel):
    """A task computes one vector of output channels from each partition, for all pixels of one
    batch element."""

    template = "gemm/gemv.c.j2"
    row_tile = ROW_TILE
    prefetch_distance_bytes = 512
    x: InputOperand
    weight: InputOperand  # (outputs, inputs, ...)
    y: OutputOperand

    @property
    def pixel_count(self) -> int:
        return self.y.view.shape[WIDTH_AXIS]

    @property
    def partition_count(self) -> int:
        """Partitions of the output channels. A few concurrent streams get more bandwidth than
        one."""
        is_large = (
            self.y.view.shape[CHANNEL_AXIS]
            >= MIN_PARTITION_SIZE * ROW_TILE * self.target.vector_length
        )
        return ROW_TILE if is_large and self.target.l2_bytes else 1

    @property
    def partition_size(self) -> int:
        """In output channels."""
        return round_up(
            ceil_div(self.y.view.shape[CHANNEL_AXIS], self.partition_count),
            self.target.vector_length,
        )

    @property
    def row_step(self) -> int:
        """The distance, in rows, between the weight rows that are read together."""
        return (
            self.partition_size
            if self.partition_count > 1
            else self.target.vector_length // ROW_TILE
        )

    @property
    def k_block(self) -> int:
        """The input channels that one accumulator sums before it is reduced."""
        return MAX_SUMMATION_LENGTH * self.target.vector_length

    @property
    def pixel_tile(self) -> int:
        """The number of pixels that share each weight load."""
        max_size = max(1, (self.target.register_count - ROW_TILE - 2) // ROW_TILE)
        return balance_tile_size(self.pixel_count, max_size)

    @property
    def pixel_stride(self) -> int:
        """Between the packed pixels."""
        return round_up(self.x.view.shape[CHANNEL_AXIS], self.target.vector_length)

    @property
    def packed_pixel_count(self) -> int:
        return round_up(self.pixel_count, self.pixel_tile)

    @property
    def scratch_floats(self) -> int:
        return self.packed_pixel_count * self.pixel_stride

    @property
    def tasks(self) -> TileGrid:
        vector_length = self.target.vector_length
        vector_count = self.partition_size // vector_length
        return TileGrid({"n": (self.y.view.get_extent(0), 1), "c": (vector_count, vector_length)})

    @property
    def task_channel_count(self) -> int:
        return self.partition_count * self.target.vector_length

    @property
    def call_count(self) -> int:
        """The micro-kernel calls that compute a task's channels for one pixel tile."""
        return self.task_channel_count // ROW_TILE

    @property
    def summary(self) -> str:
        return f"convolution {self.x.view} -> {self.y.view}, kernel 1x1x1: gemv"

    @property
    def flops(self) -> int:
        return 2 * self.y.view.size * self.x.view.shape[CHANNEL_AXIS]

    @property
    def cycles(self) -> float:
        target, x, y = self.target, self.x.view, self.y.view
        estimate, vector_length = CostEstimate(target), target.vector_length
        step_cycles = max(
            (1 + self.pixel_tile) / target.fmas_per_cycle, target.fma_latency / ROW_TILE
        )
        pass_count = y.size / self.pixel_count * ceil_div(self.pixel_count, self.pixel_tile)
        estimate.add_arithmetic(
            pass_count * step_cycles * self.pixel_stride / vector_length + 8 * y.size,
            pass_count / ROW_TILE,
        )
        estimate.add_moves(
            x.size / vector_length * estimate_operand_cycles(target, self.x, CHANNEL_AXIS)
        )
        estimate.add_moves(
            y.size / vector_length * estimate_operand_cycles(target, self.y, CHANNEL_AXIS)
        )
        estimate.add_memory_traffic(
            y.shape[0] * self.weight.view.nbytes, self.weight.view.nbytes, is_prefetched=True
        )
        return estimate.cycles


def generate_gemv_candidates(
    target: Target, geometry: Geometry, weight: View
) -> Iterator[Candidate]:
    geometry = geometry.flatten_axes()
    x, y, pixel_count = geometry.x, geometry.y, geometry.x.view.shape[WIDTH_AXIS]
    is_pointwise = (
        geometry.dimensions == (ConvDimension(1), ConvDimension(1), ConvDimension(pixel_count))
        and geometry.groups == 1
    )
    if not is_pointwise or pixel_count > MAX_PIXEL_COUNT or target.vector_length % ROW_TILE:
        return
    if weight.get_access_pattern(1) is AccessPattern.CONTIGUOUS and not weight.block_stride:
        yield Candidate(Schedule("gemv"), (Gemv(target, x, InputOperand(weight), y),))
    elif weight.buffer.data is not None:
        packing = pack_weights(target, weight, panel_width=1)
        weight_rows = packing.packed.view.reshape(weight.shape[:2])
        yield Candidate(Schedule("gemv"), (packing, Gemv(target, x, InputOperand(weight_rows), y)))
