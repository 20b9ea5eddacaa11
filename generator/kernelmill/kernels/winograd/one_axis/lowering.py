"""The index expressions of the 1-D Winograd templates.

Variables are named after the C variables that are in scope where an expression is printed. A task
starts at the output (n, d, h, w).
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kernelmill.ir.index_expr import (
    Index,
    ceil_div_index,
    clamp_tile_extent,
    linearize_index,
    make_variables,
)
from kernelmill.kernels.winograd.axis_transform import count_active_lanes

if TYPE_CHECKING:
    from kernelmill.kernels.winograd.one_axis.few_inputs import Winograd1dFewInputs
    from kernelmill.kernels.winograd.one_axis.few_outputs import Winograd1dFewOutputs
    from kernelmill.kernels.winograd.one_axis.kernel import Winograd1d

_N, _C, _D, _H, _W, _Z, _Y, _X, _I = make_variables("n c d h w z y x i")
_POINT, _KD, _WIDTH = make_variables("point kd width")
_COLUMN, _INPUT_OFFSET = make_variables("column input_offset")
_INPUTS, _WEIGHTS, _ACCUMULATORS = make_variables("transformed_input weights accumulators")


@dataclass(frozen=True)
class _Lowering:
    kernel: "Winograd1d"

    @property
    def task_extents(self) -> list[Index]:
        """Along (n, d, w, h): consecutive tasks share input rows."""
        depth, height, width = self.kernel.spatial_tile_counts
        return [self.kernel.y.view.get_extent(0), depth, width, height]

    @property
    def task_steps(self) -> list[int]:
        depth, height, width = self.kernel.spatial_tile
        return [1, depth, width, height]

    @property
    def output_extents(self) -> list[Index]:
        """The (depth, height, width) of a task's outputs."""
        axes = zip(self.kernel.dimensions, self.kernel.spatial_tile, (_D, _H, _W), strict=True)
        return [clamp_tile_extent(axis.output_size, size, start) for axis, size, start in axes]

    @property
    def input_origin(self) -> list[Index]:
        """The (depth, height, width) coordinates of a task's first input."""
        axes = zip(self.kernel.dimensions, (_D, _H, _W), strict=True)
        return [start * axis.stride - axis.padding_before for axis, start in axes]


@dataclass(frozen=True)
class OutputVector:
    """One of the `nr` vectors in row i of the register tile that starts at channel c."""

    channel_offset: int
    accumulator_offset: Index
    lane_count: Index
    channel_limit: int | None  # the vector exists only if c is below it


@dataclass(frozen=True)
class FewInputsLowering(_Lowering):
    kernel: "Winograd1dFewInputs"
    tile_channel = _C  # the first channel of a register tile

    @property
    def plane_stride(self) -> int:
        _, row_count, row_stride = self.kernel.packed_input_shape
        return row_count * row_stride

    @property
    def plane_offset(self) -> Index:
        """Of plane z of channel c, in the packed and in the transformed input."""
        return _C * self.kernel.input_packer.channel_stride + _Z * self.plane_stride

    @property
    def input_row(self) -> list[Index]:
        """The (n, c, d, h, w, pixel count) of a task's input row (z, y)."""
        d, h, w = self.input_origin
        return [_N, 0, d + _Z, h + _Y, w, self.kernel.row_stride]

    @property
    def tile_input_offset(self) -> Index:
        """In the transformed input, for the register tile at output (z, x) of the task."""
        depth, _, width = self.kernel.dimensions
        pixel_step = 1 if self.kernel.is_deinterleaved else width.stride
        return _Z * (depth.stride * self.plane_stride) + _X * pixel_step

    @property
    def point_inputs(self) -> Index:
        return _INPUTS + _INPUT_OFFSET + _POINT * self.kernel.row_stride

    @property
    def point_accumulators(self) -> Index:
        return _ACCUMULATORS + _POINT * self.kernel.accumulator_stride

    @property
    def point_weights(self) -> Index:
        row = self.kernel.height_transform.get_weight_row(_POINT)
        return _WEIGHTS + row * self.kernel.weight_layout.matrix_strides[1]

    @property
    def next_output_offsets(self) -> list[Index]:
        """Of the same register tile in the next plane, the next channels and the next task."""
        kernel, w = self.kernel, _W + _X
        return [
            kernel.y.view.get_offset([_N, _C, _D + _Z + 1, _H, w]),
            kernel.y.view.get_offset([_N, _C + kernel.tile.channel_count, _D, _H, w]),
            kernel.y.view.get_offset([_N, 0, _D, _H + kernel.spatial_tile[1], w]),
        ]

    @property
    def output_prefetch_bytes(self) -> list[Index]:
        view, indices = self.kernel.y.view, self.kernel.output_prefetch_indices
        return [view.get_offset([0, c, 0, 0, x]) * view.dtype.size for c, x in indices]

    @property
    def output_vectors(self) -> list[OutputVector]:
        kernel, tile = self.kernel, self.kernel.tile
        channel_count = kernel.y.view.shape[1]
        is_always_full = tile.broadcasts_weights or channel_count % kernel.target.vector_length == 0
        vectors = []
        for n in range(tile.nr):
            channel_offset = n * tile.channels_per_n
            limit = channel_count - channel_offset
            is_conditional = n > 0 and channel_count % tile.channel_count != 0
            vector = OutputVector(
                channel_offset,
                linearize_index((_I, n), kernel.microkernel.accumulator_strides),
                count_active_lanes(is_always_full, limit - _C),
                limit if is_conditional else None,
            )
            vectors.append(vector)
        return vectors

    @property
    def row_limits(self) -> list[int | None]:
        """For each output row of a task: it exists only if h is below the limit."""
        height, tile_height = self.kernel.dimensions[1].output_size, self.kernel.spatial_tile[1]
        tail_height = height % tile_height or tile_height
        return [height - y if y >= tail_height else None for y in range(tile_height)]


@dataclass(frozen=True)
class FewOutputsLowering(_Lowering):
    kernel: "Winograd1dFewOutputs"

    @property
    def m_count(self) -> Index:
        """The micro-kernel's M extent for `width` pixels."""
        return ceil_div_index(_WIDTH, self.kernel.tile.pixels_per_m)

    @property
    def point_inputs(self) -> Index:
        return _INPUTS + _POINT * self.kernel.row_stride

    @property
    def point_accumulators(self) -> Index:
        """For the output channels from `column`."""
        column_offset = _COLUMN * self.kernel.output_unpacker.channel_stride
        return _ACCUMULATORS + _POINT * self.kernel.accumulator_stride + column_offset

    @property
    def weight_offset(self) -> Index:
        """In the transformed weights, for input channel c, kernel plane kd and `point`."""
        kernel = self.kernel
        row = _KD * kernel.height_transform.alpha + _POINT
        row_stride = kernel.dimensions[2].kernel_size * kernel.weight_layout.matrix_stride
        return _C // kernel.tile.kr * kernel.weight_k_stride + row * row_stride
