"""Software prefetch of the next token, from the loop over the current token's features."""

from dataclasses import dataclass

from kernelmill.ir.index_expr import Index, make_variable
from kernelmill.ir.view import View
from kernelmill.kernels.common.prefetch import CACHE_LINE_BYTES
from kernelmill.targets.target import Target


@dataclass(frozen=True)
class TokenPrefetch:
    """One cache line that the iteration at feature `d` prefetches."""

    pointer: str  # the C variable that points to the current token
    offset: Index  # in elements
    token_bytes: int
    line_offset_bytes: int


def get_token_prefetches(target: Target, step: int, **views: View) -> list[TokenPrefetch]:
    """For a loop that advances `step` features per iteration. The keywords name the pointers.

    The prefetches follow address order, which memory serves much faster than the loop's own order
    of one vector per stream.
    """
    if not target.l2_bytes:
        return []
    prefetches = []
    for pointer, view in views.items():
        stream_count = view.size // view.shape[0] // view.shape[-1]
        offset, token_bytes = make_variable("d") * stream_count, view.strides[0] * view.dtype.size
        prefetches += [
            TokenPrefetch(pointer, offset, token_bytes, line_offset)
            for line_offset in range(0, stream_count * step * view.dtype.size, CACHE_LINE_BYTES)
        ]
    return prefetches
