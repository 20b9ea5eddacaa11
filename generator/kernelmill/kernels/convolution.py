"""Generates the candidates of convolution, transposed convolution and pooling."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from math import gcd

import numpy as np

from kernelmill.ir.expr import IDENTITY, make_operand
from kernelmill.ir.program import Kernel
from kernelmill.ir.tensor import DType, Layout, Shape, TensorType, ceil_div
from kernelmill.ir.view import InputOperand, OutputOperand, View
from kernelmill.kernels.common.geometry import CHANNEL_AXIS, WIDTH_AXIS, Geometry
from kernelmill.kernels.common.registry import (
    BoundNode,
    Candidate,
    LayoutConstraint,
    filter_candidates,
    register_schedules,
)
from kernelmill.kernels.common.weight_packing import split_weight_groups
from kernelmill.kernels.depthwise.output_stationary.search import generate_depthwise_candidates
from kernelmill.kernels.depthwise.sliding_window.search import generate_sliding_window_candidates
from kernelmill.kernels.gemm.direct.search import generate_direct_candidates
from kernelmill.kernels.gemm.gemv import generate_gemv_candidates
from kernelmill.kernels.gemm.indirect.search import generate_indirect_candidates
from kernelmill.kernels.gemm.pointwise import generate_pointwise_candidates
from kernelmill.kernels.map import create_map_kernels
from kernelmill.kernels.winograd.search import generate_winograd_candidates
from kernelmill.ops.conv import Conv, ConvTranspose, Window
from kernelmill.ops.pooling import MaxPool, Pool
from kernelmill.targets.target import Target
from kernelmill.tuning.schedule import Schedule

MIN_UNTRANSPOSED_WIDTH = 2  # in vectors; shorter rows are transposed as whole planes
MAX_COPY_SIZE = 4  # in multiples of L2; bounds the workspace for any image size

# The algorithms of a convolution's schedules.
ALGORITHM_NAMES = (
    "depthwise",
    "direct",
    "gemv",
    "indirect",
    "pointwise_gemm",
    "sliding_window",
    "winograd",
    "winograd_1d",
)


@register_schedules(Conv, LayoutConstraint.CHANNELS, prologue=True, epilogue=True)
def generate_conv_candidates(bound_node: BoundNode[Conv]) -> Iterator[Candidate]:
    target, x, y = bound_node.target, bound_node.inputs[0], _fuse_bias(bound_node)
    op, weight = _trim_padding_taps(bound_node)
    kernel, weight = weight.shape[2:], split_weight_groups(weight, op.groups)
    geometry = Geometry.from_window(x, y, op.window, kernel, op.groups, op.upsample)
    relaxed_accuracy = op.relaxed_accuracy or y.view.dtype is not DType.F32
    for generate in (generate_winograd_candidates, _generate_transposed_layout_candidates):
        yield from generate(target, geometry, weight, relaxed_accuracy, bound_node.is_tuned)
    yield from generate_gemv_candidates(target, geometry, weight)
    upsampling: tuple[Kernel, ...] = ()
    if op.upsample:
        upsampling, x = _create_upsampling(target, x, op.upsample)
        geometry = Geometry.from_window(x, y, op.window, kernel, op.groups)
    for candidate in _generate_non_winograd_candidates(target, geometry, weight):
        yield Candidate(candidate.schedule, upsampling + candidate.kernels)


def _generate_transposed_layout_candidates(
    target: Target, geometry: Geometry, weight: View, relaxed_accuracy: bool, is_tuned: bool
) -> Iterator[Candidate]:
    """Winograd on channels-last copies, because short rows transpose faster as whole planes."""

    def create_copy(view: View) -> View | None:
        type, vector_length = (
            TensorType(view.shape, layout=Layout.CHANNELS_LAST),
            target.vector_length,
        )
        has_short_rows = (
            view.inner_axis != CHANNEL_AXIS
            and view.shape[WIDTH_AXIS] < MIN_UNTRANSPOSED_WIDTH * vector_length
        )
        is_small = type.nbytes <= MAX_COPY_SIZE * target.l2_bytes and not view.batched
        is_profitable = (
            has_short_rows and is_small and 1 < vector_length <= 2 * view.shape[CHANNEL_AXIS]
        )
        return View.from_type(type, "channels-last copy") if is_profitable else None

    has_spatial_operands = any(view.strides[WIDTH_AXIS] for view in geometry.y.fused_operands)
    x = create_copy(geometry.x.view)
    y = None if has_spatial_operands else create_copy(geometry.y.view)
    if not x and not y:
        return
    input_copy = create_map_kernels(target, geometry.x, OutputOperand(x)) if x else ()
    output_copy = (
        create_map_kernels(target, InputOperand(y), OutputOperand(geometry.y.view)) if y else ()
    )
    input_operand = InputOperand(x) if x else geometry.x
    output_operand = replace(geometry.y, view=y or geometry.y.view)
    for candidate in generate_winograd_candidates(
        target,
        replace(geometry, x=input_operand, y=output_operand),
        weight,
        relaxed_accuracy,
        is_tuned,
    ):
        schedule = candidate.schedule.with_parameters(transpose_layout=True)
        yield Candidate(schedule, input_copy + candidate.kernels + output_copy)


def _trim_padding_taps(bound_node: BoundNode[Conv]) -> tuple[Conv, View]:
    """Removes the taps that read only padding, as most do at a causal convolution's first frame."""
    op, y = bound_node.op, bound_node.outputs[0].view
    x, weight = (operand.view for operand in bound_node.inputs[:2])
    data, window, padding_before = weight.buffer.data, op.window, list(op.window.padding_before)
    if data is None or op.upsample:
        return op, weight
    for i, (stride, step) in enumerate(zip(window.stride, window.dilation, strict=True)):
        size, kernel_size, output_size = (view.shape[2 + i] for view in (x, weight, y))
        first = max(0, ceil_div(padding_before[i] - (output_size - 1) * stride, step))
        count = min(kernel_size, (padding_before[i] + size - 1) // step + 1) - first
        # Zero times a weight that is not finite would be a NaN.
        if (
            0 < count < kernel_size
            and first * step <= padding_before[i]
            and np.isfinite(data).all()
        ):
            weight, padding_before[i] = (
                weight.slice(2 + i, first, count),
                padding_before[i] - first * step,
            )
    return replace(op, window=replace(window, padding_before=tuple(padding_before))), weight


def _generate_non_winograd_candidates(
    target: Target, geometry: Geometry, weight: View | None, reduction_op: str = "fma"
) -> Iterator[Candidate]:
    yield from generate_direct_candidates(target, geometry, weight, reduction_op)
    yield from generate_sliding_window_candidates(target, geometry, weight, reduction_op)
    yield from generate_depthwise_candidates(target, geometry, weight, reduction_op)
    if weight:
        yield from generate_indirect_candidates(target, geometry, weight)
        yield from generate_pointwise_candidates(target, geometry, weight)


def _fuse_bias(bound_node: BoundNode[Conv] | BoundNode[ConvTranspose]) -> OutputOperand:
    (y,) = bound_node.outputs
    if len(bound_node.inputs) < 3:
        return y
    bias = bound_node.inputs[2].view.insert_axes(1, y.view.rank - 2)
    return y.prepend_expr(IDENTITY + make_operand(1), bias)


def _create_upsampling(
    target: Target, x: InputOperand, factors: Shape
) -> tuple[tuple[Kernel, ...], InputOperand]:
    assert not x.view.batched  # only a model upsamples, and its batch is fixed
    batch_size, channel_count, *size = x.view.shape
    shape = (
        batch_size,
        channel_count,
        *(extent * factor for extent, factor in zip(size, factors, strict=True)),
    )
    upsampled = View.from_type(TensorType(shape, layout=Layout.CHANNELS_LAST), "upsampled")
    split_view = upsampled
    for axis, extent in reversed([*enumerate(size, 2)]):
        split_view = split_view.split(axis, extent, to=axis)
        x = x.map_views(partial(View.insert_axes, axis=axis + 1, count=1))
    return create_map_kernels(target, x, OutputOperand(split_view)), InputOperand(upsampled)


@register_schedules(ConvTranspose, LayoutConstraint.CHANNELS, prologue=True, epilogue=True)
def generate_transposed_conv_candidates(
    bound_node: BoundNode[ConvTranspose],
) -> Iterator[Candidate]:
    """Each phase, the outputs with equal indices modulo the stride, is a convolution with a subset
    of the taps."""
    op, y = bound_node.op, _fuse_bias(bound_node)
    strides = zip(op.window.stride, y.view.shape[2:], strict=True)
    phases = product(*(range(min(stride, size)) for stride, size in strides))
    choices = [
        sorted(
            _generate_phase_candidates(bound_node, y, phase), key=lambda candidate: candidate.cycles
        )
        for phase in phases
    ]
    schedule = Schedule("phase_decomposition")
    if bound_node.algorithm:
        matches = [filter_candidates(options, bound_node.algorithm) for options in choices]
        choices = [matching or options for matching, options in zip(matches, choices, strict=True)]
        if any(matches):
            schedule = schedule.with_parameters(phase_algorithm=bound_node.algorithm)
    for objective, select in (
        ("min_cycles", _select_fastest),
        ("min_scratch", _select_min_scratch),
    ):
        kernels = tuple(kernel for options in choices for kernel in select(options).kernels)
        yield Candidate(schedule.with_parameters(objective=objective), kernels)


def _select_fastest(options: list[Candidate]) -> Candidate:
    return options[0]


def _select_min_scratch(options: list[Candidate]) -> Candidate:
    return min(
        options, key=lambda candidate: max(kernel.scratch_floats for kernel in candidate.kernels)
    )


def _generate_phase_candidates(
    bound_node: BoundNode[ConvTranspose], y: OutputOperand, phase: Shape
) -> Iterable[Candidate]:
    op, x, weight = bound_node.op, bound_node.inputs[0], bound_node.inputs[1].view
    window = op.window
    padding_before, dilation = [], []
    for axis, start in enumerate(phase):
        stride, step, shift = (
            window.stride[axis],
            window.dilation[axis],
            start + window.padding_before[axis],
        )
        count = ceil_div(y.view.shape[axis + 2] - start, stride)
        y = y.map_views(partial(View.slice, axis=axis + 2, start=start, count=count, step=stride))
        taps = [tap for tap in range(weight.shape[axis + 2]) if (shift - tap * step) % stride == 0]
        divisor = gcd(stride, step)
        if taps:  # the last tap reads the first input
            weight = weight.slice(axis + 2, taps[-1], len(taps), -stride // divisor)
            padding_before.append((taps[-1] * step - shift) // stride)
            dilation.append(step // divisor)
    if len(padding_before) < window.rank:
        zero = InputOperand(View.from_type(TensorType(()), "zero", np.zeros(())))
        return [Candidate(Schedule("bias"), create_map_kernels(bound_node.target, zero, y))]
    phase_window = replace(
        Window.create_unit(window.rank),
        padding_before=tuple(padding_before),
        dilation=tuple(dilation),
    )
    geometry = Geometry.from_window(x, y, phase_window, weight.shape[2:], op.groups)
    weight = split_weight_groups(weight, op.groups).transpose((1, 0, 2, 3, 4, 5))
    relaxed_accuracy = y.view.dtype is not DType.F32
    return [
        *generate_winograd_candidates(
            bound_node.target, geometry, weight, relaxed_accuracy, is_tuned=False
        ),
        *generate_direct_candidates(bound_node.target, geometry, weight),
    ]


@register_schedules(Pool, LayoutConstraint.CHANNELS, prologue=True, epilogue=True)
def generate_pool_candidates(bound_node: BoundNode[Pool]) -> Iterator[Candidate]:
    op, (x,), (y,) = bound_node.op, bound_node.inputs, bound_node.outputs
    geometry = Geometry.from_window(x, y, op.window, op.kernel_size, groups=x.view.shape[1])
    return _generate_non_winograd_candidates(
        bound_node.target, geometry, None, "max" if isinstance(op, MaxPool) else "add"
    )
