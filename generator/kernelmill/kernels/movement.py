"""Data movement: a view of the input if the consumers accept one, and otherwise a copy."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from math import prod

import numpy as np

from kernelmill.ir.program import Kernel
from kernelmill.ir.tensor import Layout, Shape, TensorType
from kernelmill.ir.view import InputOperand, OutputOperand, View
from kernelmill.kernels.common.registry import (
    BoundNode,
    Candidate,
    LayoutConstraint,
    register_schedules,
)
from kernelmill.kernels.map import create_map_kernels
from kernelmill.kernels.resample import create_resample_kernel
from kernelmill.ops.movement import Concat, Expand, Gather, Pad, Reshape, Slice, Transpose
from kernelmill.ops.resize import ResampleTable
from kernelmill.targets.target import Target
from kernelmill.tuning.schedule import Schedule

# A source view, and the origin of its destination in the output.
Region = tuple[View, Shape]


def _create_copy(target: Target, x: View, y: View) -> tuple[Kernel, ...]:
    return create_map_kernels(target, InputOperand(x), OutputOperand(y))


def _create_temporary(view: View, layout: Layout) -> View:
    return View.from_type(
        TensorType(view.shape, view.dtype, layout), f"{view.buffer.name} {layout}"
    )


def _get_views(
    bound_node: BoundNode[Reshape] | BoundNode[Transpose] | BoundNode[Slice],
) -> tuple[View, View]:
    return bound_node.inputs[0].view, bound_node.outputs[0].view


def _reshape_view(op: Reshape, x: View) -> View | None:
    fixed_axis_count = 2 if x.block_stride else 0
    if x.shape[:fixed_axis_count] != op.shape[:fixed_axis_count]:
        return None
    # Axes that merge under one stride form a span, and each new axis must lie within one span.
    spans: list[tuple[int, int]] = []
    for extent, stride in zip(
        x.shape[fixed_axis_count:], x.strides[fixed_axis_count:], strict=True
    ):
        if extent > 1:
            is_mergeable = bool(spans) and spans[-1][1] == extent * stride
            spans.append((extent * spans.pop()[0] if is_mergeable else extent, stride))
    strides, remaining, step = [], 1, 1
    for extent in reversed(op.shape[fixed_axis_count:]):
        if remaining == 1 and extent > 1:
            remaining, step = spans.pop()
        if remaining % extent:
            return None
        strides.append(step)
        remaining, step = remaining // extent, step * extent
    return replace(x, shape=op.shape, strides=(*x.strides[:fixed_axis_count], *reversed(strides)))


@register_schedules(Reshape, LayoutConstraint.STRIDES, alias=_reshape_view)
def generate_reshape_candidates(bound_node: BoundNode[Reshape]) -> Iterator[Candidate]:
    x, y = _get_views(bound_node)
    if source := _reshape_view(bound_node.op, x):
        kernels = _create_copy(bound_node.target, source, y)
    elif destination := _reshape_view(Reshape(x.shape), y):
        kernels = _create_copy(bound_node.target, x, destination)
    else:
        dense = _create_temporary(x, Layout.PLAIN)
        kernels = _create_copy(bound_node.target, x, dense) + _create_copy(
            bound_node.target, dense.reshape(y.shape), y
        )
    yield Candidate(Schedule("copy"), kernels)


def _transpose_view(op: Transpose, x: View) -> View | None:
    return x.transpose(op.order) if not x.block_stride or op.order[1] == 1 else None


@register_schedules(Transpose, LayoutConstraint.STRIDES, alias=_transpose_view)
def generate_transpose_candidates(bound_node: BoundNode[Transpose]) -> Iterator[Candidate]:
    x, y = _get_views(bound_node)
    order = bound_node.op.order
    if source := _transpose_view(bound_node.op, x):
        kernels = _create_copy(bound_node.target, source, y)
    elif destination := _transpose_view(Transpose(tuple(map(order.index, range(x.rank)))), y):
        kernels = _create_copy(bound_node.target, x, destination)
    else:
        unblocked = _create_temporary(x, Layout.CHANNELS_LAST)
        kernels = _create_copy(bound_node.target, x, unblocked) + _create_copy(
            bound_node.target, unblocked.transpose(order), y
        )
    yield Candidate(Schedule("copy"), kernels)


def _slice_view(op: Slice, x: View) -> View | None:
    for axis, indices in enumerate(op.ranges):
        if not x.can_slice(axis, indices.start, indices.step):
            return None
        x = x.slice(axis, indices.start, len(indices), indices.step)
    return x


@register_schedules(Slice, LayoutConstraint.STRIDES, alias=_slice_view)
def generate_slice_candidates(bound_node: BoundNode[Slice]) -> Iterator[Candidate]:
    x, y = _get_views(bound_node)
    kernels: tuple[Kernel, ...] = ()
    if not (source := _slice_view(bound_node.op, x)):  # the slice splits channel blocks
        unblocked = _create_temporary(x, Layout.CHANNELS_LAST)
        kernels, source = (
            _create_copy(bound_node.target, x, unblocked),
            _slice_view(bound_node.op, unblocked),
        )
    assert source
    yield Candidate(Schedule("copy"), kernels + _create_copy(bound_node.target, source, y))


def _expand_view(op: Expand, x: View) -> View | None:
    """None for a blocked view, whose padding lanes would be read as channels."""
    return None if x.block_stride else x.broadcast(op.shape)


@register_schedules(Expand, LayoutConstraint.STRIDES, alias=_expand_view)
def generate_expand_candidates(bound_node: BoundNode[Expand]) -> Iterator[Candidate]:
    yield Candidate(
        Schedule("copy"),
        create_map_kernels(bound_node.target, bound_node.inputs[0], bound_node.outputs[0]),
    )


def _copy_regions(target: Target, regions: Sequence[Region], y: View) -> tuple[Kernel, ...]:
    if not all(y.can_slice(1, origin[1]) for _, origin in regions if y.block_stride):
        unblocked = _create_temporary(y, Layout.CHANNELS_LAST)
        return _copy_regions(target, regions, unblocked) + _create_copy(target, unblocked, y)
    kernels: list[Kernel] = []
    for x, origin in regions:
        destination = y
        for axis, start in enumerate(origin):
            destination = destination.slice(axis, start, x.shape[axis])
        kernels += _create_copy(target, x, destination)
    return tuple(kernels)


def _get_origin(rank: int, axis: int, start: int) -> Shape:
    return tuple(start * (i == axis) for i in range(rank))


@register_schedules(Concat, LayoutConstraint.STRIDES)
def generate_concat_candidates(bound_node: BoundNode[Concat]) -> Iterator[Candidate]:
    """Inputs that were computed in place need no kernel."""
    inputs = [x.view for x in bound_node.inputs]
    y, axis = bound_node.outputs[0].view, bound_node.op.axis
    starts = accumulate((x.shape[axis] for x in inputs), initial=0)
    regions = [
        (x, _get_origin(y.rank, axis, start)) for x, start in zip(inputs, starts, strict=False)
    ]
    yield Candidate(Schedule("copy"), _copy_regions(bound_node.target, regions, y))


@register_schedules(Pad, LayoutConstraint.STRIDES)
def generate_pad_candidates(bound_node: BoundNode[Pad]) -> Iterator[Candidate]:
    op, x, y = bound_node.op, bound_node.inputs[0].view, bound_node.outputs[0]
    if op.mode != "constant":
        tables = {
            axis: ResampleTable.from_indices(np.pad(np.arange(x.shape[axis]), widths, op.mode))
            for axis, widths in enumerate(zip(op.padding_before, op.padding_after, strict=True))
            if any(widths)
        }
        yield Candidate(
            Schedule("resample"), (create_resample_kernel(bound_node.target, x, y, tables),)
        )
        return
    fill = View.from_type(TensorType(()), "padding", np.array(op.value))
    regions = [(x, op.padding_before)]
    # The two borders of an axis have the input's extents before it, and the output's after it.
    for axis in range(x.rank):
        for start, width in (
            (0, op.padding_before[axis]),
            (op.padding_before[axis] + x.shape[axis], op.padding_after[axis]),
        ):
            shape = (*x.shape[:axis], width, *y.view.shape[axis + 1 :])
            if prod(shape):
                origin = (*op.padding_before[:axis], start, *[0] * (x.rank - axis - 1))
                regions.append((fill.broadcast(shape), origin))
    yield Candidate(Schedule("copy"), _copy_regions(bound_node.target, regions, y.view))


@register_schedules(Gather, LayoutConstraint.STRIDES, epilogue=True)
def generate_gather_candidates(bound_node: BoundNode[Gather]) -> Iterator[Candidate]:
    tables = {
        axis: ResampleTable.from_indices(indices) for axis, indices in bound_node.op.indices.items()
    }
    kernel = create_resample_kernel(
        bound_node.target, bound_node.inputs[0].view, bound_node.outputs[0], tables
    )
    yield Candidate(Schedule("resample"), (kernel,))
