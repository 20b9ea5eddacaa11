"""Prints one target's programs: their kernels, and the entry points that call them in order."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from kernelmill.codegen import c_printer
from kernelmill.codegen.environment import render
from kernelmill.ir.index_expr import make_variable
from kernelmill.ir.program import Kernel, MemorySpace, Program, Step
from kernelmill.ir.view import Buffer, OutputOperand, View
from kernelmill.kernels.common.cost import CYCLES_PER_WORKER

# A file costs a fixed_bytes time to compile for its SIMD header, but files compile in parallel.
LINES_PER_FILE = 2500


def get_entry_name(prefix: str, index: int, phase: str) -> str:
    return f"{prefix}_program{index}_{phase}"


@dataclass(frozen=True)
class _Pointer:
    name: str
    type: str
    view: View


@dataclass(frozen=True)
class _Call:
    step: Step
    function: str
    arguments: list[str]


def generate_kernel_files(
    prefix: str, programs: Sequence[Program], constant_offsets: Mapping[Buffer, int]
) -> dict[str, str]:
    names: dict[Kernel, str] = {}
    for program in programs:
        for step in program.pack + program.run:
            stem = PurePath(step.kernel.template).name.partition(".")[0]
            names.setdefault(step.kernel, f"{stem}{len(names)}")

    def create_calls(program: Program, steps: Sequence[Step]) -> list[_Call]:
        addresses = _Addresses(program, constant_offsets)
        return [
            _Call(s, f"{prefix}_{names[s.kernel]}", addresses.format_arguments(s)) for s in steps
        ]

    entries = [
        (
            get_entry_name(prefix, index, phase),
            program,
            phase == "run",
            create_calls(program, steps),
        )
        for index, program in enumerate(programs)
        for phase, steps in (("pack", program.pack), ("run", program.run))
        if steps or phase == "run"
    ]
    prototypes = {f"{prefix}_{name}": _list_pointers(kernel) for kernel, name in names.items()}
    files = {
        f"{prefix}_programs.c": render(
            "kernels/common/programs.c.j2", kernels=prototypes, entries=entries
        )
    }
    # Packing kernels get their own files, so that even one operator compiles on two cores.
    packing = {step.kernel for program in programs for step in program.pack}
    parts = (
        [_render_kernel(k, name, prefix) for k, name in names.items() if (k in packing) == packs]
        for packs in (False, True)
    )
    for number, group in enumerate(group for texts in parts for group in _group_into_files(texts)):
        text = render("kernels/common/file.c.j2", header=programs[0].target.header, kernels=group)
        files[f"{prefix}_kernels{number}.c"] = text
    return files


def _render_kernel(kernel: Kernel, name: str, prefix: str) -> str:
    batched = any(view.batched for view in kernel.reads + kernel.writes)
    cycles = max(1, round(kernel.cycles))
    max_worker_count: int | str = min(max(1, cycles // CYCLES_PER_WORKER), 1024)
    if batched and cycles < CYCLES_PER_WORKER:
        max_worker_count = f"call->batch / {CYCLES_PER_WORKER // cycles}"
    elif batched:
        max_worker_count = f"km_min_index(call->batch, 1024) * {max_worker_count}"
    text = render(
        f"kernels/{kernel.template}",
        schedule=kernel,
        name=name,
        symbol=f"{prefix}_{name}",
        parameters=_list_pointers(kernel),
        max_worker_count=max_worker_count,
    )
    return _indent_lines(text)


def _indent_lines(text: str) -> str:
    """Indents by braces, so that a macro need not know its nesting depth."""
    lines: list[str] = []
    depth = 0
    for line in map(str.strip, text.splitlines()):
        if not line:
            if lines and lines[-1] and not lines[-1].endswith("{"):
                lines.append("")
            continue
        is_closing = line.startswith("}")
        if is_closing and not lines[-1]:
            lines.pop()
        is_continued = bool(lines) and lines[-1].endswith(",") and not is_closing
        margin = " " if line.startswith("* ") or line in ("*", "*/") else "    " * is_continued
        lines.append("    " * (depth - is_closing) + margin + line)
        depth += line.count("{") - line.count("}")
    return "\n".join(lines).strip() + "\n"


def _group_into_files(texts: Sequence[str]) -> Iterator[list[str]]:
    group: list[str] = []
    lines = 0
    for text in texts:
        group.append(text)
        lines += text.count("\n")
        if lines > LINES_PER_FILE:
            yield group
            group, lines = [], 0
    if group:
        yield group


def _list_pointers(kernel: Kernel) -> list[_Pointer]:
    pointers = []
    for operand_name, operand in kernel.operands.items():
        for name, view in c_printer.get_pointers(operand_name, operand):
            const = "" if name == operand_name and isinstance(operand, OutputOperand) else "const "
            pointers.append(_Pointer(name, f"{const}{c_printer.get_c_type(view)} *", view))
    return pointers


@dataclass(frozen=True)
class _Addresses:
    program: Program
    constant_offsets: Mapping[Buffer, int]

    def format_arguments(self, step: Step) -> list[str]:
        scratch = "KM_NO_SCRATCH"
        if step.scratch:
            others = self._format_workspace_address(
                self.program.bytes_per_batch_element, self.program.fixed_bytes
            )
            first = self._format_address(step.scratch, 0)
            scratch = f"KM_SCRATCH({first}, {others}, {self.program.thread_bytes})"
        views = (pointer.view for pointer in _list_pointers(step.kernel))
        return [
            scratch,
            *(self._format_address(view.buffer, view.offset * view.dtype.size) for view in views),
        ]

    def _format_address(self, buffer: Buffer, offset_bytes: int) -> str:
        allocation = self.program.allocations[buffer]
        match allocation.space:
            case MemorySpace.TENSOR:
                tensor = f"call->tensors[{allocation.offset}]"
                return f"km_offset_pointer({tensor}, {offset_bytes})" if offset_bytes else tensor
            case MemorySpace.CONSTANT:
                offset = self.constant_offsets[buffer] + offset_bytes
                return f"km_offset_const_pointer(call->constants, {offset})"
            case MemorySpace.PACKED:
                return f"km_offset_pointer(call->weights, {allocation.offset + offset_bytes})"
            case MemorySpace.WORKSPACE:
                return self._format_workspace_address(0, allocation.offset + offset_bytes)
            case MemorySpace.BATCH:
                return self._format_workspace_address(
                    allocation.offset, self.program.fixed_bytes + offset_bytes
                )

    @staticmethod
    def _format_workspace_address(bytes_per_batch_element: int, fixed_bytes: int) -> str:
        workspace_offset = make_variable("call->batch") * bytes_per_batch_element + fixed_bytes
        return f"km_offset_pointer(call->workspace, {workspace_offset})"
