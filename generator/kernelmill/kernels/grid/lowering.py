"""The indices, table offsets and gathers that the grid_sample templates print."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from operator import mul

from kernelmill.ir.index_expr import Index, linearize_index, make_variable, make_variables
from kernelmill.ir.tensor import DType, Shape
from kernelmill.ir.view import View, get_row_major_strides
from kernelmill.kernels.grid.axes import ImageAxis


@dataclass(frozen=True)
class Position:
    """The position of point `p` on one image axis: its source, and its two entries in the table."""

    axis: ImageAxis
    coordinate: int  # the index in a grid point, or the row of theta
    integer_offset: Index
    fraction_offset: Index


@dataclass(frozen=True)
class Tap:
    """One pixel of the window of point `p`."""

    indices: Shape  # within the window
    weight_offset: Index  # in the table


@dataclass(frozen=True)
class GatheredElement:
    tap: Tap
    channel: int  # within the interleaved channels
    offset: int  # in x, from the window's first element


@dataclass(frozen=True)
class SampleLowering:
    """The table has a column per point. Its rows first hold the positions, two rows per axis, and
    are then overwritten by the weights, one row per tap."""

    x: View
    y: View
    axes: tuple[ImageAxis, ...]
    table_stride: int
    interleave_factor: int

    @property
    def origin(self) -> list[Index]:
        """The indices in y of a task's first element."""
        return [make_variable(f"i{axis}") for axis in range(self.y.rank)]

    @property
    def first_point(self) -> Index:
        return linearize_index(self.origin[2:], get_row_major_strides(self.y.shape[2:]))

    @property
    def image_offset(self) -> Index:
        return self.x.get_offset([*self.origin[:2], *[0] * len(self.axes)])

    @property
    def grid_indices(self) -> tuple[Index, Index]:
        """The batch index and point index of point `p` in a stored grid."""
        batch_index, start, point = make_variables("batch_index start p")
        return batch_index, start + point

    def get_output_indices(self, channel: int | str) -> list[Index]:
        """Of point `p`. `channel` is a constant or the name of a C variable."""
        batch_index, _, *outer_indices, column = self.origin
        channel_index = make_variable(channel) if isinstance(channel, str) else channel
        return [batch_index, channel_index, *outer_indices, column + make_variable("p")]

    @property
    def positions(self) -> list[Position]:
        return [
            Position(
                axis,
                len(self.axes) - 1 - i,
                self._get_table_offset(2 * i),
                self._get_table_offset(2 * i + 1),
            )
            for i, axis in enumerate(self.axes)
        ]

    @cached_property
    def taps(self) -> list[Tap]:
        window = product(*(range(axis.window_size) for axis in self.axes))
        return [Tap(indices, self._get_table_offset(row)) for row, indices in enumerate(window)]

    @property
    def gathers(self) -> Iterator[list[GatheredElement]]:
        """The elements of a window, in groups of 1, 2 or 4 adjacent ones that one gather loads."""
        strides = self.x.strides[1:]
        elements = [
            GatheredElement(tap, channel, sum(map(mul, (channel, *tap.indices), strides)))
            for tap in self.taps
            for channel in range(self.interleave_factor)
        ]
        elements.sort(key=lambda element: element.offset)
        widths = (4, 2, 1) if self.x.dtype is DType.F32 else (2, 1)
        while elements:
            offsets = [element.offset - elements[0].offset for element in elements[:4]]
            width = next(n for n in widths if offsets[:n] == [*range(n)])
            yield elements[:width]
            del elements[:width]

    def _get_table_offset(self, row: int) -> Index:
        return make_variable("p") + row * self.table_stride
