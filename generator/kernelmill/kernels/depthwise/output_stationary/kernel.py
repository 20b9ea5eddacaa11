"""The register tile that all output-stationary schedules share."""

from abc import abstractmethod
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

from kernelmill.ir.tensor import C0, balance_tile_size, ceil_div
from kernelmill.ir.view import InputOperand, Operand
from kernelmill.kernels.common.geometry import CHANNEL_AXIS, WIDTH_AXIS, ConvDimension, WindowKernel
from kernelmill.kernels.common.prefetch import has_cache_line_vectors
from kernelmill.kernels.depthwise.output_stationary import cost


class BorderCase(NamedTuple):
    """Valid input range [input_start, input_stop) and output count of a register tile.

    Inputs are counted along the tiled axis, from the first tap of the tile's first output.
    """

    input_start: int
    input_stop: int
    output_count: int


class Term(NamedTuple):
    """One use of an input vector: `accumulators[output_index] += input * weights[tap]`."""

    output_index: int
    tap: int


@dataclass(frozen=True)
class DepthwiseConv(WindowKernel):
    vector_axis: ClassVar[int]  # CHANNEL_AXIS or WIDTH_AXIS
    is_packed: ClassVar[bool] = False
    reduction_op: str  # "fma"; for a pool, "add" or "max"
    tiled_axis: int  # index into `dimensions`: 1 (height) or 2 (width)
    output_tile: int  # outputs of a register tile, along `tiled_axis`
    channel_vector_count: int  # accumulators for each of these outputs

    @property
    def channel_tile(self) -> int:
        return self.channel_vector_count * self.target.vector_length

    @property
    def cross_axis(self) -> int:
        return 3 - self.tiled_axis

    @property
    def tiled_dimension(self) -> ConvDimension:
        return self.dimensions[self.tiled_axis]

    @property
    def tile_count(self) -> int:
        """Along `tiled_axis`. A tile's outputs are `dilation` apart, so that they share inputs;
        `dilation` consecutive tiles interleave."""
        dilation = self.tiled_dimension.dilation
        quotient, remainder = divmod(self.tiled_dimension.output_size, self.output_tile * dilation)
        return quotient * dilation + min(remainder, dilation)

    @property
    def input_tile(self) -> int:
        """The number of inputs that a register tile reads along `tiled_axis`."""
        dimension = self.tiled_dimension
        return (self.output_tile - 1) * dimension.stride + dimension.kernel_size

    @property
    def interior_case(self) -> BorderCase:
        return BorderCase(0, self.input_tile, self.output_tile)

    @cached_property
    def border_cases(self) -> dict[BorderCase, list[int]]:
        """The indices of the tiles that read padding or are partial, grouped by their case."""
        dimension, input_size = self.tiled_dimension, self.x.view.shape[2 + self.tiled_axis]
        dilation = dimension.dilation
        period = self.output_tile * dilation  # the outputs of `dilation` interleaved tiles
        unpadded = dimension.get_unpadded_outputs(input_size)
        interior_start = min(ceil_div(unpadded.start, period) * dilation, self.tile_count)
        interior_stop = max(unpadded.stop // period * dilation, interior_start)
        cases = defaultdict(list)
        for tile in (*range(interior_start), *range(interior_stop, self.tile_count)):
            output = tile // dilation * period + tile % dilation
            output_count = min(self.output_tile, ceil_div(dimension.output_size - output, dilation))
            origin = output * dimension.stride - dimension.padding_before
            input_start = max(ceil_div(-origin, dilation), 0)
            input_stop = min(
                ceil_div(input_size - origin, dilation),
                (output_count - 1) * dimension.stride + dimension.kernel_size,
            )
            cases[BorderCase(input_start, input_stop, output_count)].append(tile)
        return {case: tiles for case, tiles in cases.items() if case != self.interior_case}

    @property
    def interior_tile_count(self) -> int:
        return self.tile_count - sum(map(len, self.border_cases.values()))

    @property
    def is_valid(self) -> bool:
        """Whether the template supports this geometry and tile."""
        return True

    @cached_property
    def tap_groups(self) -> list[dict[int, list[Term]]]:
        """The taps along `tiled_axis`, in groups whose weights fit in the free registers.

        Each group maps an input index, in ascending order, to the terms that use this input.
        """
        kernel_size, stride = self.tiled_dimension.kernel_size, self.tiled_dimension.stride
        max_size = (self.target.register_count - 1) // self.channel_vector_count - self.output_tile
        group_size = balance_tile_size(kernel_size, max_size) if self.weights else kernel_size
        groups = []
        for first_tap in range(0, kernel_size, group_size):
            terms = defaultdict(list)
            for output_index in range(self.output_tile):
                for tap in range(first_tap, min(first_tap + group_size, kernel_size)):
                    terms[output_index * stride + tap].append(Term(output_index, tap))
            groups.append(dict(sorted(terms.items())))
        return groups

    @property
    def is_nonsequential(self) -> bool:
        """Whether consecutive tiles do not read memory in order. The order is sequential if a
        channels-last image is tiled along the height, or a blocked image along the width."""
        return self.vector_axis == CHANNEL_AXIS and (self.tiled_axis == 2) == (
            self.geometry.contiguous_channel_count > C0
        )

    @property
    def uses_prefetch(self) -> bool:
        """Whether the tensors exceed the cache level whose bandwidth the kernel needs."""
        target = self.target
        is_bandwidth_bound = self.vector_axis == WIDTH_AXIS or has_cache_line_vectors(target)
        cache_bytes = target.l2_bytes if is_bandwidth_bound else target.l3_bytes
        return 0 < cache_bytes < 2 * self.nbytes and not self.geometry.is_sparse

    def _get_spatial_axes(self, operand: Operand) -> tuple[tuple[ConvDimension, int], ...]:
        """For the depth, height and width of `operand`: its window, and its stride in bytes."""
        dimensions = (
            self.dimensions if isinstance(operand, InputOperand) else [ConvDimension(1)] * 3
        )
        byte_strides = (stride * operand.view.dtype.size for stride in operand.view.strides[2:])
        return tuple(zip(dimensions, byte_strides, strict=True))

    @abstractmethod
    def get_prefetch_offsets(self, operand: Operand) -> list[int]:
        """Byte offsets from a tile's first pixel to cache lines that a later tile uses first."""

    @property
    @abstractmethod
    def task_count(self) -> int: ...

    @cached_property
    def cycles(self) -> float:
        return cost.estimate_cycles(self)
