"""Times the contenders of one operator case interleaved, and checks each against float64."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod

import numpy as np

from benchmarks import ours
from benchmarks.cases import DIRECT_VARIANTS, SWEEP_CASE_COUNTS, Case, count_flops
from benchmarks.peers import graphs
from benchmarks.peers.runtimes import RUNTIMES
from benchmarks.selection import Selection
from benchmarks.timing import Contender, Measurement, Timing, time_interleaved
from kernelmill import reference
from kernelmill.execution import machine
from kernelmill.input_patterns import apply_pattern
from kernelmill.ir.problem import Problem
from kernelmill.ir.tensor import DType
from kernelmill.ops.grid import AffineGrid
from kernelmill.targets.target import get_native_target

_SAMPLE_COUNT = 2**16  # Elements compared per output: comparing all would outlast the timing.
# The peers document no error bound.
_PEER_L2_TOLERANCE = {DType.F32: 1e-3, DType.F16: 1e-2, DType.BF16: 2e-2}


def create_inputs(problem: Problem) -> dict[str, np.ndarray]:
    """f32 inputs that are exact in f16 and bf16, so that one reference serves every variant."""
    rng, arrays = np.random.default_rng(0), {}
    for value in problem.graph.inputs:
        shape = value.type.shape
        if value.name == "theta":
            array = _create_theta(rng, shape)
        elif value.name == "grid":  # A smooth warp, as in real workloads.
            rank = shape[-1]
            (array,) = AffineGrid(shape[1:-1]).compute_reference(
                [_create_theta(rng, (shape[0], rank, rank + 1))]
            )
        else:
            array = rng.standard_normal(shape, np.float32)
            if value.name in ("weight", "phi"):
                array /= np.sqrt(prod(shape[1:]))
            array = array.astype(DType.BF16.numpy).astype(np.float32)
            array[np.abs(array) < 2**-14] = 0
        arrays[value.name] = np.ascontiguousarray(array, np.float32)
    return arrays


def _create_theta(rng: np.random.Generator, shape: Sequence[int]) -> np.ndarray:
    return np.eye(*shape[1:]) + rng.normal(0, 0.1, shape)


def _get_peer_factories(case: Case, arrays, selection: Selection) -> dict[str, Callable]:
    problem, factories = case.create_problem(), {}
    if selection.selects_contender("torch") or selection.selects_contender("copy"):
        from benchmarks.peers import pytorch

        factories |= pytorch.get_factories(problem, arrays)
    if case.group in SWEEP_CASE_COUNTS:
        factories.pop("torch.compile", None)  # It compiles each shape for many seconds.
    if any(map(selection.selects_contender, RUNTIMES)) and (
        model := graphs.create_model(problem, arrays)
    ):
        runtime_inputs = [arrays[graph_input.name] for graph_input in model.graph.input]
        factories |= {
            name: partial(factory, model.SerializeToString(), runtime_inputs)
            for name, factory in RUNTIMES.items()
        }
    return {
        name: factory for name, factory in factories.items() if selection.selects_contender(name)
    }


def _create_peak_probe(threads: int, peaks: list[float]) -> Contender:
    """A contender that appends the FMA peak to `peaks`, interleaved because the peak drifts too."""
    measure_peak = partial(machine.measure_fma_peak.__wrapped__, get_native_target(), threads)
    return Contender(lambda: peaks.append(measure_peak()), lambda _: [])


def build_case(case: Case, selection: Selection) -> None:
    """Populates the caches of kernelmill and `torch.compile`."""
    if selection.selects_contender("kernelmill"):
        ours.build_library(case)
    problem = case.create_problem()
    if problem.operator.startswith("conv") or case.group in SWEEP_CASE_COUNTS:
        return
    if factory := _get_peer_factories(case, create_inputs(problem), selection).get("torch.compile"):
        for threads in selection.threads:
            factory(threads).run()


def measure_case(case: Case, selection: Selection, budget: float) -> Iterator[Measurement]:
    problem = case.create_problem()
    arrays, first_input = create_inputs(problem), problem.graph.inputs[0].name
    arrays[first_input] = apply_pattern(case.pattern, arrays[first_input], seed=0)
    rng, samples = np.random.default_rng(0), []
    for array in reference.evaluate_graph(problem.graph, list(arrays.values())):
        indices = np.unravel_index(rng.integers(array.size, size=_SAMPLE_COUNT), array.shape)
        samples.append((indices, array[indices]))

    def create_measurement(
        name: str, contender: Contender, threads: int, timing: Timing
    ) -> Measurement:
        ms, results = timing
        variant_problem = case.create_problem(name) if name in specializations else None
        outputs = zip(results, samples, (variant_problem or problem).graph.outputs, strict=False)
        accuracies = [
            reference.measure_accuracy(y[indices], expected, value.type.dtype)
            for y, (indices, expected), value in outputs
        ]
        error = max((accuracy.relative_l2 for accuracy in accuracies), default=0.0)
        tolerance = _PEER_L2_TOLERANCE[problem.graph.inputs[0].type.dtype]
        is_correct = (
            all(accuracy.is_within_bound for accuracy in accuracies)
            if variant_problem
            else error <= tolerance
        )
        key = case.group, case.name, name, variant_problem is not None, threads
        return Measurement(*key, ms, error, is_correct, contender.notes)

    specializations = (
        ours.load_specializations(case) if selection.selects_contender("kernelmill") else {}
    )
    peers = _get_peer_factories(case, arrays, selection)
    for threads in selection.threads:
        contenders = {
            name: ours.create_contender(
                case.create_problem(name), specializations[name], arrays, threads
            )
            for name in filter(selection.selects_variant, specializations)
        }
        contenders |= {
            name: contender for name, factory in peers.items() if (contender := factory(threads))
        }
        peaks: list[float] = []
        probes = (
            [_create_peak_probe(threads, peaks)]
            if contenders.keys() & DIRECT_VARIANTS.keys()
            else []
        )
        for name, timing in zip(
            contenders, time_interleaved([*contenders.values(), *probes], budget), strict=False
        ):
            measurement = create_measurement(name, contenders[name], threads, timing)
            if name in DIRECT_VARIANTS:
                measurement.notes["peak_share"] = (
                    count_flops(problem) / (measurement.ms / 1e3) / max(peaks)
                )
            yield measurement
        del contenders  # Releases their threads and memory.
