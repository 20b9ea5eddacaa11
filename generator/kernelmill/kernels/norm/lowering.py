"""The indices and unrolled accesses that the norm templates print."""

from dataclasses import dataclass

from kernelmill.ir.index_expr import (
    Index,
    clamp_tile_extent,
    delinearize_index,
    make_variable,
    make_variables,
)
from kernelmill.ir.tensor import Shape, ceil_div
from kernelmill.ir.view import View


@dataclass(frozen=True)
class ChainLoad:
    """The vector that one accumulator chain adds in an iteration of the pixel loop."""

    chain: int
    vector: int  # its index in the channel block
    offset: Index  # in x


@dataclass(frozen=True)
class UnrolledPixel:
    offset: Index  # in x
    loads: list[ChainLoad]


@dataclass(frozen=True)
class ChannelVector:
    """One vector of a channel block. The scratch offsets are relative to the block's pivots."""

    chains: range
    sum_offset: int
    square_sum_offset: int


@dataclass(frozen=True)
class ChannelMomentsLowering:
    x: View  # (N, C, slices, pixels)
    tile_shape: Shape  # (slices, pixels)
    vector_length: int
    vector_count: int  # per channel block
    chain_count: int
    scratch_stride: int

    @property
    def tile_counts(self) -> list[int]:
        return [*map(ceil_div, self.x.shape[2:], self.tile_shape)]

    @property
    def tile_extents(self) -> list[Index]:
        origin = make_variables("first_slice first_pixel")
        return [*map(clamp_tile_extent, self.x.shape[2:], self.tile_shape, origin)]

    @property
    def element_offset(self) -> Index:
        """Of channel `c` at the row-major spatial position `p`."""
        channel, position = make_variables("c p")
        return self.x.get_offset([0, channel, *delinearize_index(position, self.x.shape[2:])])

    @property
    def vectors(self) -> list[ChannelVector]:
        return [
            ChannelVector(
                range(vector, self.chain_count, self.vector_count),
                self.scratch_stride + vector * self.vector_length,
                2 * self.scratch_stride + vector * self.vector_length,
            )
            for vector in range(self.vector_count)
        ]

    @property
    def unrolled_pixels(self) -> list[UnrolledPixel]:
        """The pixels from `p` on that give each chain one vector."""
        pixels = []
        for pixel in range(self.chain_count // self.vector_count):
            offset = make_variable("p") * self.x.strides[3] + pixel * self.x.strides[3]
            loads = [
                ChainLoad(vector.chains[pixel], i, offset + i * self.vector_length)
                for i, vector in enumerate(self.vectors)
            ]
            pixels.append(UnrolledPixel(offset, loads))
        return pixels


@dataclass(frozen=True)
class GroupAxis:
    """`index` takes `extent` values from `origin` on, within one group."""

    index: Index
    origin: Index
    extent: int


@dataclass(frozen=True)
class RowAccess:
    """One vector of the current row."""

    column: Index
    y_indices: list[Index]
    y_offset: Index


@dataclass(frozen=True)
class NormalizeLowering:
    """A row is the last axis of a group. The axes before it are loops or constants."""

    x: View
    y: View
    group_shape: Shape
    fission_size: int

    @property
    def origin(self) -> list[Index]:
        return [make_variable(f"origin{axis}") for axis in range(self.y.rank)]

    @property
    def outer_axes(self) -> list[GroupAxis]:
        return [*map(GroupAxis, self._row_indices, self.origin, self.group_shape)]

    @property
    def group_offset(self) -> Index:
        return self.x.get_offset(self.origin)

    @property
    def row_offset(self) -> Index:
        return self.x.get_offset([*self._row_indices, 0])

    @property
    def fission_end(self) -> int:
        """The columns before it are in full blocks of `fission_size`; the others in one loop."""
        return self.fission_size and self.y.shape[-1] // self.fission_size * self.fission_size

    @property
    def fission_access(self) -> RowAccess:
        start, column = make_variables("start j")
        return self._create_access(start + column)

    @property
    def tail_access(self) -> RowAccess:
        return self._create_access(make_variable("column"))

    @property
    def _row_indices(self) -> list[Index]:
        return [make_variable(f"i{axis}") for axis in range(self.y.rank - 1)]

    def _create_access(self, column: Index) -> RowAccess:
        indices = [*self._row_indices, column]
        return RowAccess(column, indices, self.y.get_offset(indices))
