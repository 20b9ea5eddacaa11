"""Maps a task index to the coordinates of its tile."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from kernelmill.ir.index_expr import (
    Index,
    ceil_div_index,
    delinearize_index,
    make_variable,
    multiply_indices,
)
from kernelmill.ir.tensor import Shape
from kernelmill.ir.view import View

TASK = make_variable("task")


@dataclass(frozen=True)
class TileGrid:
    """Tiles in row-major order."""

    # For the C variable of each axis, outermost first: the tile count and the tile size.
    axes: Mapping[str, tuple[Index, int]]

    @property
    def tile_count(self) -> Index:
        return multiply_indices(count for count, _ in self.axes.values())

    def get_origin(self, index: Index = TASK) -> dict[str, Index]:
        """The first coordinate of tile `index` along each axis."""
        indices = delinearize_index(index, [count for count, _ in self.axes.values()])
        pairs = zip(self.axes.items(), indices, strict=True)
        return {name: tile_index * size for (name, (_, size)), tile_index in pairs}


def create_tile_grid(
    view: View, tile_shape: Shape, order: Iterable[int], names: Sequence["Index | str"]
) -> TileGrid:
    """The tiles that cover the axes of `view` in `order`. `names` has each axis's C variable."""
    axes = {}
    for axis in order:
        size = tile_shape[axis]
        axes[str(names[axis])] = ceil_div_index(view.get_extent(axis), size), size
    return TileGrid(axes)
