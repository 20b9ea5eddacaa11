"""Compares compiled programs with the float64 reference, through the C runtime."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from math import sqrt
from pathlib import Path

import numpy as np

from kernelmill import reference
from kernelmill.errors import Error
from kernelmill.execution import harness
from kernelmill.execution.input_files import InputSet
from kernelmill.execution.sensitivity import is_explained_by_rounding
from kernelmill.input_patterns import NOISE, apply_pattern, list_patterns
from kernelmill.ir.graph import Graph, Value
from kernelmill.ir.layouts import from_storage, to_storage
from kernelmill.ir.problem import MODEL, Problem
from kernelmill.ir.program import Program
from kernelmill.ir.tensor import Array, DType
from kernelmill.progress import Progress, ignore_progress
from kernelmill.reference import Accuracy
from kernelmill.targets.target import AVX512_EMULATED, Target
from kernelmill.toolchain import MissingToolError, cmake
from kernelmill.toolchain.platforms import Platform, get_platform

# One element, a few, and enough to fill a batch tile and leave a remainder.
BATCH_SIZES = (1, 3, 37)
_MAX_TENSOR_ELEMENTS = 2**22  # limits the default batch sizes
_EPSILON: dict[DType | None, float] = {DType.F16: 2**-10, DType.BF16: 2**-7}
THREAD_COUNT = 3  # odd, so that the task ranges are uneven
# One pattern of each kind: each costs a run and a reference. Most models would overflow on 1e20.
_MODEL_PATTERNS = ("zero outside a sphere", "fill value -9999", "spikes of 1e3", "offset 1000")
_OPERATOR_PATTERNS = (*_MODEL_PATTERNS, "fill value 1e20")
_LARGE_TENSOR_ELEMENTS = 2**20  # above this, a reference takes seconds: only two patterns are tried

UserInputs = Mapping[Problem, Sequence[InputSet]]


@dataclass(frozen=True)
class VerificationResult:
    program: Program
    batch: int | None  # None unless the batch size is a run-time value
    accuracy: Accuracy | None = None
    stack_bytes: int = 0
    error_message: str = ""  # empty for a pass
    input_name: str = NOISE  # the first input that failed, or else the one nearest to a bound
    skipped_inputs: tuple[str, ...] = ()  # patterns on which rounding alone exceeds the bound


@dataclass(frozen=True)
class ExecutionEnvironment:
    """How a target's code is executed on this machine."""

    target: Target  # the requested target, or its emulation
    platform: Platform
    description: str  # for the report


def get_execution_environment(
    target: Target, toolchain: Path | None = None
) -> ExecutionEnvironment:
    """Raises `MissingToolError` if this machine can neither run nor emulate `target`."""
    platform = get_platform([target], toolchain)
    cmake.require_tools(platform)
    if platform.toolchain_file:
        return ExecutionEnvironment(target, platform, "under emulation")
    if target.is_runnable_on_host:
        return ExecutionEnvironment(target, platform, "on this processor")
    if target.name == AVX512_EMULATED.name:
        description = "emulated with compiler vector types: this processor lacks AVX-512"
        return ExecutionEnvironment(AVX512_EMULATED, platform, description)
    raise MissingToolError(f"this processor lacks {target.name}")


def verify_programs(
    programs: Sequence[Program],
    environment: ExecutionEnvironment,
    requested_batch_sizes: Sequence[int] = (),
    thread_count: int = THREAD_COUNT,
    progress: Progress = ignore_progress,
    storage: DType | None = None,
    user_inputs: UserInputs | None = None,
) -> list[VerificationResult]:
    """`programs` must have been planned for `environment.target`, with this `storage`."""
    with harness.build_harness(programs, environment.platform, progress) as runner:
        return verify_outputs(
            runner, requested_batch_sizes, thread_count, progress, storage, user_inputs
        )


def verify_outputs(
    runner: harness.Harness,
    requested_batch_sizes: Sequence[int] = (),
    thread_count: int = THREAD_COUNT,
    progress: Progress = ignore_progress,
    storage: DType | None = None,
    user_inputs: UserInputs | None = None,
) -> list[VerificationResult]:
    results = []
    for index, program in enumerate(runner.programs):
        progress("Verifying", index, len(runner.programs))
        batch_sizes = _select_batch_sizes(program, requested_batch_sizes)
        # Patterns use one batch size: the second, which by default has several elements.
        structured_batch = batch_sizes[:2][-1]
        for batch in batch_sizes:
            noise = InputSet(
                NOISE, harness.create_random_inputs(program.problem, batch or 1, index), batch
            )
            structured = (
                _apply_patterns(program.problem, noise, index) if batch == structured_batch else ()
            )
            results.append(_verify_inputs(runner, index, noise, structured, thread_count, storage))
        for input_set in (user_inputs or {}).get(program.problem, ()):
            results.append(_verify_inputs(runner, index, input_set, (), thread_count, storage))
    return results


def _select_batch_sizes(program: Program, requested: Sequence[int]) -> Sequence[int | None]:
    if not harness.is_batched(program.problem):
        return [None]
    batch_element_size = max(
        value.type.size for value in program.problem.tensors if value and value.type.batched
    )
    max_elements = _MAX_TENSOR_ELEMENTS if program.target.is_hosted else _MAX_TENSOR_ELEMENTS // 64
    return requested or sorted(
        {min(batch, max(2, max_elements // batch_element_size)) for batch in BATCH_SIZES}
    )


def _apply_patterns(problem: Problem, noise: InputSet, seed: int) -> Iterator[InputSet]:
    """Applies each pattern to all inputs of a model, or to the first input of an operator."""
    is_model = problem.operator == MODEL
    values = problem.graph.inputs if is_model else problem.graph.inputs[:1]
    representable = list_patterns(*(value.type.dtype for value in values))
    names = _MODEL_PATTERNS if is_model else _OPERATOR_PATTERNS
    types = (
        value.type.with_batch(noise.batch or 1) for value in (*values, *problem.graph.producer)
    )
    is_large = any(type.size > _LARGE_TENSOR_ELEMENTS for type in types)
    for name in names[:2] if is_large else names:
        if name in representable:
            arrays = {value: apply_pattern(name, noise.arrays[value], seed) for value in values}
            yield InputSet(name, noise.arrays | arrays, noise.batch)


def _verify_inputs(
    runner: harness.Harness,
    index: int,
    required: InputSet,
    structured: Iterable[InputSet],
    thread_count: int,
    storage: DType | None,
) -> VerificationResult:
    """Stops at the first failure. Only the `structured` inputs may be skipped."""
    program = runner.programs[index]
    results, skipped = [], []
    for inputs in chain([required], structured):
        result = VerificationResult(program, inputs.batch, input_name=inputs.name)
        batch = inputs.batch or 1
        try:
            measurements = runner.run(
                harness.Mode.VERIFY, index, inputs.arrays, batch, thread_count
            )
            outputs = _decode_outputs(
                program.problem, runner.read_tensor_bytes(), inputs.arrays, batch
            )
        except Error as error:
            return replace(result, error_message=str(error))
        stack_bytes = int(measurements["stack"][0][0])
        accuracy, error_message = _check_bounds(
            program, inputs.arrays, outputs, storage, inputs is not required
        )
        if stack_bytes > program.target.stack_bytes:
            error_message = error_message or "stack usage exceeds the bound"
        results.append(
            replace(result, accuracy=accuracy, stack_bytes=stack_bytes, error_message=error_message)
        )
        if error_message:
            return results[-1]
        if accuracy is None:
            skipped.append(inputs.name)
    worst = max(
        results, key=lambda result: result.accuracy.bound_fraction if result.accuracy else 0
    )
    max_stack_bytes = max(result.stack_bytes for result in results)
    return replace(worst, stack_bytes=max_stack_bytes, skipped_inputs=tuple(skipped))


def _check_bounds(
    program: Program,
    inputs: Mapping[Value, Array],
    outputs: Mapping[Value, Array],
    storage: DType | None,
    may_skip: bool,
) -> tuple[Accuracy | None, str]:
    """Returns the accuracy (None for a skipped input) and the error message (empty for a pass)."""
    graph, is_model = program.problem.graph, program.problem.operator == MODEL
    arrays = [inputs[value] for value in graph.inputs]
    accuracies = list(_measure_accuracies(program, inputs, outputs, storage))
    worst = max(accuracies, key=lambda accuracy: accuracy.bound_fraction)
    # A 16-bit model also rounds its weights and activations, which this bound does not allow for.
    if not is_model or not _get_model_epsilon(graph, storage):
        locality = reference.measure_locality(graph, arrays, outputs[graph.outputs[0]]) or 0
        if locality > 1:
            return replace(worst, bound_fraction=locality), "outside the locality bound"
        worst = replace(worst, bound_fraction=max(worst.bound_fraction, locality))
    if worst.is_within_bound:
        return worst, ""
    # A single operator guarantees its bound for any input. A later node may amplify its error.
    if may_skip and (is_model or len(graph.nodes) > 1):
        l2_errors = [
            0 if accuracy.is_within_bound else accuracy.relative_l2 for accuracy in accuracies
        ]
        if is_explained_by_rounding(graph, arrays, storage, l2_errors):
            return None, ""
    return worst, "outside the accuracy bound"


def _decode_outputs(
    problem: Problem, tensor_bytes: Array, inputs: Mapping[Value, Array], batch: int
) -> dict[Value, Array]:
    types = [(value, value.type.with_batch(batch)) for value in problem.tensors if value]
    ends = np.cumsum([type.nbytes for _, type in types])
    first_run, *other_runs = tensor_bytes.reshape(-1, ends[-1])
    outputs = {}
    for (value, type), stored in zip(types, np.split(first_run, ends[:-1]), strict=True):
        outputs[value] = from_storage(stored.view(type.dtype.numpy), type)
        if to_storage(inputs.get(value, outputs[value]), type.layout).tobytes() != stored.tobytes():
            cause = "was changed" if value in inputs else "has unused lanes that are not zero"
            raise Error(f"{value.name} {cause}")
    if not all(np.array_equal(first_run, other) for other in other_runs):
        raise Error("the result depends on the threads, or on packing the weights")
    return outputs


def _measure_accuracies(
    program: Program,
    inputs: Mapping[Value, Array],
    outputs: Mapping[Value, Array],
    storage: DType | None,
) -> Iterator[Accuracy]:
    graph = program.problem.graph
    expected = reference.evaluate_graph(graph, [inputs[value] for value in graph.inputs])
    relaxed_accuracy = any(getattr(node.op, "relaxed_accuracy", False) for node in graph.nodes)
    for index, (value, ref) in enumerate(zip(graph.outputs, expected, strict=True)):
        accuracy = reference.measure_accuracy(
            outputs[value], ref, value.type.dtype, relaxed_accuracy
        )
        if program.problem.operator == MODEL:
            accuracy = Accuracy(
                accuracy.relative_l2, accuracy.relative_l2 / _get_model_tolerance(graph, storage)
            )
        elif not accuracy.is_within_bound:
            # Allow for cancellation only on failure: it costs as much as the reference.
            node = graph.nodes[0]
            operands = [
                np.asarray(inputs.get(operand, operand.data), float) for operand in node.inputs
            ]
            with np.errstate(all="ignore"):  # the user's inputs may not be finite
                terms = node.op.compute_magnitudes(operands)
            if terms:
                accuracy = reference.measure_accuracy(
                    outputs[value], ref, value.type.dtype, relaxed_accuracy, terms[index]
                )
        yield accuracy


def _get_model_tolerance(graph: Graph, storage: DType | None) -> float:
    """The relative L2 tolerance. 16-bit rounding errors accumulate as a random walk."""
    rounding_error = _get_model_epsilon(graph, storage) * sqrt(len(graph.nodes))
    return reference.MODEL_L2_TOLERANCE + rounding_error


def _get_model_epsilon(graph: Graph, storage: DType | None) -> float:
    """Returns the epsilon of the model's least precise 16-bit type, or 0 if it has none."""
    values = (value for node in graph.nodes for value in node.inputs + node.outputs)
    return max(
        _EPSILON.get(dtype, 0) for dtype in {storage, *(value.type.dtype for value in values)}
    )
