"""Matrix multiplication as a 1x1 convolution, whose pixels are the rows of the first matrix."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from kernelmill.ir.program import Kernel
from kernelmill.ir.view import InputOperand, OutputOperand, View
from kernelmill.kernels.common.geometry import Geometry
from kernelmill.kernels.common.registry import (
    BoundNode,
    Candidate,
    LayoutConstraint,
    register_schedules,
)
from kernelmill.kernels.gemm.direct.search import generate_direct_candidates
from kernelmill.kernels.gemm.gemv import generate_gemv_candidates
from kernelmill.ops.conv import Window
from kernelmill.ops.matmul import MatMul
from kernelmill.targets.target import Target
from kernelmill.tuning.schedule import Schedule

_RANK = 5  # three batch axes, which become n, d and h


@register_schedules(MatMul, LayoutConstraint.STRIDES, epilogue=True)
def generate_matmul_candidates(bound_node: BoundNode[MatMul]) -> Iterator[Candidate]:
    (y,) = bound_node.outputs
    insert_axes = partial(View.insert_axes, axis=0)
    y = y.map_views(partial(insert_axes, count=max(0, _RANK - y.view.rank)))
    a, b = (operand.view for operand in bound_node.inputs)
    a = a.broadcast((*y.view.shape[:-1], a.shape[-1]))
    b = insert_axes(b, count=y.view.rank - b.rank)
    if y.view.rank == _RANK:
        yield from _generate_gemm_candidates(bound_node.target, a, b, y)
        return
    b = b.broadcast((*y.view.shape[:-_RANK], *b.shape[-_RANK:]))
    kernels: list[Kernel] = []
    for index in np.ndindex(*y.view.shape[:-_RANK]):
        select = partial(_select_batch_element, index=index)
        candidates = _generate_gemm_candidates(
            bound_node.target, select(a), select(b), y.map_views(select)
        )
        kernels += min(candidates, key=lambda candidate: candidate.cycles).kernels
    yield Candidate(Schedule("gemm_per_batch"), tuple(kernels))


def _select_batch_element(view: View, index: tuple[int, ...]) -> View:
    for axis, position in enumerate(index):
        view = view.slice(axis, position, 1)
    return view.transpose(range(len(index), view.rank))


def _generate_gemm_candidates(
    target: Target, a: View, b: View, y: OutputOperand
) -> Iterator[Candidate]:
    to_image = partial(View.transpose, order=(0, 4, 1, 2, 3))
    geometry = Geometry.from_window(
        InputOperand(to_image(a)), y.map_views(to_image), Window.create_unit(3), (1, 1, 1), 1
    )
    weight = b.transpose((4, 3, 0, 1, 2)).insert_axes(2, 3)
    has_batched_weights = any(count > 1 for count in b.shape[:3])
    yield from generate_direct_candidates(
        target, geometry, weight, has_batched_weights=has_batched_weights
    )
    if not has_batched_weights:
        yield from generate_gemv_candidates(target, geometry, weight)
