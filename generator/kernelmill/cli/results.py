"""The tables that `build`, `verify` and `bench` print."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from kernelmill.cli import display
from kernelmill.execution import bench
from kernelmill.execution.harness import is_batched
from kernelmill.execution.machine import measure_fma_peak
from kernelmill.execution.verify import VerificationResult
from kernelmill.ir.problem import MODEL
from kernelmill.ir.program import Kernel, Program
from kernelmill.toolchain.sizes import MemorySizes, has_lto_objects, read_memory_sizes


def print_memory_usage(programs: Sequence[Program], archives: Sequence[Path]) -> None:
    """Prints upper bounds in bytes: the linker removes unused code and data."""
    sizes = {
        str(path): None if has_lto_objects(path) else read_memory_sizes(path) for path in archives
    }
    sizes["arena"] = MemorySizes(0, max(program.arena_bytes for program in programs))
    sizes["stack"] = MemorySizes(0, max(program.target.stack_bytes for program in programs))
    tensor_bytes = (
        sum(value.type.nbytes for value in program.problem.tensors if value) for program in programs
    )
    sizes["inputs and outputs"] = MemorySizes(0, max(tensor_bytes))
    known = [size for size in sizes.values() if size]
    total = MemorySizes(
        sum(size.flash_bytes for size in known), sum(size.ram_bytes for size in known)
    )
    sizes["total"] = total if len(known) == len(sizes) else None
    rows = [
        (name, f"{size.flash_bytes:,}", f"{size.ram_bytes:,}")
        if size
        else (name, "unknown", "unknown")
        for name, size in sizes.items()
    ]
    display.print_table(["bytes, at most"], ["flash", "RAM"], rows)


def print_verification_results(results: Sequence[VerificationResult]) -> None:
    def format_row(result: VerificationResult) -> list[str]:
        cells = [
            "FAIL" if result.error_message else "ok",
            *_format_labels(result.program, result.batch or 1),
        ]
        cells.append(result.input_name)
        if accuracy := result.accuracy:
            cells += [
                f"{accuracy.relative_l2:.1e}",
                f"{accuracy.bound_fraction:.0%}",
                f"{result.stack_bytes}",
            ]
        return cells

    headings = ["L2 error", "of bound", "stack"]
    display.print_table(
        ["", "kernel", "tensor", "algorithm", "input"], headings, map(format_row, results)
    )
    for result in results:
        name, tensor, _ = _format_labels(result.program, result.batch or 1)
        label = f"{result.program.target.name}: {name} {tensor}"
        if result.error_message:
            display.print_error(f"{label}: input {result.input_name!r}: {result.error_message}")
        if result.skipped_inputs:
            names = ", ".join(map(repr, result.skipped_inputs))
            display.print_message(
                f"{label}: not compared on {names}: rounding or overflow exceeds the bound"
            )


def print_timings(results: Sequence[bench.Timing], threads: int) -> None:
    target = results[0].program.target

    def format_cost(kernels: Sequence[Kernel], cost: float, batch: int) -> list[str]:
        if not target.is_hosted:
            return [f"{cost:,.0f}"]
        efficiency = bench.compute_roofline_efficiency(target, kernels, cost, batch, threads)
        return [_format_duration(cost), f"{efficiency.fraction:.0%}", efficiency.limit]

    def generate_rows() -> Iterator[list[str]]:
        for timing in results:
            program, batch = timing.program, timing.batch
            if program.problem.operator == MODEL:
                for step, cost in zip(program.run, timing.steps, strict=True):
                    output_view = step.kernel.writes[0]
                    labels = [f"  {step.layer}", f"{output_view.dtype}{list(output_view.shape)}"]
                    yield [*labels, step.algorithm, *format_cost([step.kernel], cost, batch)]
            kernels = [step.kernel for step in program.run]
            yield [*_format_labels(program, batch), *format_cost(kernels, timing.total, batch)]

    headings = ["time", "speed", "of limit"] if target.is_hosted else ["instructions"]
    display.print_table(["kernel", "tensor", "algorithm"], headings, generate_rows())
    if target.is_hosted:
        peak = measure_fma_peak(target, threads) / 1e9
        display.print_message(f"{target.name}: FMA peak {peak:.0f} GFLOP/s on {threads} thread(s)")
    else:
        display.print_message(f"{target.name}: counted under emulation")


def _format_labels(program: Program, batch: int) -> list[str]:
    problem = program.problem
    first_type = next(value.type for value in problem.tensors if value)
    tensor = f"{first_type}, N={batch}" if is_batched(problem) else str(first_type)
    algorithms = ", ".join(dict.fromkeys(step.algorithm for step in program.run))
    summary = f"{len(program.run)} steps" if problem.operator == MODEL else algorithms
    return [problem.name, tensor, summary]


def _format_duration(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.2f} us"
