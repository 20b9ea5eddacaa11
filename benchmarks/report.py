"""Markdown tables and a chart of the measurements."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean, mean

from benchmarks import tuning
from benchmarks.cases import DIRECT_VARIANTS, GOALS, SWEEP_CASE_COUNTS
from benchmarks.costs import LIMITS_MS, MEMORY_LIMIT_MB
from benchmarks.results import Comparison, compare_with_peers
from benchmarks.timing import Measurement

Measurements = Sequence[Measurement]

MIN_PEAK_FRACTION = 0.85
MIN_SCALING = 1.8  # The speedup of two threads over one.
MIN_SCALING_CASE_MS = 1


def format_markdown(measurements: Measurements, machine: str) -> str:
    sections = [
        (
            "Incorrect results",
            "Case|Contender|Threads|Relative L2",
            _tabulate_incorrect(measurements),
        ),
        ("Goals", "Class|Variant|Threads|Baseline|Mean|Min|Goal|", _tabulate_goals(measurements)),
        (
            "Cases",
            _COMPARISON_HEADING,
            _tabulate_comparisons(
                comparison
                for comparison in _compare_goal_cases(measurements)
                if comparison.ours.group not in SWEEP_CASE_COUNTS
            ),
        ),
        (
            "Sweep, worst first",
            _COMPARISON_HEADING,
            _tabulate_comparisons(_compare_sweep_cases(measurements)),
        ),
        (
            "Direct convolution",
            "Case|Variant|Threads|ms|Fraction of FMA peak|",
            _tabulate_direct(measurements),
        ),
        (
            f"Two threads against one (goal {MIN_SCALING}x)",
            "Class|Mean|Min|Worst case",
            _tabulate_scaling(measurements),
        ),
        ("Untuned over tuned", "Cases|Mean|Max|Limit|", _tabulate_tuning(measurements)),
        ("Peak memory, MB", "Model|Ours|Peer minimum|", _tabulate_memory(measurements)),
        ("Other costs", "Case|Variant|ms|Limit|", _tabulate_costs(measurements)),
    ]
    blocks = [f"{machine}. A ratio is the peer's time over ours.\n"]
    for title, heading, cell_rows in sections:
        lines = ["| " + " | ".join(map(str, cell_row)) + " |" for cell_row in cell_rows]
        if lines:
            columns = heading.split("|")
            header = ["| " + " | ".join(columns) + " |", "|---" * len(columns) + "|"]
            blocks.append("\n".join([f"## {title}\n", *header, *lines, ""]))
    return "\n".join(blocks)


def _format_number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _format_status(is_met: bool) -> str:
    return "met" if is_met else "**missed**"


def _compare_goal_cases(measurements: Measurements) -> list[Comparison]:
    return compare_with_peers(
        measurement
        for measurement in measurements
        if measurement.group in GOALS and measurement.contender not in DIRECT_VARIANTS
    )


def _compare_sweep_cases(measurements: Measurements) -> list[Comparison]:
    return sorted(
        compare_with_peers(
            measurement for measurement in measurements if measurement.group in SWEEP_CASE_COUNTS
        ),
        key=lambda comparison: comparison.speedup,
    )


def _tabulate_incorrect(measurements: Measurements) -> Iterator[Sequence[object]]:
    return (
        (measurement.case, measurement.contender, measurement.threads, f"{measurement.error:.2g}")
        for measurement in measurements
        if not measurement.is_correct
    )


def _tabulate_goals(measurements: Measurements) -> Iterator[Sequence[object]]:
    for group, goals in GOALS.items():
        for goal in goals:
            comparisons_by_variant = defaultdict(list)
            for comparison in compare_with_peers(
                (measurement for measurement in measurements if measurement.group == group), goal
            ):
                if comparison.ours.contender not in DIRECT_VARIANTS:
                    comparisons_by_variant[
                        comparison.ours.contender, comparison.ours.threads
                    ].append(comparison)
            for (variant, threads), comparisons in sorted(comparisons_by_variant.items()):
                speedups = [comparison.speedup for comparison in comparisons]
                mean_speedup, min_speedup = geometric_mean(speedups), min(speedups)
                is_met = mean_speedup >= goal.min_speedup and min_speedup >= min(
                    goal.min_speedup, 1
                )
                is_met &= all(comparison.ours.is_correct for comparison in comparisons)
                cells = (f"{ratio:.2f}x" for ratio in (mean_speedup, min_speedup, goal.min_speedup))
                yield group, variant, threads, goal.baseline, *cells, _format_status(is_met)


_COMPARISON_HEADING = "Case|Variant|Threads|ms|Fastest peer|Its ms|Ratio|Algorithm"


def _tabulate_comparisons(comparisons: Iterable[Comparison]) -> Iterator[Sequence[object]]:
    for comparison in comparisons:
        ours, peer = comparison.ours, comparison.peer
        ratio = (
            f"{comparison.speedup:.2f}x"
            if comparison.speedup >= 1
            else f"**{comparison.speedup:.2f}x**"
        )
        cells = _format_number(ours.ms), peer.contender, _format_number(peer.ms), ratio
        yield ours.case, ours.contender, ours.threads, *cells, ours.notes.get("algorithm", "")


def _tabulate_direct(measurements: Measurements) -> Iterator[Sequence[object]]:
    for measurement in measurements:
        if fraction := measurement.notes.get("peak_share"):
            cells = (
                _format_number(measurement.ms),
                f"{fraction:.0%}",
                _format_status(fraction >= MIN_PEAK_FRACTION),
            )
            yield measurement.case, measurement.contender, measurement.threads, *cells


def _tabulate_scaling(measurements: Measurements) -> Iterator[Sequence[object]]:
    single_thread_times = {
        (measurement.case, measurement.contender): measurement.ms
        for measurement in measurements
        if measurement.is_ours and measurement.threads == 1
    }
    speedups_by_group = defaultdict(list)
    for measurement in measurements:
        single_thread_ms = single_thread_times.get((measurement.case, measurement.contender), 0)
        if (
            measurement.threads == 2
            and measurement.group in GOALS
            and single_thread_ms > MIN_SCALING_CASE_MS
        ):
            speedups_by_group[measurement.group].append(
                (single_thread_ms / measurement.ms, f"{measurement.case}, {measurement.contender}")
            )
    for group, speedups in speedups_by_group.items():
        min_speedup, worst_case = min(speedups)
        yield (
            group,
            f"{geometric_mean(speedup for speedup, _ in speedups):.2f}x",
            f"{min_speedup:.2f}x",
            worst_case,
        )


def _tabulate_tuning(measurements: Measurements) -> Iterator[Sequence[object]]:
    tuned = {
        measurement.case: measurement.ms
        for measurement in measurements
        if measurement.contender == "tuned"
    }
    if ratios := [
        measurement.ms / tuned[measurement.case]
        for measurement in measurements
        if measurement.contender == "untuned"
    ]:
        cells = (f"{ratio:.3f}" for ratio in (mean(ratios), max(ratios), tuning.MAX_UNTUNED_RATIO))
        yield len(ratios), *cells, _format_status(mean(ratios) <= tuning.MAX_UNTUNED_RATIO)


def _tabulate_memory(measurements: Measurements) -> Iterator[Sequence[object]]:
    peaks = defaultdict(list)
    for measurement in measurements:
        if "peak_mb" in measurement.notes:
            peaks[measurement.case, measurement.is_ours].append(
                (measurement.notes["peak_mb"], measurement)
            )
    for (case, is_ours), group_peaks in peaks.items():
        if is_ours:
            max_peak, measurement = max(group_peaks, key=lambda peak: peak[0])
            peer = min(peaks.get((case, False), []), key=lambda peak: peak[0], default=None)
            peer_cell = f"{peer[0]:.0f} ({peer[1].contender})" if peer else ""
            status = f"{_format_status(max_peak <= MEMORY_LIMIT_MB)} ({MEMORY_LIMIT_MB})"
            yield (
                case,
                f"{max_peak:.0f}",
                peer_cell,
                status if measurement.group == "memory" else "",
            )


def _tabulate_costs(measurements: Measurements) -> Iterator[Sequence[object]]:
    for measurement in measurements:
        if limit := LIMITS_MS.get(measurement.group):
            yield (
                measurement.case,
                measurement.contender,
                _format_number(measurement.ms),
                _format_number(limit),
                _format_status(measurement.ms <= limit),
            )


def write_chart(measurements: Measurements, machine: str, path: Path) -> None:
    """Plots the speedup per case and thread count, for the f32 channels-first or only variant."""
    import matplotlib
    from matplotlib.figure import Figure

    bars: dict[str, dict[int, float]] = defaultdict(dict)
    for comparison in _compare_goal_cases(measurements):
        variant = comparison.ours.contender
        if comparison.ours.group not in SWEEP_CASE_COUNTS and variant in (
            "channels-first",
            "f32",
            "bf16",
        ):
            bars[comparison.ours.case][comparison.ours.threads] = comparison.speedup
    if not bars:
        return
    thread_counts = sorted({threads for ratios in bars.values() for threads in ratios})
    figure = Figure(figsize=(9, 1.6 + 0.17 * len(bars) * len(thread_counts)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(thread_counts)
    for index, threads in enumerate(thread_counts):
        positions = [
            i - 0.4 + (index + 0.5) * height
            for i, speedups in enumerate(bars.values())
            if threads in speedups
        ]
        ratios = [speedups[threads] for speedups in bars.values() if threads in speedups]
        label = f"{threads} thread{'s' * (threads > 1)}"
        bar_container = axes.barh(
            positions, [ratio - 1 for ratio in ratios], height, left=1, label=label
        )
        axes.bar_label(bar_container, [f"{ratio:.1f}" for ratio in ratios], padding=2, fontsize=7)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(bars)), bars, fontsize=8)
    axes.set_ylim(len(bars) - 0.4, -0.6)
    axes.use_sticky_edges = False
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel(
        f"The fastest peer's time over ours (ours channels-first)\n{machine}", fontsize=8
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=len(thread_counts), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "kernelmill"}):
        figure.savefig(path, metadata={"Date": None})
