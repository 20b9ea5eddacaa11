"""Times kernelmill and its peers interleaved, checks the outputs, and writes tables and a chart.

Without --class it runs every operator class. Results accumulate in the output directory.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import platformdirs

from benchmarks import cases, costs, models, operators, report, tuning
from benchmarks.results import Results
from benchmarks.selection import Selection
from benchmarks.timing import Measurement, disable_peer_telemetry, retain_freed_memory

OPERATOR_GROUPS = list(dict.fromkeys(case.group for case in cases.CASES))
MODEL_GROUPS = list(dict.fromkeys(models.GROUPS.values()))
CLASS_SETS = {
    "convolutions": list(
        dict.fromkeys(
            case.group for case in cases.CASES if cases.count_flops(case.create_problem())
        )
    ),
    "operators": OPERATOR_GROUPS,
    "models": MODEL_GROUPS,
    "costs": list(costs.LIMITS_MS),
}
CLASS_SETS["all"] = [
    *OPERATOR_GROUPS,
    *MODEL_GROUPS,
    *costs.LIMITS_MS,
    *cases.SWEEP_CASE_COUNTS,
    "tuning",
]


@dataclass(frozen=True)
class Job:
    group: str
    name: str
    run: Callable[[], Iterator[Measurement]]
    build: Callable[[], None] = lambda: None


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add_option, add_list = parser.add_argument, partial(parser.add_argument, nargs="+", default=[])
    classes = [*CLASS_SETS, *CLASS_SETS["all"]]
    add_list("--class", dest="groups", choices=classes, metavar="CLASS", help=", ".join(classes))
    add_list("--case", help="only the cases whose name contains one of these substrings")
    contenders = ("kernelmill", "torch", "onnxruntime", "openvino", "ncnn", "copy")
    add_list("--only", choices=contenders, help="only these contenders; keeps other saved times")
    add_list("--variant", help="only the kernelmill variants whose name contains one of these")
    add_option("--threads", nargs="+", type=int, default=[1, 2])
    add_option("--sweep", type=int, metavar="N", help="random cases (100; for mixed-sweep, 60)")
    add_option("--seed", type=int, default=0, help="random seed of the sweeps")
    add_option("--start", type=int, default=0, help="skip this many cases, to resume a run")
    add_option("--budget", type=float, default=0.1, help="seconds per measurement; half in a sweep")
    add_option("--build-only", action="store_true", help="export and compile without timing")
    add_option("--report-only", action="store_true", help="report the saved results")
    add_option(
        "--output", type=Path, default=Path("build/benchmarks"), help="(default: %(default)s)"
    )
    networks = platformdirs.user_cache_path("kernelmill") / "networks"
    add_option("--networks", type=Path, default=networks, help="cache directory of exported models")
    return parser.parse_args()


def _generate_jobs(arguments: argparse.Namespace, selection: Selection) -> Iterator[Job]:
    conv_sweep_groups = {"sweep", "tuning"} & set(selection.groups)
    case_counts = {
        group: arguments.sweep or count for group, count in cases.SWEEP_CASE_COUNTS.items()
    }
    conv_sweep = (
        cases.create_conv_sweep(case_counts["sweep"], arguments.seed) if conv_sweep_groups else []
    )
    mixed_count = case_counts["mixed-sweep"] if "mixed-sweep" in selection.groups else 0
    for case in (*cases.CASES, *conv_sweep, *cases.create_mixed_sweep(mixed_count, arguments.seed)):
        budget = arguments.budget / (2 if case.group in cases.SWEEP_CASE_COUNTS else 1)
        run = partial(operators.measure_case, case, selection, budget)
        yield Job(case.group, case.name, run, partial(operators.build_case, case, selection))
    for name, group in models.GROUPS.items():
        model_arguments = name, arguments.networks, selection
        run = partial(models.measure_model, *model_arguments, 10 * arguments.budget)
        yield Job(group, name, run, partial(models.build_model, *model_arguments))
        if group != "memory":
            yield Job("build", name, partial(costs.measure_build_time, name, arguments.networks))
    yield Job(
        "tuning", "tuning", partial(tuning.measure_tuning_gain, conv_sweep, arguments.budget / 2)
    )
    yield Job("overhead", "overhead", partial(costs.measure_call_overhead, arguments.budget))
    yield Job("first-call", "first calls", costs.measure_first_calls)


def main() -> int:
    arguments = _parse_arguments()
    disable_peer_telemetry()
    retain_freed_memory()
    class_names = arguments.groups or [
        "all" if arguments.report_only else "sweep" if arguments.sweep else "operators"
    ]
    groups = [group for name in class_names for group in CLASS_SETS.get(name, [name])]
    selection = Selection(
        groups, arguments.case, arguments.only, arguments.variant, arguments.threads
    )
    results = Results(arguments.output / "results.json")
    jobs = [
        job
        for job in _generate_jobs(arguments, selection)
        if selection.selects_case(job.group, job.name)
    ]
    pending_jobs = [] if arguments.report_only else list(enumerate(jobs))[arguments.start :]

    if arguments.build_only:
        for index, job in pending_jobs:
            print(f"{index}/{len(jobs)} {job.name}", file=sys.stderr)
            job.build()
        return 0

    measured_cases = set()
    for index, job in pending_jobs:
        print(f"{index}/{len(jobs)} {job.name}", file=sys.stderr)
        for measurement in job.run():
            results.add([measurement])
            measured_cases.add(measurement.case)
            status = (
                "" if measurement.is_correct else f"INCORRECT: relative L2 {measurement.error:.2g}"
            )
            algorithm = measurement.notes.get("algorithm", "")
            print(
                f"  {measurement.threads} {measurement.contender:34}"
                f" {measurement.ms:10.4f} ms {algorithm} {status}",
                file=sys.stderr,
            )
        results.save()

    arguments.output.mkdir(parents=True, exist_ok=True)
    (arguments.output / "results.md").write_text(
        report.format_markdown(results.measurements, results.machine)
    )
    report.write_chart(results.measurements, results.machine, arguments.output / "results.svg")
    reported = [
        measurement
        for measurement in results.measurements
        if arguments.report_only or measurement.case in measured_cases
    ]
    print(report.format_markdown(reported, results.machine))
    return int(any(measurement.is_ours and not measurement.is_correct for measurement in reported))


if __name__ == "__main__":
    sys.exit(main())
