"""Tuning records of format 1 that cover every kernel family and every token of a schedule name.

Release 0.1.0 wrote the files in format_1/. They never change: every later release must load them.
"""

import json
import re
import shutil
from pathlib import Path

import pytest

from kernelmill import project
from kernelmill.options import Options
from kernelmill.targets.target import TARGETS
from kernelmill.tuning.migration import format_version_1_name, parse_version_1_key
from kernelmill.tuning.records import get_record_path, load_record, save_record
from support import models

FIXTURES = Path(__file__).with_name("format_1")
SPEC = FIXTURES / "operators.toml"
TARGET_NAMES = ("avx2", "neon", "cortex-m55")

# Each operator class, since its attributes are part of a record's key.
MODEL = """
    (float[1, 8, 6, 6] x, float[1, 2, 20, 8] q, float[1, 2, 2, 8] few, float[2, 2, 1, 2, 3, 4] deep)
    => (RESULTS) {
        normalized = GroupNormalization <num_groups = 2> (x, channels, channels)
        activated = Relu(normalized)
        conv = Conv <pads = [1, 1, 1, 1]> (activated, weight)
        nearest = Resize <mode = "nearest"> (x, , scales)
        upsampled = Conv <pads = [1, 1, 1, 1]> (nearest, weight)
        transposed = ConvTranspose <strides = [2, 2]> (x, weight)
        strided = ConvTranspose <strides = [3, 3], output_padding = [1, 1]> (x, weight)
        maximum = MaxPool <kernel_shape = [3, 3]> (x)
        average = AveragePool <kernel_shape = [2, 2], strides = [2, 2]> (x)
        linear = Resize <mode = "linear"> (x, , scales)
        padded = Pad <mode = "reflect"> (x, pads)
        joined = Concat <axis = 3> (x, x)
        sliced = Slice(x, one, three, three)
        gathered = Gather <axis = 1> (x, indices)
        permuted = Transpose <perm = [0, 2, 1, 3]> (x)
        reshaped = Reshape(x, flat)
        expanded = Expand(x, larger)
        mean = ReduceMean(x, three)
        softmax = Softmax(x)
        tanh = Tanh(x)
        layer_norm = LayerNormalization(q, channels)
        product = MatMul(q, matrix)
        vector_product = MatMul(few, matrix)
        batched_product = MatMul(deep, small_matrix)
        attention = Attention(q, q, q)
        decoded = Attention(few, q, q)
    }
"""
INTERMEDIATES = ("normalized", "activated", "nearest")
CONSTANTS = {
    "channels": (8,),
    "weight": (8, 8, 3, 3),
    "matrix": (8, 12),
    "small_matrix": (4, 5),
    "scales": [1.0, 1.0, 2.0, 2.0],
    "pads": [0, 0, 1, 1, 0, 0, 1, 1],
    "one": [1],
    "three": [3],
    "indices": [3, 0, 5],
    "flat": [8, 36],
    "larger": [2, 8, 6, 6],
}

# For each family, the tokens that follow it in the schedule names of release 0.1.0.
TOKENS = {
    "direct": "outputs width groups inputs tile box slab chunk staging pixels planes chunks none"
    " adjacent for each item",
    "indirect": "outputs inputs pairs tile box chunk",
    "winograd lines": "outputs width inputs tile box chunk transposed",
    "winograd": "summed snug tile block run slab chunk weights stored streamed transposed",
    "stencil comb": "h w staged planes",
    "stencil": "planes channels staged band runs",
    "strips": "tile",
    "phases": "fastest smallest",
    "few": "queries",
    **dict.fromkeys(["dots", "blocked", "map", "copy", "resample", "reduce", "softmax"], ""),
    **dict.fromkeys(["moments", "runs", "tiles", "sample", "affine_grid"], ""),
    **dict.fromkeys(["mhc_pre", "mhc_sinkhorn", "mhc_post"], ""),
}


def write_model(directory):
    results = [name for name in re.findall(r"(?m)^ {8}(\w+) =", MODEL) if name not in INTERMEDIATES]
    model = models.parse_model(MODEL.replace("RESULTS", ", ".join(results)), 23, **CONSTANTS)
    path = directory / "model.onnx"
    path.write_bytes(model.SerializeToString())
    return path


def read_choices(source):
    return json.loads((FIXTURES / f"{source}.tuning.json").read_text())["choices"]


def split_tokens(schedule):
    family = next(family for family in TOKENS if f"{schedule} ".startswith(f"{family} "))
    return {(family, token) for token in ["", *re.findall(r"\b[a-z]+\b", schedule[len(family) :])]}


@pytest.mark.parametrize("target_name", TARGET_NAMES)
@pytest.mark.parametrize("source_name", [SPEC.name, "model.onnx"])
def test_every_recorded_schedule_is_selected(source_name, target_name, tmp_path):
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)
    write_model(tmp_path)
    options = Options(ram_budget=2**30)  # Cortex-M's default budget would exclude some schedules
    programs = project.load_project(
        tmp_path / source_name, [TARGETS[target_name]], options
    ).programs
    actual = {s.workload: format_version_1_name(s.schedule) for p in programs for s in p.run}
    choices = read_choices(source_name).items()
    assert actual == {
        parse_version_1_key(key): name for key, name in choices if key.startswith(target_name)
    }


@pytest.mark.parametrize("source_name", [SPEC.name, "model.onnx"])
def test_migrated_record_equals_the_format_2_fixture(source_name, tmp_path):
    """With the test above, this pins every name in format 2. The fixture never changes either."""
    entries = load_record(FIXTURES / source_name)
    fixture_source = FIXTURES.with_name("format_2") / source_name
    assert len(entries) == len(read_choices(source_name))
    assert entries == load_record(fixture_source)
    save_record(tmp_path / source_name, entries)
    assert (
        get_record_path(tmp_path / source_name).read_text()
        == get_record_path(fixture_source).read_text()
    )


def test_records_cover_every_family_and_token():
    choices = read_choices(SPEC.name) | read_choices("model.onnx")
    avx2_schedules = [name for key, name in choices.items() if key.startswith("avx2")]
    expected = {
        (family, token) for family, tokens in TOKENS.items() for token in ["", *tokens.split()]
    }
    assert set().union(*map(split_tokens, avx2_schedules)) == expected
