"""The canonical form of a convolution or pooling problem, which has three spatial axes."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import prod

from kernelmill.ir.program import Kernel
from kernelmill.ir.tensor import C0, Shape, ceil_div
from kernelmill.ir.view import InputOperand, OutputOperand, View
from kernelmill.ops.conv import Window
from kernelmill.tuning.schedule import Schedule

CHANNEL_AXIS, WIDTH_AXIS = 1, 4  # of (n, c, d, h, w)


@dataclass(frozen=True)
class ConvDimension:
    """The convolution parameters of one spatial axis. Indices outside the input are padding."""

    output_size: int
    kernel_size: int = 1
    stride: int = 1
    dilation: int = 1
    padding_before: int = 0
    upsample: int = 1

    @property
    def effective_kernel_size(self) -> int:
        return (self.kernel_size - 1) * self.dilation + 1

    def get_input_extent(self, output_count: int) -> int:
        """The input extent that `output_count` adjacent outputs read."""
        return (output_count - 1) * self.stride + self.effective_kernel_size

    def get_unpadded_outputs(self, input_size: int) -> range:
        """The outputs whose windows contain no padding."""
        first = min(max(ceil_div(self.padding_before, self.stride), 0), self.output_size)
        end = min(
            (input_size + self.padding_before - self.effective_kernel_size) // self.stride + 1,
            self.output_size,
        )
        return range(first, max(first, end))

    def get_valid_tap_mask(self, output: int, input_size: int) -> int:
        """A bit mask of the taps of output index `output` that are not padding."""
        start = output * self.stride - self.padding_before
        return sum(
            (0 <= start + tap * self.dilation < input_size) << tap
            for tap in range(self.kernel_size)
        )

    def get_padding_fraction(self, input_size: int) -> float:
        """The fraction of all outputs' taps that are padding."""
        starts = (tap * self.dilation - self.padding_before for tap in range(self.kernel_size))
        valid_outputs = (
            range(
                max(ceil_div(-start, self.stride), 0),
                min(ceil_div(input_size - start, self.stride), self.output_size),
            )
            for start in starts
        )
        return 1 - sum(map(len, valid_outputs)) / (self.output_size * self.kernel_size)


@dataclass(frozen=True)
class Geometry:
    x: InputOperand
    y: OutputOperand
    dimensions: tuple[ConvDimension, ...]
    groups: int

    @staticmethod
    def from_window(
        x: InputOperand,
        y: OutputOperand,
        window: Window,
        kernel: Shape,
        groups: int,
        upsample: Shape = (),
    ) -> "Geometry":
        factors = upsample or (1,) * window.rank
        axes = zip(y.view.shape[2:], kernel, window.stride, window.dilation, strict=True)
        dimensions = [
            ConvDimension(
                output_size,
                kernel_size,
                stride if output_size > 1 else 1,
                dilation if kernel_size > 1 else 1,
                *rest,
            )
            for (output_size, kernel_size, stride, dilation), *rest in zip(
                axes, window.padding_before, factors, strict=True
            )
        ]
        missing_axis_count = 3 - window.rank
        insert_axes = partial(View.insert_axes, axis=2, count=missing_axis_count)
        return Geometry(
            x.map_views(insert_axes),
            y.map_views(insert_axes),
            (*[ConvDimension(1)] * missing_axis_count, *dimensions),
            groups,
        )

    @property
    def input_channel_count(self) -> int:
        """Per group."""
        return self.x.view.shape[CHANNEL_AXIS] // self.groups

    @property
    def output_channel_count(self) -> int:
        return self.y.view.shape[CHANNEL_AXIS] // self.groups

    @property
    def contiguous_channel_count(self) -> int:
        """The number of adjacent input channels in memory, if channels are the innermost axis."""
        return C0 if self.x.view.block_stride else self.x.view.shape[CHANNEL_AXIS]

    @property
    def batch(self) -> int:
        return self.y.view.shape[0]

    @property
    def tap_count(self) -> int:
        return prod(dimension.kernel_size for dimension in self.dimensions)

    @property
    def flops(self) -> int:
        return 2 * self.y.view.size * self.input_channel_count * self.tap_count

    @property
    def is_padded(self) -> bool:
        axes = zip(self.dimensions, self.x.view.shape[2:], strict=True)
        return any(
            dimension.padding_before > 0
            or dimension.get_input_extent(dimension.output_size) - dimension.padding_before
            > input_size
            for dimension, input_size in axes
        )

    @property
    def is_sparse(self) -> bool:
        """Whether the strides are so large that most of a prefetched row would be unused."""
        return any(dimension.stride > 2 for dimension in self.dimensions[1:])

    @property
    def has_aligned_groups(self) -> bool:
        """Whether each group starts at a channel block, in every blocked view."""
        operands = (self.x, self.input_channel_count), (self.y, self.output_channel_count)
        return self.groups == 1 or all(
            count % C0 == 0 or not any(view.block_stride for view in operand.views)
            for operand, count in operands
        )

    def __str__(self) -> str:
        parts = [f"{self.x.view} -> {self.y.view}"]
        for label, field, default in (
            ("kernel", "kernel_size", 0),
            ("stride", "stride", 1),
            ("dilation", "dilation", 1),
            ("padding before", "padding_before", 0),
            ("upsampled", "upsample", 1),
        ):
            values = [getattr(dimension, field) for dimension in self.dimensions]
            if any(value != default for value in values):
                parts.append(f"{label} {'x'.join(map(str, values))}")
        return ", ".join(parts + [f"{self.groups} groups"] * (self.groups > 1))

    def flatten_axes(self) -> "Geometry":
        """Merges the pointwise axes into the width, which makes rows longer."""
        x, y, dimensions = (
            self.x,
            self.y,
            [ConvDimension(self.batch), ConvDimension(1), *self.dimensions],
        )

        def is_pointwise(axis: int) -> bool:
            return dimensions[axis] == ConvDimension(x.view.shape[axis])

        for axis in (2, 3, 4):
            dimension = dimensions[axis]
            is_in_bounds = dimension.get_input_extent(dimension.output_size) <= x.view.shape[axis]
            is_vectorized = axis == x.view.inner_axis  # slicing it would make loads strided
            if (
                replace(dimension, stride=1) == ConvDimension(dimension.output_size)
                and is_in_bounds
                and not is_vectorized
            ):
                slice_axis = partial(View.slice, axis=axis, start=0, count=dimension.output_size)
                x, dimensions[axis] = (
                    x.map_views(partial(slice_axis, step=dimension.stride)),
                    ConvDimension(dimension.output_size),
                )
        for axis in (3, 2, 0):
            views = x.views + y.views
            if (
                is_pointwise(axis)
                and is_pointwise(WIDTH_AXIS)
                and all(view.can_merge(axis, WIDTH_AXIS) for view in views)
            ):
                merge = partial(View.merge, outer=axis, inner=WIDTH_AXIS)
                x, y = x.map_views(merge), y.map_views(merge)
                dimensions[axis], dimensions[WIDTH_AXIS] = (
                    ConvDimension(1),
                    ConvDimension(y.view.shape[WIDTH_AXIS]),
                )
        return Geometry(x, y, tuple(dimensions[2:]), self.groups)


@dataclass(frozen=True)
class WindowKernel(Kernel):
    """The base class of the convolution and pooling kernels."""

    x: InputOperand
    weights: InputOperand | None  # packed; None for pooling
    y: OutputOperand
    dimensions: tuple[ConvDimension, ...]
    groups: int

    @property
    @abstractmethod
    def schedule(self) -> Schedule:
        """Identifies this kernel's candidate."""

    @cached_property
    def geometry(self) -> Geometry:
        return Geometry(self.x, self.y, self.dimensions, self.groups)

    @property
    def summary(self) -> str:
        name = self.schedule.display_name
        return f"{'convolution' if self.weights else 'pool'} {self.geometry}: {name}"

    @property
    def flops(self) -> int:
        return self.geometry.flops if self.weights else 0
