"""The specialization entries from which the runtime selects: one for each problem and target."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from kernelmill.codegen.kernels import get_entry_name
from kernelmill.ir.problem import (
    MODEL,
    SIGNATURES,
    Problem,
    get_operator_code,
    serialize_attributes,
)
from kernelmill.ir.program import MemorySpace, Program, Step
from kernelmill.ir.tensor import DType, TensorType
from kernelmill.targets.target import TARGETS, Target


@dataclass(frozen=True)
class Tensor:
    name: str
    type: TensorType | None  # None if absent
    flags: tuple[str, ...] = ()  # of `enum km_tensor_flag`


@dataclass(frozen=True, eq=False)
class SpecializationEntry:
    id: int
    key: int
    program: Program
    tensors: tuple[Tensor, ...]
    attribute_words: tuple[int, ...]
    pack: str | None
    run: str

    @property
    def algorithms(self) -> str:
        return ", ".join(dict.fromkeys(step.algorithm for step in self.program.run))

    @property
    def max_buffer_bytes(self) -> int:
        return max(self.program.arena_bytes, *(t.type.nbytes for t in self.tensors if t.type))


def get_symbol_prefix(library: str, target: Target) -> str:
    return f"{library}_{target.name.replace('-', '_')}"


def create_entries(library: str, programs: Sequence[Program]) -> list[SpecializationEntry]:
    """In the table's order: by key, and among equal keys the best target first."""
    entries = []
    counts: Counter[Target] = Counter()
    for id, program in enumerate(programs):
        problem, target = program.problem, program.target
        pack, run = (
            get_entry_name(get_symbol_prefix(library, target), counts[target], p)
            for p in ("pack", "run")
        )
        counts[target] += 1
        words = serialize_attributes(problem.operator, problem.attributes)
        key, tensors = _compute_key(problem, words), _describe_tensors(program)
        entries.append(
            SpecializationEntry(
                id, key, program, tensors, words, pack if program.pack else None, run
            )
        )
    return sorted(
        entries, key=lambda entry: (entry.key, [*TARGETS].index(entry.program.target.name))
    )


def _compute_key(problem: Problem, attributes: tuple[int, ...]) -> int:
    """As runtime/src/plan.c hashes a request."""
    words = list(attributes)
    for value in problem.tensors:
        words += [[*DType].index(value.type.dtype) + 1, *value.type.shape[1:]] if value else [0]
    first = problem.tensors[0]
    assert first
    words.append(first.type.shape[0] if first.type.rank and not first.type.batched else 0)
    key = get_operator_code(problem.operator)
    for word in words:
        key = ((key ^ word) * 0x9E3779B1 + (key >> 15)) % 2**32
    return key


def _describe_tensors(program: Program) -> tuple[Tensor, ...]:
    problem = program.problem
    if problem.operator == MODEL:
        names = [value.name for value in problem.tensors if value]
        input_count = len(problem.graph.inputs)
    else:
        signature = SIGNATURES[problem.operator]
        names = [name.removesuffix("?") for name in signature.inputs + signature.outputs]
        input_count = len(signature.inputs)

    def get_tensor_indices(steps: Sequence[Step]) -> set[int]:
        allocations = (
            program.allocations[view.buffer] for step in steps for view in step.kernel.reads
        )
        return {
            allocation.offset
            for allocation in allocations
            if allocation.space is MemorySpace.TENSOR
        }

    read_by_pack, read_by_run = get_tensor_indices(program.pack), get_tensor_indices(program.run)
    tensors = []
    for i, (name, value) in enumerate(zip(names, problem.tensors, strict=True)):
        if value is None:
            tensors.append(Tensor(name, None))
            continue
        flags = {
            "KM_PRESENT": True,
            "KM_OUTPUT": i >= input_count,
            "KM_BATCHED": value.type.batched,
            "KM_PACK_READS": i in read_by_pack,
            "KM_RUN_USES": i in read_by_run or i >= input_count,
        }
        tensors.append(Tensor(name, value.type, tuple(f for f, is_set in flags.items() if is_set)))
    return tuple(tensors)
