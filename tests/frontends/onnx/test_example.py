"""Runs the commands in the README of examples/resnet, which download the pretrained weights."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kernelmill
from kernelmill.reference import MODEL_L2_TOLERANCE
from support import models

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.long
def test_pretrained_resnet_agrees_with_float64(tmp_path, monkeypatch):
    import torch
    from matplotlib import cbook
    from PIL import Image

    (tmp_path / "examples").symlink_to(EXAMPLES)
    (tmp_path / "photo.jpg").symlink_to(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    (commands,) = re.findall(r"```sh\n(.*?)```", (EXAMPLES / "resnet/README.md").read_text(), re.S)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    stdout = subprocess.check_output(["sh", "-ec", commands], cwd=tmp_path, text=True)

    directory = tmp_path / "build/resnet"
    pixels = np.asarray(Image.open(directory / "image.ppm"), np.float32)[None]
    classifier = runpy.run_path(str(EXAMPLES / "resnet/export.py"))["Classifier"]().eval().double()
    expected = classifier(torch.from_numpy(pixels).double()).detach().numpy()
    labels = (directory / "labels.txt").read_text().splitlines()
    for line, class_index in zip(stdout.splitlines()[-5:], np.argsort(-expected[0]), strict=False):
        probability, label = line.split(" ", 1)
        assert label == labels[class_index]
        assert float(probability) == pytest.approx(
            expected[0, class_index], rel=MODEL_L2_TOLERANCE, abs=1e-6
        )
    error = models.compute_relative_l2(
        kernelmill.compile(directory / "resnet.onnx")(pixels), expected
    )
    print(*stdout.splitlines()[-5:], f"relative L2 {error:.1e}", sep="\n")
    assert error <= MODEL_L2_TOLERANCE
