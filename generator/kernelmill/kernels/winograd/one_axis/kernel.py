"""The base of the two 1-D Winograd schedules.

A task computes one spatial tile. It transforms the input rows along the height, and convolves each
transformed row directly along the depth and the width. The weights use `WeightLayout`, with each
tap of the depth and the width as a separate point.
"""

from abc import abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from math import prod

from kernelmill.ir.tensor import Shape, ceil_div
from kernelmill.ir.view import InputOperand
from kernelmill.kernels.common.geometry import WindowKernel
from kernelmill.kernels.common.microkernel import RegisterTile
from kernelmill.kernels.common.prefetch import PrefetchRegion, get_prefetch_regions
from kernelmill.kernels.common.row_packing import RowPacker
from kernelmill.kernels.winograd.axis_transform import AxisTransform
from kernelmill.kernels.winograd.locality import LocalityGuard
from kernelmill.kernels.winograd.matrices import Transform
from kernelmill.kernels.winograd.weights import WeightLayout
from kernelmill.tuning.schedule import Schedule


@dataclass(frozen=True)
class Winograd1d(WindowKernel):
    weights: InputOperand  # packed, for the guard
    gains: InputOperand  # see `MeasureGains`
    transformed_weights: InputOperand
    weight_layout: WeightLayout
    tile: RegisterTile
    spatial_tile: Shape  # the output extents of a task
    error_gain: float = field(compare=False)  # for the cost model; 0 for run-time weights

    @property
    def transforms(self) -> tuple[Transform, ...]:
        return self.weight_layout.transforms

    @property
    def height_transform(self) -> Transform:
        return self.transforms[1]

    @property
    def schedule(self) -> Schedule:
        return self.tile.create_schedule("winograd_1d").with_parameters(
            spatial_tile=self.spatial_tile
        )

    @property
    def spatial_tile_counts(self) -> Shape:
        return tuple(
            ceil_div(dimension.output_size, n)
            for dimension, n in zip(self.dimensions, self.spatial_tile, strict=True)
        )

    @property
    def task_count(self) -> int:
        return self.geometry.batch * prod(self.spatial_tile_counts)

    @property
    def n_tile_count(self) -> int:
        """The number of register tiles that cover the output channels."""
        return ceil_div(self.geometry.output_channel_count, self.tile.channel_count)

    @property
    @abstractmethod
    def input_packer(self) -> RowPacker: ...

    @property
    @abstractmethod
    def row_stride(self) -> int: ...

    @property
    @abstractmethod
    def accumulator_stride(self) -> int: ...

    @property
    @abstractmethod
    def scratch_offsets(self) -> dict[str, int]: ...

    @cached_property
    def guard(self) -> LocalityGuard:
        """Its scratch starts at `transformed_input`."""
        tile_shape, channel_count = (1, self.spatial_tile[1], 1), self.geometry.output_channel_count
        return LocalityGuard(
            self.target,
            self.geometry,
            self.weights.view,
            tile_shape,
            self.spatial_tile[2],
            channel_count,
            self.input_packer.is_channels_first,
        )

    @property
    def scratch_floats(self) -> int:
        return max(
            self.scratch_offsets["end"],
            self.scratch_offsets["transformed_input"] + self.guard.scratch_floats,
        )

    @cached_property
    def axis_transforms(self) -> tuple[AxisTransform, AxisTransform]:
        """The input transform and the output transform."""
        t = self.height_transform
        row_stride = self.row_stride
        accumulator_stride = self.accumulator_stride
        input_transform = AxisTransform(t.input_formulas, t.input_size, row_stride, row_stride)
        return input_transform, AxisTransform(
            t.output_formulas, t.alpha, accumulator_stride, accumulator_stride
        )

    @cached_property
    def prefetch_regions(self) -> tuple[PrefetchRegion, ...]:
        return get_prefetch_regions(self.target, self.x, self.input_packer.channel_count)
