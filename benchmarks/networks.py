"""Published networks with random weights, at full width for timing and narrow for tests.

`python benchmarks/networks.py DIRECTORY [NAME...]` exports them to ONNX. Each builder imports its
own library, because these take seconds to load.
"""

import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import platformdirs
import torch
from torch import nn
from torch.nn import functional

CACHE_DIRECTORY = platformdirs.user_cache_path("kernelmill") / "networks"


class ForwardAdapter(nn.Module):
    """A module whose `forward(x)` is `call(module, x)`."""

    def __init__(self, module: nn.Module, call: Callable):
        super().__init__()
        self.module, self.call = module, call

    def forward(self, x):
        return self.call(self.module, x)


def _create_sd_vae(narrow):
    from diffusers import AutoencoderKL

    return AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * (2 if narrow else 4),
        up_block_types=("UpDecoderBlock2D",) * (2 if narrow else 4),
        block_out_channels=(16, 48) if narrow else (128, 256, 512, 512),
        layers_per_block=1 if narrow else 2,
        norm_num_groups=8 if narrow else 32,
    )


def _create_sd_vae_decoder(narrow):
    return ForwardAdapter(_create_sd_vae(narrow), lambda vae, z: vae.decode(z).sample)


def _create_sd_vae_encoder(narrow):
    return ForwardAdapter(_create_sd_vae(narrow), lambda vae, x: vae.encode(x).latent_dist.mean)


def _create_taesd_decoder(narrow):
    from diffusers import AutoencoderTiny

    widths = {"decoder_block_out_channels": (16,) * 4, "num_decoder_blocks": (1,) * 4}
    return AutoencoderTiny(**widths if narrow else {}).decoder


def _create_cogvideox_decoder(narrow):
    from diffusers import AutoencoderKLCogVideoX

    widths = {"block_out_channels": (8, 16, 16, 24), "layers_per_block": 0, "norm_num_groups": 4}
    decoder = AutoencoderKLCogVideoX(**widths if narrow else {}).decoder
    return ForwardAdapter(decoder, lambda decoder, z: decoder(z)[0])


def _create_wan_decoder(narrow):
    from diffusers import AutoencoderKLWan

    vae = AutoencoderKLWan(**{"base_dim": 8, "num_res_blocks": 0} if narrow else {})
    return ForwardAdapter(vae, lambda vae, z: vae.decode(z).sample)


def _import_monai_networks():
    # MONAI decorates two classes, unused here, with a function that PyTorch has removed.
    with mock.patch.object(torch.jit, "interface", lambda cls: cls, create=True):
        from monai.networks import nets
    return nets


def _create_segresnet(narrow):
    widths = {"init_filters": 8, "blocks_down": (1, 1, 1), "blocks_up": (1, 1)}
    widths = widths if narrow else {"init_filters": 16}
    return _import_monai_networks().SegResNet(in_channels=4, out_channels=3, **widths)


def _create_dynunet(narrow):
    filters = (4, 16, 24) if narrow else (32, 64, 128, 256, 320)
    strides = [2] * (len(filters) - 1)
    return _import_monai_networks().DynUNet(
        3, 1, 3, [3] * len(filters), [1, *strides], strides, filters
    )


def _create_unet(narrow):
    channels = (4, 16, 20) if narrow else (16, 32, 64, 128, 256)
    return _import_monai_networks().UNet(
        3, 1, 2, channels, [2] * (len(channels) - 1), num_res_units=2
    )


def _create_resnet(name, narrow):
    import timm

    widths = {"layers": (1, 1, 1, 1), "channels": (8, 16, 24, 32), "num_classes": 10}
    return timm.create_model(name, **widths if narrow else {})


def _create_mobilenet_v2(narrow):
    import timm

    return timm.create_model("mobilenetv2_035" if narrow else "mobilenetv2_100")


class SpatialTransformer(nn.Module):
    """Predicts an affine map, warps the image by it, and classifies the result."""

    def __init__(self, narrow):
        super().__init__()
        width = 8 if narrow else 32
        self.locate, self.classify = (
            nn.Sequential(
                *(nn.Conv2d(1, width, 5), nn.MaxPool2d(2), nn.ReLU()),
                *(nn.Conv2d(width, width, 5), nn.MaxPool2d(2), nn.ReLU()),
                *(nn.Flatten(), nn.Linear(width * 16, 32), nn.ReLU(), nn.Linear(32, output_count)),
            )
            for output_count in (6, 10)
        )

    def forward(self, x):
        theta = self.locate(x).view(-1, 2, 3) + torch.eye(2, 3)
        grid = functional.affine_grid(theta, x.shape, align_corners=False)
        warped = functional.grid_sample(x, grid, align_corners=False)
        return functional.log_softmax(self.classify(warped), 1)


@dataclass(frozen=True)
class Network:
    builder: Callable[[bool], nn.Module]
    shape: tuple[int, ...]  # The input shape at full width.
    narrow_shape: tuple[int, ...]

    def build(self, narrow: bool = False) -> tuple[nn.Module, torch.Tensor]:
        """Returns the module and an input, both deterministic."""
        torch.manual_seed(0)
        module = self.builder(narrow).eval().requires_grad_(False)
        # Norms are initialized to the identity or to zero, which would hide incorrect outputs.
        for name, tensor in module.state_dict().items():
            if name.endswith(("running_mean", "bias")):
                tensor.normal_(0, 0.1)
            elif tensor.is_floating_point() and tensor.squeeze().ndim == 1:
                tensor.uniform_(0.5, 1.2)
        return module, torch.randn(self.narrow_shape if narrow else self.shape)


NETWORKS = {
    "sd_vae_decoder": Network(_create_sd_vae_decoder, (1, 4, 32, 32), (1, 4, 9, 10)),
    "sd_vae_decoder_512": Network(_create_sd_vae_decoder, (1, 4, 64, 64), (2, 4, 16, 16)),
    "sd_vae_encoder": Network(_create_sd_vae_encoder, (1, 3, 256, 256), (1, 3, 20, 24)),
    "taesd_decoder": Network(_create_taesd_decoder, (1, 4, 32, 32), (1, 4, 5, 6)),
    "cogvideox_decoder": Network(_create_cogvideox_decoder, (1, 16, 3, 16, 16), (1, 16, 3, 3, 4)),
    "wan_decoder": Network(_create_wan_decoder, (1, 16, 2, 16, 16), (1, 16, 2, 3, 4)),
    "segresnet": Network(_create_segresnet, (1, 4, 64, 64, 64), (1, 4, 8, 12, 16)),
    "dynunet": Network(_create_dynunet, (1, 1, 64, 64, 64), (1, 1, 8, 12, 16)),
    "unet": Network(_create_unet, (1, 1, 96, 96, 96), (1, 1, 8, 12, 16)),
    "resnet18": Network(partial(_create_resnet, "resnet18"), (1, 3, 224, 224), (2, 3, 45, 64)),
    "resnet50": Network(partial(_create_resnet, "resnet50"), (1, 3, 224, 224), (1, 3, 64, 64)),
    "mobilenet_v2": Network(_create_mobilenet_v2, (1, 3, 224, 224), (1, 3, 64, 64)),
    "spatial_transformer": Network(SpatialTransformer, (16, 1, 28, 28), (2, 1, 28, 28)),
}


def export_module(
    module: nn.Module, x: torch.Tensor, path: Path, dynamo: bool = True, **options
) -> Path:
    """Exports with the dynamo exporter, or with the TorchScript exporter if not `dynamo`."""
    names = {"input_names": ["input"], "output_names": ["output"]}
    torch.onnx.export(module, (x,), path, dynamo=dynamo, verbose=False, **names, **options)
    return path


def get_exported_path(name: str, directory: Path = CACHE_DIRECTORY) -> Path:
    """The ONNX file of a full-width network, written on first use."""
    path = directory / f"{name}.onnx"
    if not path.exists():
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
            export_module(*NETWORKS[name].build(), Path(temporary_directory) / path.name)
            for file in sorted(
                Path(temporary_directory).iterdir(), reverse=True
            ):  # Data files first.
                file.replace(directory / file.name)
    return path


if __name__ == "__main__":
    for name in sys.argv[2:] or NETWORKS:
        print(get_exported_path(name, Path(sys.argv[1])))
