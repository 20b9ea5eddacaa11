"""Lowers an output-stationary schedule to the indices and loop bounds that its template prints."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from kernelmill.ir.index_expr import (
    Index,
    ceil_div_index,
    clamp_index,
    divmod_unsigned,
    linearize_index,
    make_variable,
    make_variables,
    max_index,
    min_index,
)
from kernelmill.ir.tensor import Shape
from kernelmill.ir.view import Operand, get_row_major_strides
from kernelmill.kernels.common.geometry import WIDTH_AXIS
from kernelmill.kernels.depthwise.indexing import (
    ChannelTail,
    TaskAxis,
    TaskGrid,
    VectorLoad,
    find_channel_tail,
    get_window_origin,
)
from kernelmill.kernels.depthwise.output_stationary.kernel import DepthwiseConv, Term

if TYPE_CHECKING:
    from kernelmill.kernels.depthwise.output_stationary.channels_first import ChannelsFirstDepthwise
    from kernelmill.kernels.depthwise.output_stationary.channels_last import ChannelsLastDepthwise
    from kernelmill.kernels.depthwise.output_stationary.packed import PackedDepthwise

MAX_UNROLLED_EPILOGUE_SIZE = 100  # the epilogue's size times the number of accumulators

# The templates' C variables. Tuples are indexed by spatial axis.
N, C, ROW, COLUMN, KM_LANES = make_variables("n c row column KM_LANES")
INPUT_START, FIRST_INPUT = make_variables("input_start first_input")
OUTPUT = make_variables("d h w")
ORIGIN = make_variables("d0 h0 w0")
TAP = make_variables("kd kh kw")
INPUT = make_variables("id ih iw")


class TapLoop(NamedTuple):
    """A loop over the taps of one axis that are not padding."""

    tap: Index
    start: Index
    stop: Index
    input_coordinate: Index


class TileInput(NamedTuple):
    """One input along the tiled axis, with the terms that use it."""

    input_index: int
    pixel: tuple[Index, Index]  # (h, w), relative to the first valid input of its tap group
    terms: list[Term]


class TapGroup(NamedTuple):
    weight_offsets: dict[int, list[int]]  # by tap, for each channel vector; empty for a pool
    inputs: list[TileInput]


class Prefetch(NamedTuple):
    operand_name: str
    base_bytes: Index
    byte_offsets: list[int]  # from `base_bytes`


@dataclass(frozen=True)
class TileLowering:
    """The register tile, which all variants share."""

    kernel: DepthwiseConv

    @property
    def channel_offsets(self) -> range:
        """The first channel of each vector, relative to the tile."""
        return range(0, self.kernel.channel_tile, self.kernel.target.vector_length)

    @property
    def window_origin(self) -> dict[Index, Index]:
        origins = map(get_window_origin, self.kernel.dimensions, OUTPUT)
        return dict(zip(ORIGIN, origins, strict=True))

    @property
    def tile_index(self) -> Index:
        """Along the tiled axis."""
        return ROW if self.kernel.tiled_axis == 1 else COLUMN

    @property
    def tile_start(self) -> dict[Index, Index]:
        """The coordinate of the tile's first output, along the tiled axis."""
        kernel, dilation = self.kernel, self.kernel.tiled_dimension.dilation
        start = self.tile_index // dilation * (kernel.output_tile * dilation)
        return {OUTPUT[kernel.tiled_axis]: start + self.tile_index % dilation}

    @property
    def depth_loop(self) -> TapLoop:
        return self._create_tap_loop(0)

    @property
    def cross_loop(self) -> TapLoop:
        return self._create_tap_loop(self.kernel.cross_axis)

    @property
    def cross_input(self) -> Index:
        """The variable that holds the input coordinate along the cross axis."""
        return INPUT[self.kernel.cross_axis]

    @property
    def weight_strides(self) -> Shape:
        """Of (kd, kh, kw) in a weight panel, whose innermost axis is `channel_tile` channels."""
        kernel_sizes = (dimension.kernel_size for dimension in self.kernel.dimensions)
        return get_row_major_strides((*kernel_sizes, self.kernel.channel_tile))[:-1]

    @property
    def broadcasts_weights(self) -> bool:
        """Whether all lanes have the same channel, and so use one lane of a weight panel."""
        return self.kernel.vector_axis == WIDTH_AXIS

    @property
    def plane_weight_offset(self) -> Index:
        """Of channel `c` and tap `kd`."""
        lane = C % KM_LANES if self.broadcasts_weights else 0
        return (C - lane) * self.kernel.geometry.tap_count + lane + TAP[0] * self.weight_strides[0]

    @property
    def weight_offset(self) -> Index:
        """Of the first tap along the tiled axis, inside both tap loops."""
        axis = self.kernel.cross_axis
        return self.plane_weight_offset + TAP[axis] * self.weight_strides[axis]

    @property
    def source_pixel(self) -> tuple[Index, Index]:
        """The (h, w) of the first valid input of a tap group."""
        origin, dilation = ORIGIN[self.kernel.tiled_axis], self.kernel.tiled_dimension.dilation
        return self._get_pixel(origin + FIRST_INPUT * dilation, self.cross_input)

    @property
    def tap_groups(self) -> list[TapGroup]:
        return [self._lower_tap_group(group) for group in self.kernel.tap_groups]

    @property
    def store_pixel(self) -> tuple[Index, Index]:
        """The (h, w) of output `i`, relative to the tile."""
        return self._get_pixel(make_variable("i") * self.kernel.tiled_dimension.dilation, 0)

    @property
    def store_unroll_factor(self) -> int:
        kernel = self.kernel
        size = kernel.y.expr.size * kernel.output_tile * kernel.channel_vector_count
        return kernel.output_tile if size <= MAX_UNROLLED_EPILOGUE_SIZE else 1

    @property
    def prefetches(self) -> list[Prefetch]:
        return self._create_prefetches(ORIGIN, OUTPUT)

    def _create_prefetches(
        self, input_base: tuple[Index, ...], output_base: tuple[Index, ...]
    ) -> list[Prefetch]:
        """The bases are the (d, h, w) that the schedule's prefetch offsets are relative to."""
        operands: list[tuple[str, Operand, tuple[Index, ...]]] = [
            ("x", self.kernel.x, input_base),
            ("y", self.kernel.y, output_base),
        ]
        return [
            Prefetch(
                name, operand.view.get_offset([N, C, *base]) * operand.view.dtype.size, offsets
            )
            for name, operand, base in operands
            if (offsets := self.kernel.get_prefetch_offsets(operand))
        ]

    def _get_pixel(self, tiled: Index, cross: Index) -> tuple[Index, Index]:
        """Orders the coordinates along the tiled axis and the cross axis as (h, w)."""
        return (tiled, cross) if self.kernel.tiled_axis == 1 else (cross, tiled)

    def _create_tap_loop(self, axis: int) -> TapLoop:
        dimension, input_size = self.kernel.dimensions[axis], self.kernel.x.view.shape[2 + axis]
        start: Index = 0
        stop: Index = dimension.kernel_size
        if len(dimension.get_unpadded_outputs(input_size)) < dimension.output_size:
            start = max_index(ceil_div_index(-ORIGIN[axis], dimension.dilation), start)
            stop = min_index(ceil_div_index(input_size - ORIGIN[axis], dimension.dilation), stop)
        return TapLoop(TAP[axis], start, stop, ORIGIN[axis] + TAP[axis] * dimension.dilation)

    def _lower_tap_group(self, group: dict[int, list[Term]]) -> TapGroup:
        kernel, dilation = self.kernel, self.kernel.tiled_dimension.dilation
        tap_stride = self.weight_strides[kernel.tiled_axis]
        taps = [term.tap for terms in group.values() for term in terms] if kernel.weights else []
        return TapGroup(
            {tap: [tap * tap_stride + offset for offset in self.channel_offsets] for tap in taps},
            [
                TileInput(index, self._get_pixel((index - FIRST_INPUT) * dilation, 0), terms)
                for index, terms in group.items()
            ],
        )


@dataclass(frozen=True)
class ChannelVectorLowering(TileLowering):
    """The variants that vectorize over channels."""

    @property
    def lane_counts(self) -> list[Index]:
        """The number of active lanes in each channel vector."""
        channel_count = make_variable("channel_count")
        return [clamp_index(channel_count - offset, 0, KM_LANES) for offset in self.channel_offsets]

    @property
    def channel_tail(self) -> ChannelTail | None:
        return find_channel_tail(self.kernel.y.view.shape[1], self.kernel.channel_tile)


@dataclass(frozen=True)
class ChannelsLastLowering(ChannelVectorLowering):
    kernel: "ChannelsLastDepthwise"

    @cached_property
    def tasks(self) -> TaskGrid:
        kernel, y = self.kernel, self.kernel.y.view
        return TaskGrid(
            n=TaskAxis(y.get_extent(0)),
            c=TaskAxis(y.shape[1], kernel.channel_block),
            row=TaskAxis(kernel.tile_grid[0]),
            first_column=TaskAxis(kernel.tile_grid[1], kernel.column_block),
            d=TaskAxis(y.shape[2]),
        )

    @property
    def tile_pixel(self) -> tuple[Index, Index]:
        """The (h, w) of the tile's first output."""
        return (OUTPUT[1], COLUMN) if self.kernel.tiled_axis == 1 else (ROW, OUTPUT[2])


@dataclass(frozen=True)
class PackedLowering(ChannelVectorLowering):
    kernel: "PackedDepthwise"

    @cached_property
    def tasks(self) -> TaskGrid:
        kernel, y = self.kernel, self.kernel.y.view
        return TaskGrid(
            n=TaskAxis(y.get_extent(0)),
            d=TaskAxis(y.shape[2]),
            first_row=TaskAxis(y.shape[3], kernel.row_block),
            first_column=TaskAxis(kernel.tile_count, kernel.column_block),
            c=TaskAxis(y.shape[1], kernel.channel_block),
        )

    @property
    def ring_origin(self) -> Index:
        """The input `w` of the ring buffer's first pixel. Packed rows contain no padding."""
        kernel, width = self.kernel, self.kernel.tiled_dimension
        origin = get_window_origin(width, make_variable("first_column") * kernel.output_tile)
        return clamp_index(origin, 0, kernel.x.view.shape[WIDTH_AXIS] - kernel.ring_shape[2])

    @property
    def window_top(self) -> Index:
        return get_window_origin(self.kernel.dimensions[1], OUTPUT[1])

    @property
    def packed_row_stop(self) -> Index:
        """The end of the input rows that output row `h` reads."""
        window_height = self.kernel.dimensions[1].effective_kernel_size
        return min_index(ORIGIN[1] + window_height, self.kernel.x.view.shape[3])

    @property
    def packed_plane(self) -> Index:
        """The input plane of tap `kd`."""
        depth = self.kernel.dimensions[0]
        return get_window_origin(depth, OUTPUT[0]) + TAP[0] * depth.dilation

    @property
    def ring_row_offset(self) -> Index:
        """Of input row `ih` for tap `kd`."""
        _, ring_row = divmod_unsigned(INPUT[1], self.kernel.ring_shape[1])
        strides = get_row_major_strides(self.kernel.ring_shape)
        return linearize_index([TAP[0], ring_row], strides[:2])

    @property
    def source_offset(self) -> Index:
        """Of `source_pixel` and channel `c` in the ring buffer."""
        pixel = self.source_pixel[1] - make_variable("ring_origin")
        _, channel = divmod_unsigned(C, self.kernel.channel_block)
        return self.ring_row_offset + pixel * self.kernel.channel_block + channel

    def get_load_offset(self, tile_input: TileInput, channel_offset: int) -> Index:
        """Relative to `source_offset`."""
        return tile_input.pixel[1] * self.kernel.channel_block + channel_offset


class StridedTap(NamedTuple):
    """One tap along the width of an input row. Its terms index the weights of a whole plane."""

    load: VectorLoad
    terms: list[Term]


@dataclass(frozen=True)
class ChannelsFirstLowering(TileLowering):
    kernel: "ChannelsFirstDepthwise"

    @cached_property
    def tasks(self) -> TaskGrid:
        y = self.kernel.y.view
        return TaskGrid(
            n=TaskAxis(y.get_extent(0)),
            c=TaskAxis(y.shape[1]),
            d=TaskAxis(y.shape[2]),
            row=TaskAxis(self.kernel.tile_count),
        )

    @property
    def prefetches(self) -> list[Prefetch]:
        """The bases advance by a tile's element count for each vector, and so sweep whole rows."""
        _, height, width = self.kernel.dimensions
        output_tile, w = self.kernel.output_tile, OUTPUT[2]
        row_count = output_tile * height.stride
        return self._create_prefetches(
            (ORIGIN[0], ROW * row_count, w * (row_count * width.stride)),
            (OUTPUT[0], ROW * output_tile, w * output_tile),
        )

    @property
    def max_load_start(self) -> int:
        """The largest `iw` at which a full vector lies within the input row."""
        return self.kernel.x.view.shape[WIDTH_AXIS] - self.kernel.target.vector_length

    @property
    def lane_shift(self) -> Index:
        """The shift of a border vector's accumulators after a tap that overlaps the padding."""
        return make_variable("padded_side") * self.kernel.dimensions[2].dilation

    @property
    def interior_vector_start(self) -> Index:
        kernel = self.kernel
        return min_index(OUTPUT[2], kernel.unpadded_outputs.stop - kernel.target.vector_length)

    @property
    def right_vector_start(self) -> int | None:
        """The `w` of the vector that reads the right padding, if there is one."""
        kernel, output_width = self.kernel, self.kernel.dimensions[2].output_size
        is_padded = kernel.unpadded_outputs.stop < output_width
        return output_width - kernel.target.vector_length if is_padded else None

    @property
    def strided_source_row(self) -> Index:
        """The first valid input row, to which `strided_rows` are relative."""
        return ORIGIN[1] + INPUT_START * self.kernel.tiled_dimension.dilation

    @property
    def strided_weight_offsets(self) -> range:
        """Of all taps in a plane."""
        return range(0, self.weight_strides[0], self.weight_strides[2])

    @property
    def strided_rows(self) -> dict[int, list[StridedTap]]:
        """By input index. Every other row comes first, so that consecutive rows update different
        accumulators and do not form one dependency chain."""
        _, height, width = self.kernel.dimensions
        rows, w_base = list(self.kernel.tap_groups[0].items()), make_variable("w_base")
        return {
            index: [
                StridedTap(
                    VectorLoad(
                        (index - INPUT_START) * height.dilation, w_base, kw - width.padding_before
                    ),
                    [Term(output_index, kh * width.kernel_size + kw) for output_index, kh in terms],
                )
                for kw in range(width.kernel_size)
            ]
            for index, terms in rows[1::2] + rows[::2]
        }
