"""The functions of `ir.index_expr`, for templates that still spell their indices as C text."""

from collections.abc import Iterable, Sequence

from kernelmill.ir import index_expr
from kernelmill.ir.index_expr import Index, IndexExpr
from kernelmill.ir.view import View

TemplateIndex = int | str | IndexExpr


def _parse(index: TemplateIndex) -> Index:
    return index_expr.wrap_text(index) if isinstance(index, str) else index


def _format(index: Index) -> int | str:
    return index if isinstance(index, int) else str(index)


def get_extent(view: View, axis: int) -> int | str:
    return _format(view.get_extent(axis))


def format_offset(view: View, indices: Sequence[TemplateIndex]) -> str:
    return str(view.get_offset([*map(_parse, indices)]))


def linearize_index(indices: Iterable[TemplateIndex], strides: Iterable[int]) -> str:
    return str(index_expr.linearize_index(map(_parse, indices), strides))


def delinearize_index(index: TemplateIndex, extents: Sequence[TemplateIndex]) -> list[int | str]:
    return [*map(_format, index_expr.delinearize_index(_parse(index), [*map(_parse, extents)]))]


def multiply_indices(factors: Iterable[TemplateIndex]) -> int | str:
    return _format(index_expr.multiply_indices(map(_parse, factors)))


def ceil_div_index(total: TemplateIndex, size: int) -> int | str:
    return _format(index_expr.ceil_div_index(_parse(total), size))


def clamp_tile_extent(total: TemplateIndex, tile_size: int, start: TemplateIndex) -> int | str:
    return _format(index_expr.clamp_tile_extent(_parse(total), tile_size, _parse(start)))


def format_tile_start(tile_index: TemplateIndex, step: int, dilation: int) -> str:
    """The first coordinate of a tile. Tiles are `step` apart, and `dilation` of them interleave."""
    index = _parse(tile_index)
    return str(index // dilation * (step * dilation) + index % dilation)


FUNCTIONS = (
    ceil_div_index,
    clamp_tile_extent,
    delinearize_index,
    format_offset,
    format_tile_start,
    get_extent,
    linearize_index,
    multiply_indices,
)
