"""The commands. They import the generator lazily, so that `--help` is fast."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kernelmill.cli import arguments, display
from kernelmill.cli.arguments import (
    Algorithm,
    Batches,
    Dims,
    InputFiles,
    Name,
    OutputDirectory,
    RamBudget,
    ReportPath,
    Source,
    Storage,
    Targets,
    Threads,
    Toolchain,
    Weights,
)
from kernelmill.errors import Error
from kernelmill.progress import Progress
from kernelmill.resources import RUNTIME_DIRECTORY
from kernelmill.targets.target import get_library_targets, get_targets

if TYPE_CHECKING:
    from kernelmill.output import Content
    from kernelmill.project import Project

EXIT_FAILED, EXIT_SKIPPED = 1, 3  # Typer exits with 2 for a usage error

app = typer.Typer(
    help="Turns a spec of kernels, or an ONNX model, into a static C library.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback(invoke_without_command=True)
def _print_information(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
    cmake_dir: Annotated[
        bool, typer.Option("--cmake-dir", help="Print the directory for find_package(kernelmill).")
    ] = False,
) -> None:
    if version:
        from importlib import metadata

        print(f"kernelmill {metadata.version('kernelmill')}")
    if cmake_dir:
        print(RUNTIME_DIRECTORY / "cmake")


@app.command()
def generate(
    source: Source,
    output_directory: OutputDirectory,
    targets: Targets = None,
    name: Name = None,
    dims: Dims = None,
    storage: Storage = None,
    algorithm: Algorithm = None,
    ram_budget: RamBudget = None,
    weights: Weights = "auto",
) -> None:
    """Write C sources and CMake files that build without Python."""
    from kernelmill import output, project

    options = arguments.parse_options(storage, ram_budget, algorithm)
    selected_targets = get_library_targets(targets or ())
    with display.show_progress() as progress:
        loaded_project = project.load_project(
            source, selected_targets, options, arguments.parse_dims(dims), progress
        )
        name, files = _generate_files(loaded_project, name, weights, progress)
        output.write_files(output_directory, files)
    display.print_message(
        f"{output_directory}: {name}, {len(loaded_project.programs)} specialization(s)"
    )


@app.command()
def build(
    source: Source,
    output_directory: OutputDirectory,
    targets: Targets = None,
    name: Name = None,
    dims: Dims = None,
    storage: Storage = None,
    algorithm: Algorithm = None,
    ram_budget: RamBudget = None,
    weights: Weights = "auto",
    toolchain: Toolchain = None,
) -> None:
    """Generate, and compile to static libraries in DIR/lib."""
    from kernelmill import project
    from kernelmill.cli import results
    from kernelmill.execution import archives
    from kernelmill.toolchain import cmake, platforms

    options = arguments.parse_options(storage, ram_budget, algorithm)
    selected_targets = get_library_targets(targets or ())
    platform = platforms.get_platform(selected_targets, toolchain)
    cmake.require_tools(platform)
    with display.show_progress() as progress:
        loaded_project = project.load_project(
            source, selected_targets, options, arguments.parse_dims(dims), progress
        )
        name, files = _generate_files(loaded_project, name, weights, progress)
        archive_paths = archives.build_archives(name, output_directory, files, platform, progress)
    results.print_memory_usage(loaded_project.programs, archive_paths)


@app.command()
def verify(
    source: Source,
    targets: Targets = None,
    dims: Dims = None,
    storage: Storage = None,
    algorithm: Algorithm = None,
    ram_budget: RamBudget = None,
    toolchain: Toolchain = None,
    batches: Batches = None,
    threads: Threads = 3,
    input_files: InputFiles = None,
) -> None:
    """Compare with the float64 reference, here or under QEMU."""
    from kernelmill import project
    from kernelmill.cli import results
    from kernelmill.execution import verify
    from kernelmill.execution.input_files import load_input_files
    from kernelmill.toolchain import MissingToolError

    options = arguments.parse_options(storage, ram_budget, algorithm)
    selected_targets = get_targets(targets or ())
    _, problems = project.read_source(source, arguments.parse_dims(dims))
    user_inputs = load_input_files(input_files or (), problems)
    statuses = set()
    for target in selected_targets:
        try:
            with display.show_progress() as progress:
                environment = verify.get_execution_environment(target, toolchain)
                programs = project.plan_programs(
                    source, problems, [environment.target], options, progress
                )
                target_results = verify.verify_programs(
                    programs,
                    environment,
                    batches or (),
                    threads,
                    progress,
                    options.storage,
                    user_inputs,
                )
        except MissingToolError as error:
            display.print_message(f"{target.name}: skipped: {error}")
            statuses.add(EXIT_SKIPPED)
            continue
        results.print_verification_results(target_results)
        passed_count = sum(not result.error_message for result in target_results)
        summary = f"{passed_count} of {len(target_results)} passed"
        display.print_message(f"{target.name}: {summary}, {environment.description}")
        if passed_count < len(target_results):
            statuses.add(EXIT_FAILED)
    raise typer.Exit(min(statuses, default=0))


@app.command()
def bench(
    source: Source,
    targets: Targets = None,
    dims: Dims = None,
    storage: Storage = None,
    algorithm: Algorithm = None,
    ram_budget: RamBudget = None,
    toolchain: Toolchain = None,
    batches: Batches = None,
    threads: Threads = 1,
) -> None:
    """Time each kernel or layer; on Cortex-M, count instructions."""
    from kernelmill import project
    from kernelmill.cli import results
    from kernelmill.execution import bench

    options = arguments.parse_options(storage, ram_budget, algorithm)
    platforms = {
        target: bench.get_benchmark_platform(target, toolchain)
        for target in get_targets(targets or ())
    }
    _, problems = project.read_source(source, arguments.parse_dims(dims))
    for target, platform in platforms.items():
        with display.show_progress() as progress:
            programs = project.plan_programs(source, problems, [target], options, progress)
            timings = bench.time_programs(programs, platform, batches or (), threads, progress)
        results.print_timings(timings, threads)


@app.command()
def tune(
    source: Source,
    targets: Targets = None,
    dims: Dims = None,
    storage: Storage = None,
    algorithm: Algorithm = None,
) -> None:
    """Time each layer's candidates, and record the fastest."""
    from kernelmill import project
    from kernelmill.execution.tune import tune_problems
    from kernelmill.tuning.records import get_record_path

    options = arguments.parse_options(storage, None, algorithm)
    selected_targets = get_targets(targets or ())
    if unsupported := [
        target.name for target in selected_targets if not target.is_runnable_on_host
    ]:
        raise Error(f"this machine cannot run {', '.join(unsupported)}: tune on one that can")
    _, problems = project.read_source(source, arguments.parse_dims(dims))
    with display.show_progress() as progress:
        for target in selected_targets:
            tune_problems(source, problems, target, options, progress)
    display.print_message(f"{get_record_path(source)}: written")


@app.command()
def report(
    source: Source,
    report_path: ReportPath,
    targets: Targets = None,
    name: Name = None,
    dims: Dims = None,
    storage: Storage = None,
    algorithm: Algorithm = None,
    ram_budget: RamBudget = None,
) -> None:
    """Write an HTML page with the layers and the memory plan."""
    from tempfile import TemporaryDirectory

    from kernelmill import project
    from kernelmill.codegen.report import render

    options = arguments.parse_options(storage, ram_budget, algorithm)
    selected_targets = get_targets(targets or ())
    if report_path.suffix.lower() not in (".html", ".htm"):
        raise Error(f"{report_path}: the report's name must end in .html")
    with display.show_progress() as progress:
        loaded_project = project.load_project(
            source, selected_targets, options, arguments.parse_dims(dims), progress
        )
        text = render(name or loaded_project.name, loaded_project.programs)
    report_path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=report_path.parent) as temporary_directory:  # for an atomic rename
        temporary_path = Path(temporary_directory, "page")
        temporary_path.write_text(text, encoding="utf-8")
        temporary_path.replace(report_path)
    display.print_message(f"{report_path}: written")


def _generate_files(
    loaded_project: "Project", name: str | None, weights: str, progress: Progress
) -> "tuple[str, dict[str, Content]]":
    """Returns the library's C identifier and its generated files."""
    from kernelmill.codegen import library
    from kernelmill.codegen.weights import WeightStorage

    progress("Generating", 0, 0)
    name = name or loaded_project.name
    files = library.generate_library_files(name, loaded_project.programs, WeightStorage(weights))
    return library.library_name(name), files
