"""Published networks, from both of PyTorch's exporters, against float64."""

import copy
import runpy
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

from kernelmill.frontends import onnx
from kernelmill.reference import MODEL_L2_TOLERANCE
from support import kernel_runner, models

networks = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "networks.py"))
EXPORTERS = [pytest.param(True, id="dynamo"), pytest.param(False, id="traced")]


def check_exported_module(module, x, dynamo, directory, tolerance=MODEL_L2_TOLERANCE, **options):
    expected = copy.deepcopy(module).double()(x.double())
    with warnings.catch_warnings(action="ignore"):
        path = networks["export_module"](module, x, directory / "model.onnx", dynamo, **options)
    library = kernel_runner.build_library(onnx.load(path))
    (actual,) = library.run(0, [x.numpy()], threads=2)
    error = models.compute_relative_l2(actual, expected)
    print(f"relative L2 {error:.1e}")
    assert error <= tolerance
    return {step.kernel.template for step in library.programs[0].run}


@pytest.mark.long
@pytest.mark.parametrize("dynamo", EXPORTERS)
@pytest.mark.parametrize("name", networks["NETWORKS"])
def test_published_networks(name, dynamo, tmp_path):
    if name == "wan_decoder" and not dynamo:
        pytest.skip("the tracing exporter has no nearest-exact interpolation")
    check_exported_module(*networks["NETWORKS"][name].build(narrow=True), dynamo, tmp_path)


# Small images, for which float64 takes seconds.
FULL_WIDTH_INPUTS = {
    "sd_vae_decoder": (1, 4, 8, 8),
    "sd_vae_encoder": (1, 3, 64, 64),
    "taesd_decoder": (1, 4, 12, 12),
    "cogvideox_decoder": (1, 16, 3, 3, 4),
    "segresnet": (1, 4, 24, 32, 32),
    "dynunet": (1, 1, 32, 32, 32),
    "unet": (1, 1, 32, 32, 48),
    "resnet18": (1, 3, 224, 224),
    "resnet50": (1, 3, 224, 224),
    "mobilenet_v2": (1, 3, 224, 224),
    "spatial_transformer": (16, 1, 28, 28),
}


@pytest.mark.long
@pytest.mark.parametrize("name", FULL_WIDTH_INPUTS)
def test_published_networks_at_full_width(name, tmp_path):
    module, _ = networks["NETWORKS"][name].build()
    check_exported_module(module, torch.randn(FULL_WIDTH_INPUTS[name]), False, tmp_path)


@pytest.mark.parametrize("dynamo", EXPORTERS)
def test_spatial_transformer(dynamo, tmp_path):
    module, x = networks["NETWORKS"]["spatial_transformer"].build(narrow=True)
    assert not any(
        "affine_grid" in name for name in check_exported_module(module, x, dynamo, tmp_path)
    )


class PatternModule(nn.Module):
    """The layer patterns of the published networks, in a module that needs only PyTorch."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv3d(3, 24, 3, padding=1), nn.BatchNorm3d(24), nn.PReLU(24))
        self.causal = nn.Conv3d(24, 24, 3)
        self.replicated = nn.Conv3d(24, 16, 3, padding=1, padding_mode="replicate")
        self.down, self.up = nn.Conv2d(16, 16, 3, 2), nn.Conv2d(16, 8, 3, padding=1)
        self.transposed = nn.ConvTranspose2d(16, 8, 4, 2, 1)
        self.norms = nn.ModuleList([nn.GroupNorm(4, 24), nn.GroupNorm(2, 16), nn.GroupNorm(4, 16)])
        self.qkv, self.layer_norm = nn.Linear(16, 48), nn.LayerNorm(16)

    def forward(self, x):
        x = self.stem(x)
        x = x + self.causal(functional.pad(functional.silu(self.norms[0](x)), (1, 1, 1, 1, 2, 0)))
        x = functional.interpolate(self.replicated(x), scale_factor=2.0, mode="trilinear").mean(2)
        x = self.down(functional.pad(self.norms[1](x), (0, 1, 0, 1)))
        tokens = self.norms[2](x.flatten(2)).transpose(1, 2)
        q, k, v = self.qkv(tokens).view(len(x), -1, 3, 2, 8).permute(2, 0, 3, 1, 4)
        tokens = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x = x + functional.gelu(self.layer_norm(tokens)).transpose(1, 2).reshape(x.shape)
        x = torch.cat([self.up(functional.interpolate(x, scale_factor=2.0)), self.transposed(x)], 1)
        return functional.pixel_shuffle(functional.avg_pool2d(x, 3, 2, ceil_mode=True), 2)


def create_pattern_module():
    return networks["Network"](lambda narrow: PatternModule(), (), (2, 3, 2, 5, 6)).build(
        narrow=True
    )


@pytest.mark.parametrize(
    ("dynamo", "opset"),
    [
        (True, 20),
        (False, 14),
        pytest.param(True, 23, marks=pytest.mark.long),
        pytest.param(False, 20, marks=pytest.mark.long),
    ],
)
def test_export_patterns(dynamo, opset, tmp_path):
    assert "attention.c.j2" in check_exported_module(
        *create_pattern_module(), dynamo, tmp_path, opset_version=opset
    )


def test_float16_model(tmp_path):
    module, x = create_pattern_module()
    # There are about twenty roundings to 11 bits between the input and the output.
    check_exported_module(module.half(), x.half(), False, tmp_path, tolerance=20 * 2.0**-11)


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.long)])
def test_symbolic_dimensions(dynamo, tmp_path):
    module, x = create_pattern_module()
    names = {0: "batch", 4: "width"}
    options = {"dynamic_shapes": (names,)} if dynamo else {"dynamic_axes": {"input": names}}
    path = tmp_path / "model.onnx"
    module.forward = lambda x: module.replicated(module.norms[0](module.stem(x))).flatten(1)
    with warnings.catch_warnings(action="ignore"):
        networks["export_module"](module, x, path, dynamo, **options)
    library = kernel_runner.build_library(onnx.load(path, {"batch": [3], "width": [4, 9]}))
    module.double()
    for index, width in enumerate([4, 9]):
        x = torch.randn(3, 3, 2, 5, width)
        (actual,) = library.run(index, [x.numpy()])
        assert models.compute_relative_l2(actual, module(x.double())) <= MODEL_L2_TOLERANCE
