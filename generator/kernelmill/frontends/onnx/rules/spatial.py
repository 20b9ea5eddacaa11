"""Convolution, pooling, resizing and grids."""

from dataclasses import replace
from fractions import Fraction
from functools import reduce
from math import floor, isfinite, prod

import numpy as np

from kernelmill import limits
from kernelmill.errors import Error, create_mismatch_error
from kernelmill.frontends.onnx.builder import Builder, Tensor, get_dtype, get_rank, get_shape
from kernelmill.frontends.onnx.call import NodeContext, register_rule
from kernelmill.ir.tensor import Array, Shape, TensorType, ceil_div
from kernelmill.ops import resize
from kernelmill.ops.conv import Conv, ConvTranspose, Window
from kernelmill.ops.grid import AffineGrid, GridSample
from kernelmill.ops.movement import Pad
from kernelmill.ops.pooling import MaxPool, SumPool


def _get_auto_pad(node: NodeContext) -> str:
    return node.get_enum_attribute("auto_pad", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))


def _get_explicit_window(node: NodeContext, kernel_size: Shape) -> Window:
    rank = get_rank(node.x) - 2
    pads, ones = node["pads"], (1,) * rank
    if not pads or _get_auto_pad(node) != "NOTSET":
        pads = (0,) * (2 * rank)
    window = Window(node["strides"] or ones, pads[:rank], pads[rank:], node["dilations"] or ones)
    window.check_input(TensorType(get_shape(node.x)))
    if len(kernel_size) != rank or node["kernel_shape"] not in (None, kernel_size):
        raise create_mismatch_error(
            "kernel", f"{rank} extents, equal to any kernel_shape", list(kernel_size)
        )
    return window


def _split_padding(window: Window, total_padding: list[int], is_same_upper: bool) -> Window:
    smaller, larger = tuple(n // 2 for n in total_padding), tuple(n - n // 2 for n in total_padding)
    before, after = (smaller, larger) if is_same_upper else (larger, smaller)
    return replace(window, padding_before=before, padding_after=after)


def _get_window(node: NodeContext, kernel_size: Shape) -> Window:
    window = _get_explicit_window(node, kernel_size)
    if not _get_auto_pad(node).startswith("SAME"):
        return window
    axes = zip(
        get_shape(node.x)[2:],
        window.stride,
        window.get_effective_kernel_size(kernel_size),
        strict=True,
    )
    total_padding = [
        max((ceil_div(n, stride) - 1) * stride + effective_size - n, 0)
        for n, stride, effective_size in axes
    ]
    return _split_padding(window, total_padding, _get_auto_pad(node) == "SAME_UPPER")


def _get_conv_inputs(node: NodeContext) -> list[Tensor]:
    return [node.get_input(i) for i in range(2 + node.has_input(2))]


@register_rule("Conv")
def _convert_conv(builder: Builder, node: NodeContext) -> Tensor:
    window = _get_window(node, get_shape(node.get_input(1))[2:])
    return builder.add_op(Conv(window, node["group"]), *_get_conv_inputs(node))


@register_rule("ConvTranspose")
def _convert_conv_transpose(builder: Builder, node: NodeContext) -> Tensor:
    size, kernel_size = get_shape(node.x)[2:], get_shape(node.get_input(1))[2:]
    window = _get_explicit_window(node, kernel_size)
    if prod(window.stride) > limits.MAX_PHASES:
        raise create_mismatch_error(
            "strides", f"a product of at most {limits.MAX_PHASES}", list(window.stride)
        )
    output_padding = node["output_padding"] or (0,) * window.rank
    output_size, is_same = node["output_shape"], _get_auto_pad(node).startswith("SAME")
    if not output_size and is_same:
        output_size = [n * stride for n, stride in zip(size, window.stride, strict=True)]
    if output_size:
        axes = zip(
            size,
            window.stride,
            window.get_effective_kernel_size(kernel_size),
            output_padding,
            output_size,
            strict=True,
        )
        total_padding = [
            (n - 1) * stride + effective_size + extension - m
            for n, stride, effective_size, extension, m in axes
        ]
        window = _split_padding(window, total_padding, _get_auto_pad(node) == "SAME_UPPER")
        if not is_same:  # ONNX's reference and ONNX Runtime extend the output only at its end.
            before = tuple(max(n, 0) for n in window.padding_before)
            after = tuple(total - n for total, n in zip(total_padding, before, strict=True))
            window = replace(window, padding_before=before, padding_after=after)
    return _add_conv_transpose(builder, node, window, output_padding)


def _add_conv_transpose(
    builder: Builder, node: NodeContext, window: Window, output_padding: Shape
) -> Tensor:
    """A negative pad in `window` extends the output with elements that hold only the bias."""
    leading = tuple(max(-n, 0) for n in window.padding_before)
    trailing = tuple(
        extension + max(-n, 0)
        for extension, n in zip(output_padding, window.padding_after, strict=True)
    )
    before, after = (
        tuple(max(n, 0) for n in pads) for pads in (window.padding_before, window.padding_after)
    )
    op = ConvTranspose(
        replace(window, padding_before=before, padding_after=after), trailing, node["group"]
    )
    if not any(leading):
        return builder.add_op(op, *_get_conv_inputs(node))
    y = builder.add_op(op, builder.cast_to_f32(node.x), node.get_input(1))
    y = builder.add_op(Pad((0, 0, *leading), (0,) * get_rank(y)), y)
    if node.has_input(2):
        y = builder.add_pointwise(
            "add", y, builder.reshape(node.get_input(2), (get_shape(y)[1], *[1] * window.rank))
        )
    return builder.cast(y, get_dtype(node.x))


def _get_pool_windows(node: NodeContext) -> tuple[Window, Window]:
    """Returns the declared window, and the window with the padding that implements ceil_mode."""
    kernel_size = node["kernel_shape"]
    window = _get_window(node, kernel_size)
    if not node["ceil_mode"] or _get_auto_pad(node) != "NOTSET":
        return window, window
    after = []
    axes = (
        get_shape(node.x)[2:],
        window.stride,
        window.padding_before,
        window.padding_after,
        window.get_effective_kernel_size(kernel_size),
    )
    for n, stride, low, high, effective_size in zip(*axes, strict=True):
        last_start = ceil_div(low + n + high - effective_size, stride) * stride
        if last_start >= low + n:  # no window starts in the padding at the end
            last_start -= stride
        after.append(max(last_start + effective_size - low - n, 0))
    return window, replace(window, padding_after=tuple(after))


@register_rule("MaxPool")
def _convert_max_pool(builder: Builder, node: NodeContext) -> Tensor:
    node.ignore_attributes("storage_order")  # applies only to the Indices output
    return builder.add_op(MaxPool(_get_pool_windows(node)[1], node["kernel_shape"]), node.x)


@register_rule("AveragePool")
def _convert_average_pool(builder: Builder, node: NodeContext) -> Tensor:
    (explicit_window, window), kernel_size = _get_pool_windows(node), node["kernel_shape"]
    total = builder.add_op(SumPool(window, kernel_size), builder.cast_to_f32(node.x))
    counts: list[Array] = []
    for i, (n, m) in enumerate(zip(get_shape(node.x)[2:], get_shape(total)[2:], strict=True)):
        builder.reserve_array((m, kernel_size[i]))
        starts = np.arange(m) * window.stride[i] - window.padding_before[i]
        input_indices = starts[:, None] + np.arange(kernel_size[i]) * window.dilation[i]
        # The elements that ceil_mode adds beyond the padding never count.
        low, high = (
            (-explicit_window.padding_before[i], n + explicit_window.padding_after[i])
            if node["count_include_pad"]
            else (0, n)
        )
        count = ((low <= input_indices) & (input_indices < high)).sum(1, np.float32)
        counts.append(count[:1] if (count == count[0]).all() else count)
    builder.reserve_array([len(count) for count in counts])
    mean = builder.add_pointwise("mul", total, 1 / reduce(np.multiply.outer, counts))
    return builder.cast(mean, get_dtype(node.x))


@register_rule("Resize")
def _convert_resize(builder: Builder, node: NodeContext) -> Tensor:
    node.ignore_attributes("extrapolation_value")  # like input roi, only for tf_crop_and_resize
    input_shape = get_shape(node.x)
    axes = node.normalize_axes(node["axes"] or range(len(input_shape)))
    shape, scales = list(input_shape), [1.0] * len(input_shape)
    resized = _compute_extents_and_scales(node, [input_shape[axis] for axis in axes])
    for axis, (extent, scale) in zip(axes, resized, strict=True):
        shape[axis], scales[axis] = extent, scale
    op = resize.Resize(
        tuple(shape),
        tuple(scales),
        input_shape,
        node.get_enum_attribute("mode", resize.MODES),
        node.get_enum_attribute("coordinate_transformation_mode", resize.COORDINATES),
        node.get_enum_attribute("nearest_mode", resize.ROUNDINGS),
        node["cubic_coeff_a"],
        bool(node["exclude_outside"]),
        bool(node["antialias"]),
    )
    return builder.add_op(op, node.x)


def _compute_extents_and_scales(node: NodeContext, extents: list[int]) -> list[tuple[int, float]]:
    """Returns the output extent and the scale for each of `extents`."""
    policy = node.get_enum_attribute(
        "keep_aspect_ratio_policy", ("stretch", "not_larger", "not_smaller"), "stretch"
    )
    if node.has_input(2) == node.has_input(3):
        raise Error("expected exactly one of the inputs scales and sizes")
    requested = node.get_integers(3) if node.has_input(3) else node.get_constant(2).ravel().tolist()
    if len(requested) != len(extents) or not all(isfinite(n) and n > 0 for n in requested):
        raise create_mismatch_error(
            "scales or sizes", f"{len(extents)} positive values", list(requested)
        )
    pairs = list(zip(extents, requested, strict=True))
    if node.has_input(2):
        # The product is taken in f32, as runtimes do: 10 * 0.7f is 7, where a double gives 6.
        return [
            (n if s == 1 else floor(np.float32(n) * np.float32(s)), _recover_ratio(s))
            for n, s in pairs
        ]
    if policy == "stretch":
        return [(m, m / n) for n, m in pairs]
    scale = (min if policy == "not_larger" else max)(Fraction(m, n) for n, m in pairs)
    return [(floor(n * scale + Fraction(1, 2)), float(scale)) for n in extents]


def _recover_ratio(scale: float) -> float:
    """The ratio of small integers that rounds to the float32 `scale`, such as 1/5 for 0.2f.

    Dividing by 0.2f itself gives coordinates just below 5, 10, ..., which round to other indices.
    """
    ratios = (float(Fraction(scale).limit_denominator(2**bits)) for bits in range(24))
    return next((ratio for ratio in ratios if np.float32(ratio) == np.float32(scale)), scale)


@register_rule("AffineGrid")
def _convert_affine_grid(builder: Builder, node: NodeContext) -> Tensor:
    size = node.get_integers(1)
    if size[:1] != get_shape(node.x)[:1]:
        raise create_mismatch_error(
            "size", f"the batch of theta, {list(get_shape(node.x))}", list(size)
        )
    return builder.add_op(AffineGrid(size[2:], bool(node["align_corners"])), node.x)


@register_rule("GridSample")
def _convert_grid_sample(builder: Builder, node: NodeContext) -> Tensor:
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(node["mode"], node["mode"])
    op = GridSample(mode, node["padding_mode"], bool(node["align_corners"]))
    return builder.add_op(op, node.x, node.get_input(1))
