"""PyTorch: contiguous, channels-last, in oneDNN's own layout, and compiled."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from torch.nn import functional

from benchmarks.timing import Contender
from kernelmill.frontends.operators import get_attributes, get_tensor_types
from kernelmill.ir.problem import Problem

_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}

ContenderFactory = Callable[[int], Contender]  # Takes the thread count.


def get_factories(
    problem: Problem, arrays: Mapping[str, np.ndarray]
) -> dict[str, ContenderFactory]:
    types = get_tensor_types(problem)
    tensors = [
        torch.from_numpy(array).to(_DTYPES[str(types[name].dtype)])
        for name, array in arrays.items()
    ]
    function = partial(_FUNCTIONS[problem.operator], **get_attributes(problem))
    if problem.operator.startswith("affine"):
        shape = problem.graph.outputs[0].type.shape
        function = partial(
            function, size=shape if "input" in types else (shape[0], 1, *shape[1:-1])
        )
    factories = {"torch": partial(create_contender, function, tensors)}
    if "input" in types:
        image_names = ("input", "weight")
        channels_last_tensors = [
            to_channels_last(tensor) if name in image_names else tensor
            for name, tensor in zip(arrays, tensors, strict=True)
        ]
        factories["torch channels-last"] = partial(
            create_contender, function, channels_last_tensors
        )
    if problem.operator.startswith("conv"):
        factories["torch oneDNN layout"] = partial(_create_onednn_contender, function, tensors)
    elif problem.operator.startswith(("group_norm", "mhc")):
        factories["torch.compile"] = partial(_create_compiled_contender, function, tensors)
    if problem.operator in ("mhc_sinkhorn", "mhc_post"):
        factories["copy"] = partial(
            _create_copy_contender, sum(type.nbytes for type in types.values()) // 2
        )
    return factories


def to_channels_last(tensor: torch.Tensor) -> torch.Tensor:
    memory_format = _CHANNELS_LAST.get(tensor.ndim, torch.contiguous_format)
    return tensor.to(memory_format=memory_format)


def create_contender(function: Callable, tensors: list[torch.Tensor], threads: int) -> Contender:
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)

    def get_outputs(outputs):
        outputs = outputs if isinstance(outputs, tuple) else [outputs]
        return [output.to_dense().float().numpy() for output in outputs]

    return Contender(partial(function, *tensors), get_outputs)


def _create_compiled_contender(function, tensors, threads):
    torch.compiler.reset()
    return create_contender(torch.compile(function, dynamic=False), tensors, threads)


def _create_onednn_contender(function, tensors, threads):
    """Reorders the weights once, and the input to the layout that a preceding layer produces."""
    torch.set_num_threads(threads)
    x, weight, bias = (tensor.to_mkldnn() for tensor in tensors)
    window = [function.keywords[key] for key in ("padding_before", "stride", "dilation", "groups")]
    reorder = getattr(torch._C._nn, f"mkldnn_reorder_conv{x.ndim - 2}d_weight")
    weight = reorder(weight, *window, *([x.shape] if x.ndim == 4 else []))
    if (channels := x.shape[1]) >= 8:  # With fewer channels, oneDNN prefers the plain layout.
        spatial_rank = x.ndim - 2
        identity = torch.eye(channels).reshape(channels, channels, *[1] * spatial_rank).to_mkldnn()
        x = torch.mkldnn_convolution(
            x, identity, None, [0] * spatial_rank, *[[1] * spatial_rank] * 2, 1
        )
    return create_contender(torch.mkldnn_convolution, [x, weight, bias, *window], threads)


def _create_copy_contender(nbytes, threads):
    """The memory bandwidth baseline: a copy with the operator's minimum memory traffic."""
    source = torch.ones(nbytes // 4)
    run = create_contender(torch.zeros_like(source).copy_, [source], threads).run
    return Contender(run, lambda _: [])


def _run_conv(x, weight, bias, *, stride, padding_before, dilation, groups, **_):
    convolve = functional.conv2d if x.ndim == 4 else functional.conv3d
    return convolve(x, weight, bias, stride, padding_before, dilation, groups)


def _run_group_norm_silu(x, weight, bias, *, groups, eps, activation):
    return functional.silu(functional.group_norm(x, groups, weight, bias, eps), inplace=True)


def _run_affine_sample(x, theta, *, size, align_corners, **settings):
    grid = functional.affine_grid(theta, size, align_corners)
    return functional.grid_sample(x, grid, align_corners=align_corners, **settings)


def _run_mhc_pre(x, phi, alpha, bias, gamma, *, norm_eps, hc_eps, **_):
    n, x_f32 = x.shape[1], x.float()
    inv_rms = torch.rsqrt(x_f32.square().mean((1, 2)) + norm_eps)
    w = functional.linear((x_f32 * gamma).flatten(1), phi) * inv_rms[:, None]
    h_pre = torch.sigmoid(w[:, :n] * alpha[0] + bias[:n]) + hc_eps
    h_post = 2 * torch.sigmoid(w[:, n : 2 * n] * alpha[1] + bias[n : 2 * n])
    h_res = (w[:, 2 * n :] * alpha[2] + bias[2 * n :]).reshape(-1, n, n)
    return (h_pre[:, :, None] * x_f32).sum(1).to(x.dtype), h_post, h_res


def _run_mhc_sinkhorn(h_res, *, eps, num_iters):
    m = h_res.softmax(2) + eps
    m = m / (m.sum(1, keepdim=True) + eps)
    for _ in range(num_iters - 1):
        m = m / (m.sum(2, keepdim=True) + eps)
        m = m / (m.sum(1, keepdim=True) + eps)
    return m


def _run_mhc_post(x, h_res, h_out, h_post):
    y = h_post[:, :, None] * h_out[:, None, :]
    if not torch.compiler.is_compiling():
        return y.baddbmm_(h_res.mT, x.float()).to(x.dtype)
    for i in range(x.shape[1]):  # torch.compile fuses this loop into one pass.
        y = y + h_res[:, i, :, None] * x[:, i, None, :]
    return y.to(x.dtype)


_FUNCTIONS = {
    "conv2d": _run_conv,
    "conv3d": _run_conv,
    "group_norm": _run_group_norm_silu,
    "affine_grid": functional.affine_grid,
    "grid_sample": functional.grid_sample,
    "affine_sample": _run_affine_sample,
    "mhc_pre": _run_mhc_pre,
    "mhc_sinkhorn": _run_mhc_sinkhorn,
    "mhc_post": _run_mhc_post,
}
