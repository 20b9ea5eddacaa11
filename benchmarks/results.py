"""The saved measurements, and their comparison with the peers."""

import json
import platform
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.cases import Goal
from benchmarks.timing import Measurement

VERSION = 1
_JSON_KEYS = {"is_ours": "ours", "is_correct": "right"}  # Where they differ from the field names.
_PACKAGES = ("kernelmill", "torch", "onnxruntime", "openvino", "ncnn")


class Results:
    """The results file. Measurements are keyed by case, contender and thread count, so that
    partial runs accumulate."""

    def __init__(self, path: Path) -> None:
        self.path, self.machine, self._measurements = path, _describe_machine(), {}
        if path.exists():
            saved = json.loads(path.read_text())
            if saved.get("version") != VERSION:
                raise SystemExit(f"{path}: version: expected {VERSION}, got {saved.get('version')}")
            self.machine = saved["machine"]
            self.add(map(_parse_measurement, saved["measurements"]))

    @property
    def measurements(self) -> list[Measurement]:
        return list(self._measurements.values())

    def save(self) -> None:
        self.machine = _describe_machine()
        records = ",\n".join(map(_format_measurement, self.measurements))
        header = f'"version": {VERSION}, "machine": {json.dumps(self.machine)}'
        temporary_path = self.path.with_suffix(".partial")
        temporary_path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.write_text(f'{{{header}, "measurements": [\n{records}\n]}}\n')
        temporary_path.replace(self.path)

    def add(self, measurements: Iterable[Measurement]) -> None:
        self._measurements |= {
            (measurement.case, measurement.contender, measurement.threads): measurement
            for measurement in measurements
        }


def _parse_measurement(record: dict[str, Any]) -> Measurement:
    field_names = {key: name for name, key in _JSON_KEYS.items()}
    return Measurement(**{field_names.get(key, key): value for key, value in record.items()})


def _format_measurement(measurement: Measurement) -> str:
    return json.dumps(
        {_JSON_KEYS.get(name, name): value for name, value in vars(measurement).items()}
    )


@cache
def _describe_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    packages = [next(metadata.distributions(name=name), None) for name in _PACKAGES]
    versions = ", ".join(f"{package.name} {package.version}" for package in packages if package)
    return f"{model[1] if model else platform.machine()}; {versions}"


@dataclass(frozen=True)
class Comparison:
    ours: Measurement
    peer: Measurement

    @property
    def speedup(self) -> float:
        return self.peer.ms / self.ours.ms


_BASELINE_FILTERS = {
    "peers": lambda name: name != "copy",
    "peers but ncnn": lambda name: name not in ("copy", "ncnn"),
    "ncnn": lambda name: name == "ncnn",
    "copy": lambda name: name == "copy",
}


def compare_with_peers(
    measurements: Iterable[Measurement], goal: Goal | None = None
) -> list[Comparison]:
    """Pairs each kernelmill measurement that `goal` covers with its fastest correct peer."""
    goal, measurements, peers = goal or Goal(1), list(measurements), defaultdict(list)
    for measurement in measurements:
        if (
            not measurement.is_ours
            and measurement.is_correct
            and _BASELINE_FILTERS[goal.baseline](measurement.contender)
        ):
            peers[measurement.case, measurement.threads].append(measurement)
    return [
        Comparison(
            measurement, min(peers[measurement.case, measurement.threads], key=lambda peer: peer.ms)
        )
        for measurement in measurements
        if measurement.is_ours
        and measurement.contender.startswith(goal.variants)
        and peers[measurement.case, measurement.threads]
    ]
