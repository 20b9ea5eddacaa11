"""The indices, bounds and stores that direct.c.j2 prints."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from kernelmill.ir.index_expr import (
    Index,
    ceil_div_index,
    clamp_index,
    clamp_tile_extent,
    linearize_index,
    make_variable,
    make_variables,
    min_index,
    multiply_indices,
)
from kernelmill.kernels.common.geometry import CHANNEL_AXIS
from kernelmill.kernels.common.microkernel_lowering import ROW, Accumulator
from kernelmill.kernels.common.tile_grid import TileGrid

if TYPE_CHECKING:
    from kernelmill.kernels.gemm.direct.kernel import DirectConv

# The template's C variables: a task's first output, its extents, and its loop counters.
N, C, D, H, W = make_variables("n c d h w")
DEPTH, HEIGHT, WIDTH, CHANNEL_COUNT = make_variables("depth height width channel_count")
Z, Y, X, GROUP, PANEL, COLUMN, K = make_variables("z y x group panel column k")
LANES = make_variable("KM_LANES")


@dataclass(frozen=True)
class InputSegment:
    """Segment `x` of row `y` of plane `z` of the packed input."""

    coordinates: tuple[Index, ...]  # (n, c, d, h, w) in the tensor
    packed_offset: Index


@dataclass(frozen=True)
class Store:
    """Stores an accumulator, at a channel and a pixel relative to its row's output pointers."""

    accumulator: Accumulator
    channel: int
    pixel: int
    lane_count: Index
    is_conditional: bool  # the last panel may end before `channel`


@dataclass(frozen=True)
class OutputRow:
    """The stores of row `m` of a register tile."""

    m: int
    pointer_m: int  # the row whose output pointers it uses
    table_index: Index
    is_after_tail: bool  # the last register tile of an image row ends before this row
    stores: list[Store]


@dataclass(frozen=True)
class MicrokernelCall:
    """For the k block that starts at iteration `k`, of panel `panel` of group `group`."""

    column: Index  # the panel's first output channel, in the n block
    channel_count: Index  # valid output channels, from `column` on
    panel_offset: Index  # in the packed weights
    accumulator_offset: Index
    input_offset: Index
    trip_count: Index
    weight_offset: Index  # in the panel
    next_weight_offset: Index


@dataclass(frozen=True)
class DirectLowering:
    schedule: "DirectConv"

    @cached_property
    def tasks(self) -> TileGrid:
        schedule = self.schedule
        tiles = zip(schedule.spatial_tile_counts, schedule.spatial_tile, strict=True)
        return TileGrid(
            {
                "n": (schedule.y.view.get_extent(0), 1),
                **dict(zip("dhw", tiles, strict=True)),
                "c": (schedule.n_block_count, schedule.n_block),
            }
        )

    @property
    def tile_extents(self) -> dict[str, Index]:
        """Of the task's spatial tile."""
        sizes = (dimension.output_size for dimension in self.schedule.dimensions)
        extents = map(clamp_tile_extent, sizes, self.schedule.spatial_tile, (D, H, W))
        return dict(zip(("depth", "height", "width"), extents, strict=True))

    @property
    def gemm_extents(self) -> dict[str, Index]:
        schedule, granularity = self.schedule, self.schedule.width_granularity
        total = schedule.y.view.shape[CHANNEL_AXIS]
        return {
            "m_per_row": ceil_div_index(WIDTH, granularity) * schedule.count_m_per_row(1),
            "m_count": DEPTH * HEIGHT * make_variable("m_per_row"),
            "channel_count": clamp_tile_extent(total, schedule.n_block, C),
        }

    @property
    def table_entries(self) -> dict[str, Index]:
        """For each table, its entry for M index `x` of row `y` of plane `z`."""
        schedule = self.schedule
        entries = {"input_offsets": linearize_index((Z, Y, X), schedule.m_input_strides)}
        if schedule.m_output_strides:
            entries["output_offsets"] = linearize_index((Z, Y, X), schedule.m_output_strides)
            entries["pixel_counts"] = (
                WIDTH - X
                if schedule.has_constant_row_stride
                else min_index(LANES, WIDTH - X * LANES)
            )
        return {name: entries[name] for name in schedule.table_names}

    @property
    def input_origin(self) -> tuple[Index, ...]:
        """The coordinates (n, c, d, h, w) of the task's first input, which may be padding."""
        schedule = self.schedule
        channel: Index = 0
        if schedule.block_group_count:
            channel = C // schedule.group_output_count * schedule.group_input_count
        elif schedule.input_packing == "k_blocked":
            channel = K * schedule.channels_per_iteration
        axes = zip((D, H, W), schedule.dimensions, strict=True)
        return N, channel, *(start * axis.stride - axis.padding_before for start, axis in axes)

    @property
    def input_segment(self) -> InputSegment:
        schedule, (n, c, d, h, w) = self.schedule, self.input_origin
        plane, row = make_variables("plane_offsets[z] row_offsets[y]")
        segment = X if len(schedule.segment_offsets) > 1 else 0
        indices = Z, Y, segment * schedule.segment_width
        return InputSegment(
            (n, c, d + plane, h + row, w + segment * schedule.dimensions[2].dilation),
            linearize_index(indices, schedule.input_strides[1:]),
        )

    @property
    def tap_bounds(self) -> dict[str, tuple[Index, Index]]:
        """For each axis with dynamic loop bounds: the start and stop of the taps that are not
        padding for some output from `first_<axis>` to `last_<axis>`. At least one tap remains."""
        bounds = {}
        for i, axis in enumerate("dh"):
            if self.schedule.valid_tap_fractions[i] < 1:
                dimension, size = self.schedule.dimensions[i], self.schedule.x.view.shape[2 + i]
                first, last = (
                    output * dimension.stride - dimension.padding_before
                    for output in make_variables(f"first_{axis} last_{axis}")
                )
                start = ceil_div_index(-last, dimension.dilation)
                stop = ceil_div_index(size - first, dimension.dilation)
                bounds[axis] = (
                    clamp_index(start, 0, dimension.kernel_size - 1),
                    clamp_index(stop, 1, dimension.kernel_size),
                )
        return bounds

    @cached_property
    def call_site(self) -> MicrokernelCall:
        schedule, loop = self.schedule, self.schedule.microkernel.loops[0]
        panel_width, group_size = schedule.tile.channel_count, schedule.group_output_count
        group: Index = 0
        panel, channel_count = C // panel_width + PANEL, CHANNEL_COUNT - COLUMN
        if schedule.block_group_count:
            group, panel = GROUP, (C // group_size + GROUP) * schedule.group_panel_count + PANEL
            if not schedule.tile.is_depthwise:
                channel_count = group_size - PANEL * panel_width
        group_stride = schedule.group_input_count * schedule.input_strides[0]
        k_stride = 0 if schedule.input_packing == "k_blocked" else schedule.iteration_stride

        next_k = min_index(K + loop.trip_count, schedule.iteration_count)
        return MicrokernelCall(
            column=group * group_size + PANEL * panel_width,
            channel_count=panel_width if schedule.has_full_panels else channel_count,
            panel_offset=panel * schedule.panel_size
            + linearize_index((N, D, H), schedule.weight_strides),
            accumulator_offset=COLUMN * schedule.unpacker.channel_stride,
            input_offset=group * group_stride + K * k_stride,
            trip_count=clamp_tile_extent(schedule.iteration_count, loop.trip_count, K),
            weight_offset=K * loop.weight_stride,
            next_weight_offset=next_k * loop.weight_stride,
        )

    @property
    def output_rows(self) -> list[OutputRow]:
        """If the micro-kernel stores straight to the output."""
        schedule, tile = self.schedule, self.schedule.tile
        is_one_row = schedule.has_constant_row_stride
        tail_size = schedule.dimensions[2].output_size % tile.mr if is_one_row else 0
        return [
            OutputRow(
                m,
                pointer_m=0 if is_one_row else m,
                table_index=ROW + m,
                is_after_tail=m == tail_size > 0,
                stores=[*map(self._lower_store, row[: tile.result_vector_count])],
            )
            for m, row in enumerate(schedule.microkernel.lowering.rows)
        ]

    def _lower_store(self, accumulator: Accumulator) -> Store:
        schedule = self.schedule
        channel = accumulator.n * schedule.tile.channels_per_n
        lane_count: Index = LANES
        if schedule.tile.broadcasts_weights:
            if "pixel_counts" in schedule.table_names:
                lane_count = make_variable(f"pixel_counts[{ROW + accumulator.m}]")
        elif not schedule.unpacker.has_full_vectors:
            lane_count = min_index(LANES, CHANNEL_COUNT - channel)
        pixel = accumulator.m if schedule.has_constant_row_stride else 0
        is_conditional = channel > 0 and not schedule.has_full_panels
        return Store(accumulator, channel, pixel, lane_count, is_conditional)

    @property
    def unpacked_extents(self) -> tuple[Index, Index, Index]:
        """The planes, the rows and the total pixels that one call of the unpacker stores."""
        plane_count = DEPTH if self.schedule.merged_axis_count > 1 else 1
        row_count = HEIGHT if self.schedule.merged_axis_count else 1
        return plane_count, row_count, multiply_indices((plane_count, row_count, WIDTH))
