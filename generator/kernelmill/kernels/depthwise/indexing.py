"""The index arithmetic that the lowerings of both algorithms share."""

from dataclasses import dataclass
from typing import NamedTuple

from kernelmill.ir.index_expr import (
    Index,
    ceil_div_index,
    clamp_tile_extent,
    delinearize_index,
    make_variable,
    multiply_indices,
)
from kernelmill.kernels.common.geometry import ConvDimension


def get_window_origin(dimension: ConvDimension, output: Index) -> Index:
    """The input coordinate of the first tap of `output`. It is negative in the padding."""
    return output * dimension.stride - dimension.padding_before


class TaskAxis(NamedTuple):
    extent: Index
    step: int = 1  # the part of `extent` that one task covers


class TaskGrid:
    """Maps the C variable `task` to coordinates. `axes` are named for their C variables, and the
    last varies fastest."""

    def __init__(self, **axes: TaskAxis) -> None:
        counts = [ceil_div_index(*axis) for axis in axes.values()]
        indices = delinearize_index(make_variable("task"), counts)
        self.task_count = multiply_indices(counts)
        self.starts = {
            name: index * axes[name].step for name, index in zip(axes, indices, strict=True)
        }
        self.stops = {
            name: make_variable(name) + clamp_tile_extent(extent, step, make_variable(name))
            for name, (extent, step) in axes.items()
        }


class ChannelTail(NamedTuple):
    """The channels after the last full vector or register tile."""

    start: int
    channel_count: int


def find_channel_tail(channel_count: int, step: int) -> ChannelTail | None:
    remainder = channel_count % step
    return ChannelTail(channel_count - remainder, remainder) if remainder else None


@dataclass(frozen=True)
class VectorLoad:
    """An input vector whose first lane is the pixel (h, w_base + w_offset)."""

    h: Index
    w_base: Index
    w_offset: int = 0

    @property
    def w(self) -> Index:
        return self.w_base + self.w_offset

    @property
    def parity(self) -> int:
        """With stride 2, whether the lanes are the even (0) or odd (1) pixels of a vector pair."""
        return self.w_offset % 2

    def get_pair_starts(self, vector_length: int) -> tuple[Index, Index]:
        """The pair starts at an even `w_offset`, so that two adjacent taps share its loads."""
        start = self.w - self.parity
        return start, start + vector_length
