"""Manifold-constrained hyper-connections: T tokens, each with N streams of D features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kernelmill.errors import create_mismatch_error
from kernelmill.ir.graph import Op
from kernelmill.ir.tensor import Array, DType, Shape, TensorType
from kernelmill.limits import MAX_EXTENT
from kernelmill.ops.norm import check_epsilon

MAX_STREAMS = 16  # kernels unroll over the streams


@dataclass(frozen=True)
class MhcPre(Op):
    """Inputs: x (T, N, D), phi (N * N + 2N, N * D), alpha (3), bias and, optionally, gamma (N, D).

    Outputs: h_in (T, D), h_post (T, N), h_res (T, N, N) and, with `out_flag`, inv_rms (T),
    h_mix (T, N * N + 2N) and h_pre (T, N). With `sinkhorn_iters`, h_res is Sinkhorn-normalized.
    """

    norm_eps: float = 1e-6
    hc_eps: float = 1e-6
    sinkhorn_iters: int = 0
    sinkhorn_eps: float = 1e-6
    out_flag: bool = False

    @property
    def sinkhorn(self) -> "MhcSinkhorn | None":
        return MhcSinkhorn(self.sinkhorn_eps, self.sinkhorn_iters) if self.sinkhorn_iters else None

    def infer_types(self, inputs: Sequence[TensorType]) -> tuple[TensorType, ...]:
        x = inputs[0]
        t, n, d = _check_streams(x)
        mix_count = n * n + 2 * n
        shapes = {"phi": (mix_count, n * d), "alpha": (3,), "bias": (mix_count,), "gamma": (n, d)}
        for (name, shape), type in zip(shapes.items(), inputs[1:], strict=False):
            _check_shape(name, type, shape)
            _check_f32(name, type)
        for name in ("norm_eps", "hc_eps", "sinkhorn_eps"):
            check_epsilon(name, getattr(self, name))
        _check_iterations("sinkhorn_iters", self.sinkhorn_iters, 0)
        f32_shapes = [(t, n), (t, n, n), *([(t,), (t, mix_count), (t, n)] if self.out_flag else [])]
        return replace(x, shape=(t, d)), *(replace(x, shape=s, dtype=DType.F32) for s in f32_shapes)

    def compute_reference(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        x, _, alpha, bias = inputs[:4]
        n = x.shape[1]
        inv_rms, h_mix = self._compute_inv_rms(x), self._compute_h_mix(inputs)
        logits = h_mix * inv_rms[:, None] * alpha.repeat([n, n, n * n]) + bias
        gates = 1 / (1 + np.exp(-logits[:, : 2 * n]))
        h_pre, h_post = gates[:, :n] + self.hc_eps, 2 * gates[:, n:]
        h_res = logits[:, 2 * n :].reshape(-1, n, n)
        if self.sinkhorn:
            (h_res,) = self.sinkhorn.compute_reference([h_res])
        h_in = np.einsum("ti,tid->td", h_pre, x)
        return (h_in, h_post, h_res, inv_rms, h_mix, h_pre)[: 6 if self.out_flag else 3]

    def _compute_inv_rms(self, x: Array) -> Array:
        return np.asarray(1 / np.sqrt((x * x).mean((1, 2)) + self.norm_eps))

    @staticmethod
    def _compute_h_mix(inputs: Sequence[Array]) -> Array:
        x, phi = inputs[:2]
        scaled = x * inputs[4] if len(inputs) > 4 else x
        return np.asarray(scaled.reshape(len(x), -1) @ phi.T)


@dataclass(frozen=True)
class MhcSinkhorn(Op):
    """Makes each matrix of h_res (T, N, N) nearly doubly stochastic."""

    eps: float = 1e-6
    num_iters: int = 20

    def infer_types(self, inputs: Sequence[TensorType]) -> tuple[TensorType, ...]:
        (h_res,) = inputs
        if h_res.rank != 3 or h_res.shape[1] != h_res.shape[2]:
            raise create_mismatch_error("h_res", "shape [T, N, N]", list(h_res.shape))
        _check_stream_count("h_res", h_res.shape[1])
        check_epsilon("eps", self.eps)
        _check_iterations("num_iters", self.num_iters, 1)
        return (h_res,)

    def compute_reference(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        m = np.exp(inputs[0] - inputs[0].max(2, keepdims=True))
        m = m / m.sum(2, keepdims=True) + self.eps
        m /= m.sum(1, keepdims=True) + self.eps
        for _ in range(self.num_iters - 1):
            m /= m.sum(2, keepdims=True) + self.eps
            m /= m.sum(1, keepdims=True) + self.eps
        return (m,)


@dataclass(frozen=True)
class MhcPost(Op):
    """Inputs: x (T, N, D), h_res (T, N, N), h_out (T, D) and h_post (T, N). Output: (T, N, D)."""

    def infer_types(self, inputs: Sequence[TensorType]) -> tuple[TensorType, ...]:
        x, h_res, h_out, h_post = inputs
        t, n, d = _check_streams(x)
        _check_shape("h_res", h_res, (t, n, n))
        _check_shape("h_out", h_out, (t, d))
        _check_shape("h_post", h_post, (t, n))
        return (x,)

    def compute_reference(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        x, h_res, h_out, h_post = inputs
        return (h_post[:, :, None] * h_out[:, None, :] + np.einsum("tij,tid->tjd", h_res, x),)

    def compute_magnitudes(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        return self.compute_reference([np.abs(array) for array in inputs])


def _check_streams(x: TensorType) -> Shape:
    if x.rank != 3:
        raise create_mismatch_error("x", "shape [T, N, D]", list(x.shape))
    _check_stream_count("x", x.shape[1])
    return x.shape


def _check_stream_count(name: str, count: int) -> None:
    if count > MAX_STREAMS:
        raise create_mismatch_error(name, f"at most {MAX_STREAMS} streams", count)


def _check_shape(name: str, type: TensorType, shape: Shape) -> None:
    if type.shape != shape:
        raise create_mismatch_error(name, f"shape {list(shape)}", list(type.shape))


def _check_f32(name: str, type: TensorType) -> None:
    if type.dtype is not DType.F32:
        raise create_mismatch_error(name, DType.F32, type.dtype)


def _check_iterations(name: str, count: int, minimum: int) -> None:
    if not minimum <= count <= MAX_EXTENT:
        raise create_mismatch_error(name, f"a count from {minimum} to {MAX_EXTENT}", count)
