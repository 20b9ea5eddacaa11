"""Trains shapes.onnx, a classifier of four noisy shapes. Requires PyTorch."""

from pathlib import Path

import torch
from torch import nn

IMAGE_SIZE = 24


def generate_images(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns `count` images and labels: a circle, square, diamond or cross, as in main.c."""
    labels = torch.randint(4, (count,))
    row, column, radius = torch.rand(3, count, 1, 1) * 4 + torch.tensor([10, 10, 5]).view(
        3, 1, 1, 1
    )
    y = (torch.arange(IMAGE_SIZE).view(-1, 1) - row).abs()
    x = (torch.arange(IMAGE_SIZE) - column).abs()
    distances = [
        torch.hypot(x, y) - radius,
        torch.maximum(x, y) - radius,
        x + y - radius,
        torch.maximum(torch.minimum(x, y), torch.maximum(x, y) - radius),
    ]
    images = torch.stack(distances)[labels, torch.arange(count)].abs() < 0.8
    return (images + torch.rand(images.shape) * 0.4).unsqueeze(1), labels


def create_conv_block(in_channels: int, out_channels: int) -> list[nn.Module]:
    return [
        nn.Conv2d(in_channels, out_channels, 3, stride=2, padding=1),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(),
    ]


def main() -> None:
    torch.manual_seed(0)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4)
    network = nn.Sequential(
        *create_conv_block(1, 8), *create_conv_block(8, 16), *create_conv_block(16, 16), *head
    )
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(400):
        images, labels = generate_images(64)
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(images), labels).backward()
        optimizer.step()
    network.append(nn.Softmax(1)).eval()
    images, labels = generate_images(1000)
    print(f"accuracy on new images: {(network(images).argmax(1) == labels).float().mean():.3f}")
    # This exporter, unlike the newer one, writes no source paths into the file.
    torch.onnx.export(
        network,
        (images[:1],),
        Path(__file__).with_name("shapes.onnx"),
        input_names=["image"],
        output_names=["odds"],
        dynamo=False,
    )


if __name__ == "__main__":
    main()
