"""Simplifies the loop nest over a kernel's operands."""

from collections.abc import Iterable
from functools import partial
from itertools import pairwise

from kernelmill.ir.tensor import Shape
from kernelmill.ir.view import InputOperand, OutputOperand, View


def merge_axes(
    x: InputOperand, y: OutputOperand, axes: Iterable[int]
) -> tuple[InputOperand, OutputOperand]:
    """Merges each of `axes` into the next, where every view of `x` and `y` allows it."""
    for outer, inner in pairwise(axes):
        if all(view.can_merge(outer, inner) for view in x.views + y.views):
            merge = partial(View.merge, outer=outer, inner=inner)
            x, y = x.map_views(merge), y.map_views(merge)
    return x, y


def get_memory_order(view: View) -> Shape:
    """The axes, outermost first. A blocked channel axis is ordered by its block stride."""

    def get_stride(axis: int) -> float:
        if axis == 0 and view.batched:
            return float("inf")
        return view.block_stride + 0.5 if axis == 1 and view.block_stride else view.strides[axis]

    return tuple(sorted(range(view.rank), key=get_stride, reverse=True))
