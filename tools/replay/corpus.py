"""The problems to replay. Each is a file that a user could write, so any commit can read it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import tomli_w
from benchmarks.small_networks import NETWORKS

from tools.replay import networks, specs

NETWORK_COUNT = 80
NETWORK_STORAGES = (None, None, None, "f16", "bf16")


@dataclass(frozen=True)
class Problem:
    name: str
    write_file: Callable[[Path], Path]  # given a directory, returns the path of a spec or a model
    storage: str | None = None


def list_problems(model_directory: Path | None) -> Iterator[Problem]:
    for path in sorted(model_directory.glob("*.onnx")) if model_directory else ():
        yield Problem(f"model_{path.stem}", partial(_get_existing_file, path))
    for name in NETWORKS:
        yield Problem(f"model_{name}", partial(_write_benchmark_network, name))
    for seed in range(NETWORK_COUNT):
        storage = NETWORK_STORAGES[seed % len(NETWORK_STORAGES)]
        yield Problem(f"network_{seed}", partial(_write_random_network, seed), storage)
    for category, (count, _) in specs.CATEGORIES.items():
        for seed in range(count):
            yield Problem(f"{category}_{seed}", partial(_write_spec, category, seed))


def _get_existing_file(path: Path, _directory: Path) -> Path:
    return path


def _write_benchmark_network(name: str, directory: Path) -> Path:
    return _write_bytes(directory / "model.onnx", NETWORKS[name]().SerializeToString())


def _write_random_network(seed: int, directory: Path) -> Path:
    return _write_bytes(directory / "model.onnx", networks.create_network(seed).SerializeToString())


def _write_spec(category: str, seed: int, directory: Path) -> Path:
    text = tomli_w.dumps({"kernel": [specs.create_entry(category, seed)]})
    return _write_bytes(directory / "spec.toml", text.encode())


def _write_bytes(path: Path, content: bytes) -> Path:
    path.write_bytes(content)
    return path
