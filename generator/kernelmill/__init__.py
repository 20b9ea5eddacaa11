"""Ahead-of-time generator of C/SIMD kernels."""

from kernelmill.api.compiled import Compiled, compile
from kernelmill.api.converters import ncdhw_to_fz3d, ncdhw_to_ndc1hwc0, ndc1hwc0_to_ncdhw
from kernelmill.api.functions import (
    affine_grid,
    affine_sample,
    conv2d,
    conv2d_nhwc,
    conv3d,
    conv3d_custom,
    fused_group_norm_silu,
    fused_group_norm_silu_nhwc,
    grid_sample,
    group_norm,
    mhc_post,
    mhc_pre,
    mhc_sinkhorn,
)
from kernelmill.api.prepared import Prepared, prepare
from kernelmill.api.recorder import record
from kernelmill.api.reference_functions import (
    ref_affine_grid,
    ref_affine_sample,
    ref_conv2d,
    ref_conv2d_nhwc,
    ref_conv3d,
    ref_conv3d_custom,
    ref_fused_group_norm_silu,
    ref_fused_group_norm_silu_nhwc,
    ref_grid_sample,
    ref_group_norm,
    ref_mhc_post,
    ref_mhc_pre,
    ref_mhc_sinkhorn,
)
from kernelmill.errors import Error
from kernelmill.execution.threads import get_num_threads, set_num_threads

__all__ = [
    "Compiled",
    "Error",
    "Prepared",
    "affine_grid",
    "affine_sample",
    "compile",
    "conv2d",
    "conv2d_nhwc",
    "conv3d",
    "conv3d_custom",
    "fused_group_norm_silu",
    "fused_group_norm_silu_nhwc",
    "get_num_threads",
    "grid_sample",
    "group_norm",
    "mhc_post",
    "mhc_pre",
    "mhc_sinkhorn",
    "ncdhw_to_fz3d",
    "ncdhw_to_ndc1hwc0",
    "ndc1hwc0_to_ncdhw",
    "prepare",
    "record",
    "ref_affine_grid",
    "ref_affine_sample",
    "ref_conv2d",
    "ref_conv2d_nhwc",
    "ref_conv3d",
    "ref_conv3d_custom",
    "ref_fused_group_norm_silu",
    "ref_fused_group_norm_silu_nhwc",
    "ref_grid_sample",
    "ref_group_norm",
    "ref_mhc_post",
    "ref_mhc_pre",
    "ref_mhc_sinkhorn",
    "set_num_threads",
]
