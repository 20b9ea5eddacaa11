"""Scaled dot-product attention."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kernelmill.errors import create_mismatch_error
from kernelmill.ir.graph import Op
from kernelmill.ir.tensor import Array, TensorType

_QUERY_TILE = 512  # bounds the size of the score matrix in compute_reference


@dataclass(frozen=True)
class Attention(Op):
    """softmax(scale * q k' + mask) v, of q (B, H, L, E), k (B, G, S, E) and v (B, G, S, F).

    Each group of H / G heads shares its keys and values. The mask is optional, has four axes and
    broadcasts to (B, H, L, S).
    """

    scale: float
    causal_offset: int | None = None  # if set, query i attends to keys 0 to i + causal_offset
    zero_if_masked: bool = False  # a query whose keys are all masked gives 0 instead of NaN

    def infer_types(self, inputs: Sequence[TensorType]) -> tuple[TensorType, ...]:
        q, k, v, *masks = (type.shape for type in inputs)
        if {len(q), len(k), len(v)} != {4} or k[:3] != v[:3] or q[::3] != k[::3] or q[1] % k[1]:
            expected = "shapes [B, H, L, E], [B, G, S, E] and [B, G, S, F], where G divides H"
            raise create_mismatch_error("inputs", expected, [list(q), list(k), list(v)])
        score_shape = (*q[:3], k[2])
        for mask in masks:
            if len(mask) != 4 or any(
                m not in (1, n) for m, n in zip(mask, score_shape, strict=True)
            ):
                raise create_mismatch_error(
                    "mask", f"a shape that broadcasts to {list(score_shape)}", list(mask)
                )
        return (TensorType((*q[:3], v[3]), inputs[0].dtype),)

    def compute_reference(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        q, k, v, *masks = inputs
        k, v = (x.repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
        query_count, key_count = q.shape[2], k.shape[2]
        blocks = []
        for start in range(0, query_count, _QUERY_TILE):
            rows = slice(start, start + _QUERY_TILE)
            scores = self.scale * q[:, :, rows] @ k.swapaxes(2, 3)
            for mask in masks:
                scores += np.broadcast_to(mask, (*q.shape[:3], key_count))[:, :, rows]
            if self.causal_offset is not None:
                last_key = np.arange(query_count)[rows, None] + self.causal_offset
                scores[..., np.arange(key_count) > last_key] = -np.inf
            row_max = scores.max(3, keepdims=True)
            weights = np.exp(scores - row_max)
            y = weights @ v / weights.sum(3, keepdims=True)
            blocks.append(np.where(self.zero_if_masked & (row_max == -np.inf), 0, y))
        return (np.concatenate(blocks, 2),)
