"""Writes the pretrained ResNet-18 as ONNX, its labels, and IMAGE resized to the model's input.

Usage: python export.py OUTPUT_DIRECTORY IMAGE
"""

import sys
from pathlib import Path

import timm
import torch
from PIL import Image, ImageOps
from timm.data import ImageNetInfo

IMAGE_SIZE = 224


class Classifier(torch.nn.Module):
    """Maps NHWC RGB values in [0, 255] to probabilities, so the C caller needs no preprocessing."""

    def __init__(self):
        super().__init__()
        self.network = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True)
        for name in ("mean", "std"):
            self.register_buffer(name, 255 * torch.tensor(self.network.pretrained_cfg[name]))

    def forward(self, pixels):
        return self.network(((pixels - self.mean) / self.std).permute(0, 3, 1, 2)).softmax(1)


def main(output_directory: Path, image_path: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    ImageOps.fit(Image.open(image_path).convert("RGB"), (IMAGE_SIZE, IMAGE_SIZE)).save(
        output_directory / "image.ppm"
    )
    (output_directory / "labels.txt").write_text(
        "\n".join(ImageNetInfo().label_descriptions()) + "\n"
    )
    torch.onnx.export(
        Classifier().eval(),
        (torch.zeros(1, IMAGE_SIZE, IMAGE_SIZE, 3),),
        output_directory / "resnet.onnx",
        input_names=["pixels"],
        output_names=["probabilities"],
        verbose=False,
    )


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*map(Path, sys.argv[1:]))
