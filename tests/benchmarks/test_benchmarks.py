"""The benchmark's reporting and correctness checks. No timing is asserted."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run_benchmarks(output_directory, *arguments):
    command = [sys.executable, "-m", "benchmarks", "--output", output_directory, *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def test_report_compares_with_fastest_correct_peer(tmp_path):
    def create_record(contender, ms, is_ours=False, is_correct=True):
        common_fields = {"group": "tiny", "case": "a", "threads": 1, "error": 0.5}
        return common_fields | {
            "contender": contender,
            "ms": ms,
            "ours": is_ours,
            "right": is_correct,
        }

    records = [
        create_record("channels-first", 2, is_ours=True),
        create_record("blocked", 1, is_ours=True, is_correct=False),
        create_record("torch", 8),
        create_record("ncnn", 3),
        create_record("openvino", 1, is_correct=False),
    ]
    saved = {"version": 1, "machine": "A machine", "measurements": records}
    (tmp_path / "results.json").write_text(json.dumps(saved))
    process = run_benchmarks(tmp_path, "--report-only")
    assert process.returncode == 1, process.stderr
    assert (
        "| tiny | channels-first | 1 | peers | 1.50x | 1.50x | 2.00x | **missed** |"
        in process.stdout
    )
    assert "| tiny | blocked | 1 | peers | 3.00x | 3.00x | 2.00x | **missed** |" in process.stdout
    assert "| a | openvino | 1 | 0.5 |" in process.stdout
    assert ">1.5<" in (tmp_path / "results.svg").read_text()


@pytest.mark.long
@pytest.mark.parametrize("group", ["sweep", "mixed-sweep"])
def test_every_contender_is_correct_on_random_shapes(group, tmp_path):
    quick_options = "--sweep", "6", "--budget", "0", "--threads", "1"
    process = run_benchmarks(tmp_path, "--class", group, *quick_options)
    assert process.returncode == 0, process.stderr
    records = json.loads((tmp_path / "results.json").read_text())["measurements"]
    assert {record["contender"].split()[0] for record in records} >= {
        "torch",
        "onnxruntime",
        "openvino",
    }
    assert [record for record in records if not record["right"]] == []
