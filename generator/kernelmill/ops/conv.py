"""Convolution and its transpose, in one to three spatial dimensions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kernelmill.errors import create_mismatch_error
from kernelmill.ir.graph import Op
from kernelmill.ir.tensor import Array, Shape, TensorType
from kernelmill.limits import MAX_EXTENT


@dataclass(frozen=True)
class Window:
    """The parameters of a sliding window, with one entry for each spatial axis."""

    stride: Shape
    padding_before: Shape
    padding_after: Shape
    dilation: Shape

    @staticmethod
    def create_unit(rank: int) -> "Window":
        return Window((1,) * rank, (0,) * rank, (0,) * rank, (1,) * rank)

    @property
    def rank(self) -> int:
        return len(self.stride)

    def check_input(self, x: TensorType) -> None:
        if x.rank != self.rank + 2 or not 1 <= self.rank <= 3:
            raise create_mismatch_error(
                "input", f"{min(max(self.rank, 1), 3) + 2} axes", list(x.shape)
            )
        for name, values, minimum in (
            ("stride", self.stride, 1),
            ("padding", self.padding_before, 0),
            ("padding", self.padding_after, 0),
            ("dilation", self.dilation, 1),
        ):
            if len(values) != self.rank or not all(minimum <= v <= MAX_EXTENT for v in values):
                expected = f"{self.rank} values from {minimum} to {MAX_EXTENT}"
                raise create_mismatch_error(name, expected, list(values))

    def get_effective_kernel_size(self, kernel_size: Shape) -> Shape:
        """The input extent that one dilated window covers."""
        return tuple((k - 1) * d + 1 for k, d in zip(kernel_size, self.dilation, strict=True))

    def get_output_size(self, size: Shape, kernel_size: Shape) -> Shape:
        padded_size = [
            n + a + b for n, a, b in zip(size, self.padding_before, self.padding_after, strict=True)
        ]
        effective_size = self.get_effective_kernel_size(kernel_size)
        if any(n < r for n, r in zip(padded_size, effective_size, strict=True)):
            raise create_mismatch_error(
                "input", f"a padded size of at least {list(effective_size)}", padded_size
            )
        return tuple(
            (n - r) // s + 1
            for n, r, s in zip(padded_size, effective_size, self.stride, strict=True)
        )

    def enumerate_taps(
        self, kernel_size: Shape, output_size: Shape
    ) -> Iterator[tuple[Shape, tuple[slice, ...]]]:
        """Each tap, with the slices of a padded (N, C, ...) array that it reads."""
        for tap in np.ndindex(*kernel_size):
            axes = zip(tap, output_size, self.stride, self.dilation, strict=True)
            slices = (slice(k * d, k * d + (n - 1) * s + 1, s) for k, n, s, d in axes)
            yield tap, (slice(None), slice(None), *slices)

    def pad(self, x: Array, value: float = 0.0) -> Array:
        widths = [(0, 0), (0, 0), *zip(self.padding_before, self.padding_after, strict=True)]
        return np.pad(x, widths, constant_values=value)


@dataclass(frozen=True)
class Conv(Op):
    """Inputs: x (N, Ci, ...), weight (Co, Ci / groups, ...) and, optionally, bias (Co)."""

    window: Window
    groups: int = 1
    relaxed_accuracy: bool = False  # an f32 result may use the tolerance of the 16-bit types
    upsample: Shape = ()  # x is first repeated this many times along each spatial axis

    def infer_types(self, inputs: Sequence[TensorType]) -> tuple[TensorType, ...]:
        x, weight = inputs[:2]
        _check_inputs(self.window, self.groups, x, weight)
        if weight.shape[0] % self.groups:
            expected = f"a divisor of the {weight.shape[0]} output channels"
            raise create_mismatch_error("groups", expected, self.groups)
        if weight.shape[1] * self.groups != x.shape[1]:
            expected = f"{x.shape[1] // self.groups} input channels in each group"
            raise create_mismatch_error("weight", expected, weight.shape[1])
        _check_bias(inputs[2:], weight.shape[0])
        size = tuple(n * f for n, f in zip(x.shape[2:], self.upsample_factors, strict=True))
        size = self.window.get_output_size(size, weight.shape[2:])
        return (replace(x, shape=(x.shape[0], weight.shape[0], *size)),)

    @property
    def upsample_factors(self) -> Shape:
        return self.upsample or (1,) * self.window.rank

    def compute_reference(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        weight = inputs[1]
        x, size = self._upsample_and_pad(inputs[0], weight.shape[2:])
        y = np.zeros((len(x), len(weight), *size))
        for tap, slices in self.window.enumerate_taps(weight.shape[2:], size):
            matrix = _get_tap_weights(weight, tap).reshape(self.groups, -1, weight.shape[1])
            y += _multiply_groups(matrix, x[slices])
        return (_add_bias(y, inputs[2:]),)

    def compute_magnitudes(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        return self.compute_reference([np.abs(array) for array in inputs])

    def compute_locality_scale(self, inputs: Sequence[Array]) -> Array:
        x, weight = inputs[:2]
        x, size = self._upsample_and_pad(_reduce_group_max(x, self.groups), weight.shape[2:])
        window_max = np.zeros((len(x), self.groups, *size))
        for _, slices in self.window.enumerate_taps(weight.shape[2:], size):
            np.maximum(window_max, x[slices], out=window_max)
        return _scale_by_weights(window_max, np.abs(weight).reshape(len(weight), -1).sum(1))

    def _upsample_and_pad(self, x: Array, kernel_size: Shape) -> tuple[Array, Shape]:
        """The array that the windows read, and the output's spatial size."""
        for axis, factor in enumerate(self.upsample, 2):
            x = x.repeat(factor, axis)
        return self.window.pad(x), self.window.get_output_size(x.shape[2:], kernel_size)


@dataclass(frozen=True)
class ConvTranspose(Op):
    """Inputs: x (N, Ci, ...), weight (Ci, Co / groups, ...) and, optionally, bias (Co).

    The window's padding is cropped from the output, which `output_padding` extends at the end of
    each axis.
    """

    window: Window
    output_padding: Shape
    groups: int = 1

    def infer_types(self, inputs: Sequence[TensorType]) -> tuple[TensorType, ...]:
        x, weight = inputs[:2]
        _check_inputs(self.window, self.groups, x, weight)
        if weight.shape[0] != x.shape[1]:
            raise create_mismatch_error("weight", f"{x.shape[1]} input channels", weight.shape[0])
        if len(self.output_padding) != self.window.rank or min(self.output_padding) < 0:
            expected = f"{self.window.rank} values of at least 0"
            raise create_mismatch_error("output_padding", expected, list(self.output_padding))
        channel_count = weight.shape[1] * self.groups
        _check_bias(inputs[2:], channel_count)
        uncropped_size = self._get_uncropped_size(x.shape[2:], weight.shape[2:])
        axes = zip(
            uncropped_size, self.window.padding_before, self.window.padding_after, strict=True
        )
        return (replace(x, shape=(x.shape[0], channel_count, *(n - a - b for n, a, b in axes))),)

    def _get_uncropped_size(self, size: Shape, kernel_size: Shape) -> Shape:
        axes = zip(
            size,
            self.window.stride,
            self.window.get_effective_kernel_size(kernel_size),
            self.output_padding,
            strict=True,
        )
        return tuple((n - 1) * s + r + e for n, s, r, e in axes)

    def compute_reference(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        x, weight = inputs[:2]
        uncropped_size = self._get_uncropped_size(x.shape[2:], weight.shape[2:])
        y = np.zeros((len(x), weight.shape[1] * self.groups, *uncropped_size))
        for tap, slices in self.window.enumerate_taps(weight.shape[2:], x.shape[2:]):
            matrix = _get_tap_weights(weight, tap).reshape(self.groups, -1, weight.shape[1])
            y[slices] += _multiply_groups(matrix.swapaxes(1, 2), x)
        return (_add_bias(self._crop_padding(y), inputs[2:]),)

    def compute_magnitudes(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        return self.compute_reference([np.abs(array) for array in inputs])

    def compute_locality_scale(self, inputs: Sequence[Array]) -> Array:
        x, weight = _reduce_group_max(inputs[0], self.groups), inputs[1]
        window_max = np.zeros(
            (len(x), self.groups, *self._get_uncropped_size(x.shape[2:], weight.shape[2:]))
        )
        for _, slices in self.window.enumerate_taps(weight.shape[2:], x.shape[2:]):
            window_max[slices] = np.maximum(window_max[slices], x)
        grouped = np.abs(weight).reshape(
            self.groups, len(weight) // self.groups, weight.shape[1], -1
        )
        return _scale_by_weights(self._crop_padding(window_max), grouped.sum((1, 3)).reshape(-1))

    def _crop_padding(self, y: Array) -> Array:
        axes = zip(y.shape[2:], self.window.padding_before, self.window.padding_after, strict=True)
        return y[:, :, *(slice(before, size - after) for size, before, after in axes)]


def _check_inputs(window: Window, groups: int, x: TensorType, weight: TensorType) -> None:
    window.check_input(x)
    if weight.rank != x.rank:
        raise create_mismatch_error("weight", f"{x.rank} axes", list(weight.shape))
    if groups < 1 or x.shape[1] % groups:
        raise create_mismatch_error(
            "groups", f"a divisor of the {x.shape[1]} input channels", groups
        )


def _check_bias(bias: Sequence[TensorType], channel_count: int) -> None:
    if bias and bias[0].shape != (channel_count,):
        raise create_mismatch_error("bias", f"shape [{channel_count}]", list(bias[0].shape))


def _get_tap_weights(weight: Array, tap: Shape) -> Array:
    return np.asarray(np.moveaxis(weight, (0, 1), (-2, -1))[tap])


def _multiply_groups(matrix: Array, x: Array) -> Array:
    """Multiplies each group of channels by its slice of `matrix` (groups, Co, Ci)."""
    grouped = np.ascontiguousarray(x).reshape(len(x), len(matrix), matrix.shape[2], -1)
    product: Array = np.ascontiguousarray(matrix) @ grouped
    return product.reshape(len(x), -1, *x.shape[2:])


def _reduce_group_max(x: Array, groups: int) -> Array:
    """max|x| over the channels of each group: (N, groups, ...)."""
    return np.asarray(np.abs(x).reshape(len(x), groups, -1, *x.shape[2:]).max(2))


def _scale_by_weights(window_max: Array, weight_sums: Array) -> Array:
    """Multiplies (N, groups, ...) by the sum|w| of each output channel, giving (N, Co, ...)."""
    per_channel = window_max.repeat(len(weight_sums) // window_max.shape[1], 1)
    return per_channel * weight_sums.reshape(-1, *[1] * (window_max.ndim - 2))


def _add_bias(y: Array, bias: Sequence[Array]) -> Array:
    return y + bias[0].reshape(-1, *[1] * (y.ndim - 2)) if bias else y
