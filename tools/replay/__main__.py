"""Shows that a refactoring is safe: record before it and after it, then compare."""

import argparse
import os
import sys
from pathlib import Path

from tools.replay import adapter
from tools.replay.compare import FIELDS, compare_recordings
from tools.replay.record import LEVELS, Settings, record_corpus

VARIANTS = [adapter.DEFAULT, *adapter.FAMILIES]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m tools.replay", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    add = commands.add_parser("record", help="replay the corpus into a directory").add_argument
    add("directory", type=Path)
    add("--level", nargs="+", choices=LEVELS, default=["source"], help="(default: source)")
    add("--family", nargs="+", choices=VARIANTS, default=VARIANTS)
    add("--target", nargs="+", choices=adapter.TARGETS, default=list(adapter.TARGETS))
    add("--problem", default="*", help="a pattern of problem names, such as 'conv_depthwise_*'")
    add("--sample", type=float, default=1.0, help="the fraction of (problem, target) pairs")
    add("--models", type=Path, help="a directory of more ONNX models with fixed shapes")
    add("--cache", type=Path, default=Path("build/replay-cache"), help="(default: %(default)s)")
    add("--keep-source", action="store_true", help="also write each variant's C, for diff")
    add("--jobs", type=int, default=os.cpu_count() or 1)

    add = commands.add_parser("compare", help="exit with 1 if two recordings differ").add_argument
    add("expected", type=Path)
    add("actual", type=Path)
    add("--ignore", nargs="+", choices=FIELDS, default=[])
    add("--limit", type=int, default=20, help="the maximum number of differences to print")
    return parser.parse_args()


def run_record(arguments: argparse.Namespace) -> int:
    settings = Settings(
        directory=arguments.directory,
        levels=arguments.level,
        variants=arguments.family,
        targets=arguments.target,
        problem_pattern=arguments.problem,
        sample=arguments.sample,
        model_directory=arguments.models,
        cache_directory=arguments.cache,
        keep_source=arguments.keep_source,
        job_count=arguments.jobs,
    )
    variant_count = record_corpus(settings)
    print(f"recorded {variant_count} variants in {settings.directory}")
    return 0 if variant_count else 1


def run_compare(arguments: argparse.Namespace) -> int:
    comparison = compare_recordings(arguments.expected, arguments.actual, arguments.ignore)
    if not comparison.compared_counts:
        sys.exit("the recordings have no variant in common")
    for message in comparison.messages[: arguments.limit]:
        print(message)
    for name, count in comparison.compared_counts.items():
        print(f"{name}: {comparison.difference_counts[name]} of {count} differ")
    return 1 if comparison.messages else 0


if __name__ == "__main__":
    parsed = parse_arguments()
    sys.exit(run_record(parsed) if parsed.command == "record" else run_compare(parsed))
