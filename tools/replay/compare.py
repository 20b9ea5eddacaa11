"""Compares two recordings, in the cases, variants and fields that both were asked to record."""

import json
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

RECORDING_FILE = "recording.json"
FIELDS = ("schedule", "estimate", "arena", "source", "constants", "object", "output")


@dataclass
class Comparison:
    compared_counts: Counter[str] = field(default_factory=Counter)  # by field
    difference_counts: Counter[str] = field(default_factory=Counter)
    messages: list[str] = field(default_factory=list)

    def compare_values(self, label: str, name: str, expected: object, actual: object) -> None:
        self.compared_counts[name] += 1
        if expected != actual:
            self.difference_counts[name] += 1
            self.messages.append(f"{label}: {name}: expected {expected}, got {actual}")


def compare_recordings(
    expected_directory: Path, actual_directory: Path, ignored_fields: Collection[str] = ()
) -> Comparison:
    expected, actual = (
        json.loads((directory / RECORDING_FILE).read_text())
        for directory in (expected_directory, actual_directory)
    )
    variants = [name for name in expected["variants"] if name in actual["variants"]]
    comparison = Comparison()
    for case in sorted(expected["cases"].keys() & actual["cases"].keys()):
        for variant in variants:
            before, after = (r["cases"][case].get(variant, {}) for r in (expected, actual))
            label = f"{case}.{variant}"
            if before or after:
                comparison.compare_values(label, "exists", bool(before), bool(after))
            for name in FIELDS:
                if name in before and name in after and name not in ignored_fields:
                    comparison.compare_values(label, name, before[name], after[name])
    return comparison
