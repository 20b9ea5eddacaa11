"""The load or store of one vector, lowered to indices. `vector_access.c.j2` prints it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kernelmill.ir.index_expr import Index, make_variable
from kernelmill.ir.view import View

ACTIVE_LANE_COUNT = make_variable("lanes")


@dataclass(frozen=True)
class VectorAccess:
    operand_name: str  # a field of the kernel
    view: View
    indices: Sequence[Index]  # of lane 0
    active_lane_count: Index = ACTIVE_LANE_COUNT
    prefetch_distance: int | None = None  # in bytes from lane 0; None for no prefetch

    @property
    def offset(self) -> Index:
        return self.view.get_offset(self.indices)


def make_index_variables(rank: int, stem: str = "i") -> list[Index]:
    return [make_variable(f"{stem}{axis}") for axis in range(rank)]


def offset_indices(indices: Sequence[Index], offsets: Mapping[int, Index]) -> list[Index]:
    """Adds `offsets[axis]` to the index of each listed axis."""
    return [index + offsets.get(axis, 0) for axis, index in enumerate(indices)]


def replace_indices(indices: Sequence[Index], replacements: Mapping[int, Index]) -> list[Index]:
    return [replacements.get(axis, index) for axis, index in enumerate(indices)]
