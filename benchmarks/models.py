"""Times whole networks. Each contender runs in a new process, to isolate its peak memory."""

import multiprocessing
import re
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import kernelmill
from benchmarks.peers.runtimes import RUNTIMES
from benchmarks.selection import Selection
from benchmarks.timing import (
    Contender,
    Measurement,
    disable_peer_telemetry,
    get_min_times,
    retain_freed_memory,
    time_round,
    warm_up,
)
from kernelmill.reference import MODEL_L2_TOLERANCE

GROUPS = {
    "sd_vae_decoder": "sd-vae",
    "taesd_decoder": "taesd",
    "segresnet": "monai",
    "dynunet": "monai",
    "resnet18": "resnet18",
    "resnet50": "classifiers",
    "mobilenet_v2": "classifiers",
    "sd_vae_decoder_512": "memory",  # Run once, with the allocator's default settings.
}
_PEER_L2_TOLERANCE = 1e-3
_ROUND_COUNT = 10


@contextmanager
def _spawn_process() -> Iterator[Callable]:
    """Yields a function that calls its argument in a new process."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=disable_peer_telemetry) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def call_in_new_process(function: Callable, *arguments: Any) -> Any:
    with _spawn_process() as call:
        return call(function, *arguments)


def _export_model(name: str, directory: Path) -> None:
    """Writes the model, and an .npz file with an input and PyTorch's f32 output."""
    from benchmarks.networks import NETWORKS, get_exported_path

    get_exported_path(name, directory)
    module, x = NETWORKS[name].build()
    np.savez(directory / f"{name}.partial.npz", x=x.numpy(), y=module(x).numpy())
    (directory / f"{name}.partial.npz").replace(directory / f"{name}.npz")


def get_model_path(name: str, directory: Path) -> Path:
    if not (directory / f"{name}.npz").exists():
        call_in_new_process(_export_model, name, directory)
    return directory / f"{name}.onnx"


def _read_peak_megabytes() -> float:
    # `getrusage` would count the parent's memory too.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def _compile_model(path: Path) -> None:
    kernelmill.compile(path)


def build_model(name: str, directory: Path, selection: Selection) -> None:
    path = get_model_path(name, directory)
    if selection.selects_contender("kernelmill"):
        call_in_new_process(_compile_model, path)


def time_build(path: Path) -> tuple[float, float]:
    """Seconds and peak megabytes of `kernelmill.compile`."""
    start = time.perf_counter()
    _compile_model(path)
    return time.perf_counter() - start, _read_peak_megabytes()


def _create_kernelmill_contender(path: Path, inputs, threads: int) -> Contender:
    return Contender(partial(kernelmill.compile(path, threads=threads), *inputs), lambda y: [y])


def _create_torch_contender(
    path: Path, inputs, threads: int, is_channels_last: bool = False
) -> Contender:
    import torch
    from torch.fx.experimental.optimization import fuse

    from benchmarks.networks import NETWORKS
    from benchmarks.peers import pytorch

    module, x = NETWORKS[path.stem].build()
    if any(isinstance(submodule, torch.nn.BatchNorm2d) for submodule in module.modules()):
        module = fuse(module)
    if is_channels_last:
        x = pytorch.to_channels_last(x)
        for parameter in module.parameters():
            parameter.data = pytorch.to_channels_last(parameter.data)
    return pytorch.create_contender(module, [x], threads)


_CONTENDER_FACTORIES = {
    "kernelmill": _create_kernelmill_contender,
    "torch": _create_torch_contender,
    "torch channels-last": partial(_create_torch_contender, is_channels_last=True),
    **RUNTIMES,
}


_process_contender: Contender  # Set in each contender's process.


def _start_contender(path: Path, name: str, threads: int, seconds: float) -> Measurement | None:
    """Creates and warms up this process's contender, and checks its output."""
    global _process_contender
    group, data = GROUPS[path.stem], np.load(path.with_suffix(".npz"))
    if group != "memory":
        retain_freed_memory()
    if not (contender := _CONTENDER_FACTORIES[name](path, [data["x"]], threads)):
        return None
    _process_contender = contender
    ms, (y,) = warm_up(contender, seconds)
    notes, is_ours = {"peak_mb": _read_peak_megabytes()}, name == "kernelmill"
    error = float(np.linalg.norm(y - data["y"]) / np.linalg.norm(data["y"]))
    is_correct = error <= (MODEL_L2_TOLERANCE if is_ours else _PEER_L2_TOLERANCE)
    return Measurement(
        group, path.stem, "f32" if is_ours else name, is_ours, threads, ms, error, is_correct, notes
    )


def _time_process_contender(seconds: float) -> float:
    return time_round(_process_contender, seconds)


def _measure_interleaved(
    path: Path, names: Iterable[str], threads: int, budget: float
) -> list[Measurement]:
    measurements, timers = [], []
    with ExitStack() as stack:
        for name in names:
            call = stack.enter_context(_spawn_process())
            if measurement := call(_start_contender, path, name, threads, budget / _ROUND_COUNT):
                measurements.append(measurement)
                timers.append(partial(call, _time_process_contender, budget / _ROUND_COUNT))
        times = get_min_times(timers, _ROUND_COUNT)
    return [
        replace(measurement, ms=ms) for measurement, ms in zip(measurements, times, strict=True)
    ]


def measure_model(
    name: str, directory: Path, selection: Selection, budget: float
) -> Iterator[Measurement]:
    build_model(name, directory, selection)
    path = get_model_path(name, directory)
    if GROUPS[name] == "memory":
        for contender in filter(
            selection.selects_contender, ("kernelmill", "onnxruntime", "openvino")
        ):
            if measurement := call_in_new_process(
                _start_contender, path, contender, selection.threads[-1], 0
            ):
                yield measurement
        return
    contenders = [
        contender
        for contender in _CONTENDER_FACTORIES
        if contender != "ncnn" or GROUPS[name] == "taesd"
    ]
    for threads in selection.threads:
        yield from _measure_interleaved(
            path, filter(selection.selects_contender, contenders), threads, budget
        )
