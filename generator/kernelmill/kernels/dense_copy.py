"""The fallback for a view whose strides an algorithm does not support."""

from kernelmill.ir.program import Kernel
from kernelmill.ir.tensor import Layout, TensorType
from kernelmill.ir.view import InputOperand, OutputOperand, View
from kernelmill.kernels.map import create_map_kernels
from kernelmill.targets.target import Target


def copy_to_layout(target: Target, x: View, layout: Layout) -> tuple[tuple[Kernel, ...], View]:
    """The kernels that make a dense copy of x, and the copy."""
    copy = View.from_type(TensorType(x.shape, x.dtype, layout, x.batched), "copy")
    return create_map_kernels(target, InputOperand(x), OutputOperand(copy)), copy
