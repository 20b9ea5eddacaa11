"""Prints numbers, vector accesses and elementwise expressions as C, for the kernel templates."""

import math
from collections.abc import Sequence

import numpy as np

from kernelmill.codegen.template_indices import TemplateIndex, format_offset
from kernelmill.ir.expr import Expr
from kernelmill.ir.tensor import C0, DType
from kernelmill.ir.view import AccessPattern, Operand, View


def format_float(value: float) -> str:
    """The nearest float, as a literal."""
    with np.errstate(over="ignore"):
        single = np.float32(float(value))
    if math.isnan(single):
        return "NAN"
    if math.isinf(single):
        return "INFINITY" if single > 0 else "-INFINITY"
    return f"{single!s}f"


def format_identity(reduction_op: str) -> str:
    """The identity value of `reduction_op`, as a vector."""
    value = {"fma": 0, "add": 0, "max": -math.inf, "min": math.inf}[reduction_op]
    return f"km_splat({format_float(value)})"


def get_c_type(source: View | DType) -> str:
    dtype = source if isinstance(source, DType) else source.dtype
    return "float" if dtype is DType.F32 else "uint16_t"


def get_index_names(view: View) -> list[str]:
    return get_numbered_names("i", view.rank)


def get_numbered_names(stem: str, count: int) -> list[str]:
    return [f"{stem}{i}" for i in range(count)]


def format_load(view: View, pointer: str, indices: Sequence[TemplateIndex], axis: int) -> str:
    """The vector that starts at `indices` and runs along `axis` for `lanes` elements."""
    address = f"{pointer} + {format_offset(view, indices)}".removesuffix(" + 0")
    pattern = view.get_access_pattern(axis)
    if pattern is AccessPattern.BROADCAST:
        return f"km_splat(km_read_{view.dtype}({address}))"
    if pattern is AccessPattern.STRIDED:
        return f"km_load_strided_{view.dtype}({address}, {view.strides[axis]}, (int)lanes)"
    if view.padded and axis == 1:
        return f"km_load_{view.dtype}({address})"
    return f"km_load_partial({view.dtype}, {address}, lanes)"


def format_loads(pointer: str, dtype: DType, stride: int, count: int) -> list[str]:
    return [f"km_load_{dtype}({pointer} + {i * stride})" for i in range(count)]


def format_store(
    view: View, pointer: str, indices: Sequence[TemplateIndex], axis: int, vector: str
) -> str:
    address = f"{pointer} + {format_offset(view, indices)}".removesuffix(" + 0")
    if view.get_access_pattern(axis) is AccessPattern.STRIDED:
        return (
            f"km_store_strided_{view.dtype}({address}, {view.strides[axis]}, {vector}, (int)lanes)"
        )
    if view.padded and axis == 1:
        return f"km_store_{view.dtype}({address}, km_mask_lanes({vector}, (int)lanes))"
    return f"km_store_partial({view.dtype}, {address}, {vector}, lanes)"


def split_channel_index(
    operand: Operand, channel: TemplateIndex, step: int, group: int = 0
) -> tuple[TemplateIndex, TemplateIndex]:
    """Splits a multiple of `step`, within a `group` of channels if there are several, into the part
    that can be added to the operand's pointers and the part that must stay an index.

    Offset pointers address the next `step` channels only if those cross block boundaries as the
    first `step` do. A store to a padded block needs its channel index.
    """
    aligned = (C0 % step == 0 or step % C0 == 0) and group % min(step, C0) == 0
    regular = aligned or not any(view.block_stride for view in operand.views)
    return (channel, 0) if regular and not operand.view.padded else (0, channel)


def get_pointers(name: str, operand: Operand) -> list[tuple[str, View]]:
    """The operand's own pointer, then one for each fused operand."""
    return [(f"{name}_{i}" if i else name, view) for i, view in enumerate(operand.views)]


def format_statements(expr: Expr, operands: Sequence[str]) -> tuple[list[str], str]:
    lines, (result,) = format_shared_statements([expr], operands)
    return lines, result


def format_shared_statements(
    exprs: Sequence[Expr], operands: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Declarations that compute each distinct subexpression once, and the results' names."""
    lines: list[str] = []
    names: dict[Expr, str] = {}

    def visit(node: Expr) -> str:
        if node.function == "operand":
            return operands[node.index]
        if node.function == "constant":
            return f"km_splat({format_float(float.fromhex(node.literal))})"
        if node not in names:
            value = f"km_{node.function}({', '.join(map(visit, node.args))})"
            c_type = "km_mask" if node.function in ("less", "equal") else "km_vec"
            names[node] = f"t{len(lines)}"
            lines.append(f"const {c_type} {names[node]} = {value};")
        return names[node]

    return lines, [visit(expr) for expr in exprs]


FUNCTIONS = (
    format_float,
    format_identity,
    format_load,
    format_loads,
    format_shared_statements,
    format_statements,
    format_store,
    get_c_type,
    get_index_names,
    get_numbered_names,
    get_pointers,
    split_channel_index,
)
