"""The micro-kernel variants, indices and prefetches that pointwise.c.j2 prints."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from kernelmill.ir.index_expr import Index, clamp_tile_extent, make_variables
from kernelmill.ir.tensor import ceil_div
from kernelmill.ir.view import View
from kernelmill.kernels.common.geometry import CHANNEL_AXIS
from kernelmill.kernels.common.microkernel import Microkernel
from kernelmill.kernels.common.microkernel_lowering import Accumulator
from kernelmill.kernels.common.prefetch import CACHE_LINE_BYTES
from kernelmill.kernels.common.tile_grid import TASK, TileGrid

if TYPE_CHECKING:
    from kernelmill.kernels.gemm.pointwise import PointwiseGemm

# The template's C variables.
N, C, D, H, W, GROUP, PIXEL, PANEL = make_variables("n c d h w group pixel panel")
INPUT_CHANNEL, COLUMN, LINE, J, K0 = make_variables("input_channel column line j k0")


@dataclass(frozen=True)
class Store:
    accumulator: Accumulator
    pixel: int  # in the pixel tile
    lane_count: int
    is_conditional: bool  # the last panel does not have this channel


@dataclass(frozen=True)
class Variant:
    """A micro-kernel function, for one panel of weights."""

    name: str
    microkernel: Microkernel
    stores: list[Store]
    packs_input: bool  # it loads from the tensor, and packs the input panel for later calls


@dataclass(frozen=True)
class InputPrefetch:
    """Each panel's micro-kernel call prefetches part of the next pixel tile's channels."""

    iteration_count: int  # of the outer loop, that prefetch
    channels: list[Index]  # in iteration `k0`


@dataclass(frozen=True)
class PointwiseLowering:
    schedule: "PointwiseGemm"

    @cached_property
    def tasks(self) -> TileGrid:
        schedule = self.schedule
        return TileGrid(
            {
                "n": (schedule.y.view.get_extent(0), 1),
                "group": (schedule.groups, 1),
                "pixel": (schedule.pixel_tile_count, schedule.tile.pixel_count),
            }
        )

    @property
    def task_variables(self) -> dict[str, Index]:
        schedule = self.schedule
        return self.tasks.get_origin() | {
            "input_channel": GROUP * schedule.geometry.input_channel_count,
            "count": clamp_tile_extent(schedule.pixel_count, schedule.tile.pixel_count, PIXEL),
        }

    @property
    def tail_size(self) -> int:
        return self.schedule.pixel_count % self.schedule.tile.pixel_count

    @cached_property
    def variants(self) -> dict[str, Variant]:
        schedule, size = self.schedule, self.schedule.tile.pixel_count
        pixel_counts = {}
        if schedule.pixel_count >= size:
            if schedule.has_contiguous_input:
                pixel_counts["first_panel"] = size
            if schedule.panel_count > 1 or not schedule.has_contiguous_input:
                pixel_counts["full_tile"] = size
        if self.tail_size:
            pixel_counts["tail_tile"] = self.tail_size
        return {name: self._lower_variant(name, count) for name, count in pixel_counts.items()}

    def _lower_variant(self, name: str, pixel_count: int) -> Variant:
        microkernel = self.schedule.create_microkernel(pixel_count)
        vector_length, nr = self.schedule.target.vector_length, microkernel.tile.nr
        last_panel_width = self.schedule.geometry.output_channel_count % nr or nr
        stores = [
            Store(row[n], pixel, min(vector_length, pixel_count - pixel), n >= last_panel_width)
            for n in range(nr)
            for row, pixel in zip(
                microkernel.lowering.rows, range(0, pixel_count, vector_length), strict=True
            )
        ]
        return Variant(name, microkernel, stores, packs_input=name == "first_panel")

    def locate_input(self, pixel: Index) -> dict[str, Index]:
        """The input (d, h, w) of the flattened output index `pixel`, and that output's `column`."""
        depth, height, width = self.schedule.dimensions
        grid = TileGrid(
            {
                "d": (depth.output_size, depth.stride),
                "h": (height.output_size, height.stride),
                "column": (width.output_size, 1),
            }
        )
        return grid.get_origin(pixel) | {"w": COLUMN * width.stride}

    @property
    def segment_variables(self) -> dict[str, Index]:
        """For the row segment that starts `offset` pixels into the pixel tile."""
        (offset,) = make_variables("offset")
        return self.locate_input(PIXEL + offset)

    @property
    def segment_byte_offset(self) -> Index:
        return _get_byte_offset(self.schedule.x.view, N, INPUT_CHANNEL + C, D, H, W)

    # Prefetching.

    def _get_line_pixels(self, view: View, stride: int = 1) -> range:
        """One pixel in each new cache line of a pixel tile. A stride spreads it over more rows."""
        pixel_count = self.schedule.tile.pixel_count
        step = min(CACHE_LINE_BYTES // (view.dtype.size * stride**2), pixel_count)
        return range(pixel_count - 1, -1, -step)[::-1]

    @property
    def input_line_pixels(self) -> range:
        return self._get_line_pixels(self.schedule.x.view, self.schedule.dimensions[2].stride)

    @property
    def next_line_variables(self) -> dict[str, Index]:
        """The coordinates of cache line `line` in the first channel of the next task's input."""
        n, group, pixel = self.tasks.get_origin(TASK + 1).values()
        channel = group * self.schedule.geometry.input_channel_count
        (next_pixel,), pixels = make_variables("next_pixel"), self.input_line_pixels
        origin = {"next_n": n, "next_channel": channel, "next_pixel": pixel}
        return origin | self.locate_input(next_pixel + pixels.start + LINE * pixels.step)

    @property
    def next_line_byte_offset(self) -> Index:
        schedule = self.schedule
        distance = schedule.prefetch_distance_bytes // 2 if schedule.has_contiguous_input else 0
        indices = make_variables("next_n next_channel d h w")
        return _get_byte_offset(schedule.x.view, *indices) + distance

    @property
    def channel_bytes(self) -> int:
        view = self.schedule.x.view
        return view.strides[CHANNEL_AXIS] * view.dtype.size

    def get_input_prefetch(self, microkernel: Microkernel) -> InputPrefetch:
        per_panel = ceil_div(self.schedule.geometry.input_channel_count, self.schedule.panel_count)
        per_iteration = ceil_div(per_panel, microkernel.loops[0].trip_count)
        first = PANEL * per_panel + K0 * per_iteration
        channels = [first + i for i in range(per_iteration)]
        return InputPrefetch(ceil_div(per_panel, per_iteration), channels)

    @property
    def output_line_byte_offsets(self) -> list[Index]:
        """Of the pixel tile's cache lines in output channel `c + j`."""
        view = self.schedule.y.view
        return [
            _get_byte_offset(view, N, C + J, 0, 0, PIXEL + pixel)
            for pixel in self._get_line_pixels(view)
        ]


def _get_byte_offset(view: View, *indices: Index) -> Index:
    return view.get_offset(indices) * view.dtype.size
