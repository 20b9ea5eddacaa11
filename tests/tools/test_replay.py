"""The replay tool ignores renames, and reports every other change."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from tools.replay import object_code, specs
from tools.replay.compare import FIELDS, RECORDING_FILE
from tools.replay.normalize import normalize_source, tokenize_source

from kernelmill.ir.problem import SIGNATURES

SOURCE = """
static const float table[] = {1, 2, 3};
float scale(int index, float x, float y) { return table[index] * x - y; } /* a comment */
"""


def run_replay(*arguments):
    command = [sys.executable, "-m", "tools.replay", *arguments]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("replacements", "is_equivalent"),
    [
        ({"table": "factors", "scale": "apply_factor", "a comment": "another\none"}, True),
        ({"2, 3": "2, 4"}, False),
        ({"x - y": "y - x"}, False),
        ({"float x": "double x"}, False),
    ],
)
def test_only_renames_keep_source_and_object_hashes(replacements, is_equivalent, tmp_path):
    changed_source = SOURCE
    for old_text, new_text in replacements.items():
        changed_source = changed_source.replace(old_text, new_text)
    normalized_sources, object_hashes = set(), set()
    for source in (SOURCE, changed_source):
        tokens = tokenize_source(source)
        normalized_sources.add(normalize_source(tokens))
        object_hashes.add(object_code.hash_object_code(source, tokens, "portable", tmp_path))
    assert len(normalized_sources) == len(object_hashes) == (1 if is_equivalent else 2)


def test_corpus_has_every_operator():
    entries = (specs.create_entry(name, seed) for name in specs.CATEGORIES for seed in range(3))
    assert {entry["operator"] for entry in entries} == set(SIGNATURES)


def test_recording_is_reproducible_and_differences_are_reported(tmp_path):
    expected, actual = tmp_path / "expected", tmp_path / "actual"
    options = ["--problem", "conv_gemv_0", "--target", "portable", "--family", "direct"]
    options += ["--level", "object", "output", "--jobs", "1"]
    for directory in (expected, actual):
        result = run_replay("record", directory, *options, "--cache", directory / "cache")
        assert result.returncode == 0, result.stderr
    result = run_replay("compare", expected, actual)
    assert result.returncode == 0
    assert all(f"{name}: 0 of 1 differ" in result.stdout for name in FIELDS)

    recording = json.loads((actual / RECORDING_FILE).read_text())
    recording["cases"]["conv_gemv_0.portable"]["direct"]["arena"][0] += 64
    (actual / RECORDING_FILE).write_text(json.dumps(recording))
    result = run_replay("compare", expected, actual)
    assert result.returncode == 1
    assert "conv_gemv_0.portable.direct: arena: expected" in result.stdout
