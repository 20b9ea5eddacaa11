"""The operators as Python functions.

Each takes NumPy arrays or PyTorch CPU tensors in float32, float16 or bfloat16, and returns the
same type. docs/python.md gives their meaning in full.
"""

from collections.abc import Sequence

from kernelmill.api import operator_calls
from kernelmill.api.array_descriptors import Tensor
from kernelmill.api.operator import Operator

PerAxis = int | Sequence[int]

OPERATORS = {
    resolver.__name__: Operator(resolver)
    for resolver in (
        operator_calls.conv2d,
        operator_calls.conv2d_nhwc,
        operator_calls.conv3d,
        operator_calls.conv3d_custom,
        operator_calls.group_norm,
        operator_calls.fused_group_norm_silu,
        operator_calls.fused_group_norm_silu_nhwc,
        operator_calls.affine_grid,
        operator_calls.grid_sample,
        operator_calls.affine_sample,
        operator_calls.mhc_pre,
        operator_calls.mhc_sinkhorn,
        operator_calls.mhc_post,
    )
}


def format_outputs(results: list[Tensor]) -> Tensor:
    """Returns the single output, or those of `mhc_pre` as a tuple padded to six with None."""
    return results[0] if len(results) == 1 else (*results, None, None, None)[:6]


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    algorithm: str | None = None,
) -> Tensor:
    """As PyTorch's. The output is channels-last in memory if the weight is."""
    settings = stride, padding, dilation, groups, algorithm
    return OPERATORS["conv2d"].apply((input, weight, bias), settings)[0]


def conv2d_nhwc(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    algorithm: str | None = None,
) -> Tensor:
    """From shapes (N, H, W, Ci) and (Co, Kh, Kw, Ci / groups) to (N, Ho, Wo, Co)."""
    settings = stride, padding, dilation, groups, algorithm
    return OPERATORS["conv2d_nhwc"].apply((input, weight, bias), settings)[0]


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    algorithm: str | None = None,
) -> Tensor:
    """As PyTorch's. The output is contiguous."""
    settings = stride, padding, dilation, groups, algorithm
    return OPERATORS["conv3d"].apply((input, weight, bias), settings)[0]


def conv3d_custom(
    input: Tensor,
    weight: Tensor,
    strides: PerAxis,
    pads: PerAxis,
    dilations: PerAxis,
    bias: Tensor | None = None,
    enable_hf32: bool = False,
    *,
    algorithm: str | None = None,
) -> Tensor:
    """`conv3d` with Ascend's arguments. `enable_hf32` trades float32's accuracy for speed."""
    settings = strides, pads, dilations, enable_hf32, algorithm
    return OPERATORS["conv3d_custom"].apply((input, weight, bias), settings)[0]


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None, bias: Tensor | None, eps: float = 1e-5
) -> Tensor:
    """As PyTorch's, for 3 to 5 axes. The output is contiguous."""
    return OPERATORS["group_norm"].apply((input, weight, bias), (num_groups, eps))[0]


def fused_group_norm_silu(
    input: Tensor, num_groups: int, weight: Tensor | None, bias: Tensor | None, eps: float = 1e-5
) -> Tensor:
    """`group_norm`, then `y * sigmoid(y)`."""
    return OPERATORS["fused_group_norm_silu"].apply((input, weight, bias), (num_groups, eps))[0]


def fused_group_norm_silu_nhwc(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float = 1e-5,
    act_type: int = 0,
) -> Tensor:
    """Group norm of shape (N, H, W, C), then SiLU if `act_type` is 1."""
    settings = num_groups, eps, act_type
    return OPERATORS["fused_group_norm_silu_nhwc"].apply((input, weight, bias), settings)[0]


def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = False) -> Tensor:
    """As PyTorch's: the grid that samples an image of shape `size` through `theta`."""
    return OPERATORS["affine_grid"].apply((theta,), (size, align_corners))[0]


def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = False,
) -> Tensor:
    """As PyTorch's, in 2-D and 3-D. The grid may be float32 whatever the input is."""
    return OPERATORS["grid_sample"].apply((input, grid), (mode, padding_mode, align_corners))[0]


def affine_sample(
    input: Tensor,
    theta: Tensor,
    size: Sequence[int],
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = False,
) -> Tensor:
    """`grid_sample` at `affine_grid(theta, size)`, which is neither rounded nor stored."""
    settings = size, mode, padding_mode, align_corners
    return OPERATORS["affine_sample"].apply((input, theta), settings)[0]


def mhc_pre(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    gamma: Tensor | None = None,
    norm_eps: float = 1e-6,
    hc_eps: float = 1e-6,
    out_flag: int = 0,
) -> Tensor:
    """(h_in, h_post, h_res, inv_rms, h_mix, h_pre); the last three are None unless `out_flag`."""
    tensors = x, phi, alpha, bias, gamma
    return format_outputs(OPERATORS["mhc_pre"].apply(tensors, (norm_eps, hc_eps, out_flag)))


def mhc_sinkhorn(h_res: Tensor, eps: float = 1e-6, num_iters: int = 20) -> Tensor:
    """Makes each token's matrix nearly doubly stochastic."""
    return OPERATORS["mhc_sinkhorn"].apply((h_res,), (eps, num_iters))[0]


def mhc_post(x: Tensor, h_res: Tensor, h_out: Tensor, h_post: Tensor) -> Tensor:
    """For each token, `y[j] = h_post[j] * h_out + sum_i h_res[i, j] * x[i]`."""
    return OPERATORS["mhc_post"].apply((x, h_res, h_out, h_post))[0]
