"""The tuning record: `tune` writes it, and later builds select its schedules."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from kernelmill import project
from kernelmill.errors import Error
from kernelmill.execution import tune
from kernelmill.options import Options
from kernelmill.targets.target import TARGETS, get_native_target
from kernelmill.transforms.pipeline import prepare_program
from kernelmill.tuning import records
from kernelmill.tuning.matching import find_nearest_schedule, match_algorithm
from kernelmill.tuning.migration import (
    format_version_1_name,
    parse_version_1_key,
    parse_version_1_name,
)
from kernelmill.tuning.records import get_record_path, load_record, save_record
from kernelmill.tuning.schedule import Schedule

SPEC = '[[kernel]]\noperator = "conv2d"\ninput = [1, 16, 20, 20]\nweight = [16, 16, 3, 3]\n'

# Written by the first release. Every later release must load it.
FORMAT_1 = {
    "format": 1,
    "choices": {
        "avx2: f32[1, 16, 20, 20], f32[16, 16, 3, 3] -> f32[1, 16, 18, 18]: Conv(window=Window("
        "stride=(1, 1), before=(0, 0), after=(0, 0), dilation=(1, 1)), groups=1, loose=False, "
        "upsample=())": "direct outputs tile 6x16 box 1x2x18 slab 16 chunk 16 staging pixels"
    },
}


@pytest.fixture
def spec(tmp_path):
    (tmp_path / "layer.toml").write_text(SPEC)
    return tmp_path / "layer.toml"


((KEY, NAME),) = FORMAT_1["choices"].items()
WORKLOAD, SCHEDULE = parse_version_1_key(KEY), parse_version_1_name(NAME)


def select_schedule(spec, target=TARGETS["avx2"]):
    return project.load_project(spec, [target]).programs[0].run[-1].schedule


def write_format_1(spec, choices):
    get_record_path(spec).write_text(json.dumps({"format": 1, "choices": choices}))


def test_tune_writes_format_2_and_keeps_migrated_entries(spec, monkeypatch):
    monkeypatch.setattr(tune, "TRIAL_COUNT", 3)
    target, (_, problems) = get_native_target(), project.read_source(spec)
    write_format_1(spec, {KEY.replace("avx2", "cortex-m55"): NAME})
    tune.tune_problems(spec, problems, target, Options())
    (layer,) = prepare_program(problems[0], target, Options()).layers
    record = load_record(spec)
    assert json.loads(get_record_path(spec).read_text())["format"] == 2
    assert record == {
        replace(WORKLOAD, target="cortex-m55"): SCHEDULE,
        layer.workload: select_schedule(spec, target),
    }
    assert record[layer.workload] in [
        candidate.schedule for candidate in layer.select_top_candidates(3)
    ]


def test_format_1_record_selects_the_schedule(spec):
    untuned = select_schedule(spec)
    get_record_path(spec).write_text("\ufeff" + json.dumps(FORMAT_1), encoding="utf-8")
    assert select_schedule(spec) == SCHEDULE != untuned


@pytest.mark.parametrize("name", ["avx512", "avx2", "neon"])
def test_released_record_selects_every_schedule(name):
    source = Path(__file__).with_name("released.toml")
    programs = project.load_project(source, [TARGETS[name]]).programs
    actual = {s.workload: format_version_1_name(s.schedule) for p in programs for s in p.run}
    choices = json.loads(get_record_path(source).read_text())["choices"].items()
    assert actual == {
        parse_version_1_key(key): choice for key, choice in choices if key.startswith(name)
    }


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("Pad(value=-inf)", {"value": "-inf"}),
        ("Softmax(axis=np.int64(-1))", {"axis": -1}),
        ("Pointwise(dtype=<DType.F16: 'f16'>)", {"dtype": "f16"}),
        (
            "Gather(picks={1: array([0, ..., 9], shape=(2000,))})",
            {"indices": ((1, (0, "...", 9)),)},
        ),
    ],
)
def test_format_1_attributes_that_are_not_literals(call, expected):
    assert dict(parse_version_1_key(f"avx2: f32[] -> f32[N, 2]: {call}").attributes) == expected


def test_schedule_without_successor_is_ignored_with_a_warning(spec):
    untuned = select_schedule(spec)
    write_format_1(spec, {KEY: "winograd 99x99"})
    with pytest.warns(UserWarning, match="ignored 1 tuning entry") as caught:
        assert select_schedule(spec) == untuned
    assert str(caught[0].message).endswith(
        ": schedule 'winograd 99x99' is not valid for workload conv2d f32[1, 16, 20, 20] on avx2"
    )


def test_invalid_schedule_is_replaced_by_the_nearest_with_a_warning(spec):
    save_record(spec, {WORKLOAD: SCHEDULE.with_parameters(k_block=17)})
    with pytest.warns(
        UserWarning, match="replaced 1 tuning entry.*k_block=17.*nearest.*k_block=16"
    ):
        assert select_schedule(spec) == SCHEDULE


def test_schedule_that_the_spec_excludes_is_ignored_with_a_warning(spec):
    spec.write_text(SPEC + 'algorithm = "winograd"')
    save_record(spec, {WORKLOAD: SCHEDULE})
    with pytest.warns(UserWarning, match="ignored 1 tuning entry.*excluded"):
        assert select_schedule(spec).algorithm == "winograd"


def test_missing_algorithm_maps_to_its_declared_successor():
    schedules = [Schedule("winograd"), SCHEDULE.with_parameters(k_block=64), SCHEDULE]
    assert find_nearest_schedule(Schedule("indirect", {"k_block": 8}), schedules) == SCHEDULE
    assert find_nearest_schedule(Schedule("gemv"), schedules) is None


@pytest.mark.parametrize(
    ("prefix", "expected"),
    [
        ("d", [0, 1]),
        (NAME[:22], [0]),
        ("direct vectorized_axis=output", [0]),
        ("gemv", [1]),
        ("stencil", [2, 3]),
        ("stencil comb h 4", [2]),
        ("depthwise", [2]),
        ("winograd", []),
    ],
)
def test_algorithm_is_a_prefix_of_a_name_of_either_format(prefix, expected):
    names = NAME, "dots", "stencil comb h 4x16", "stencil planes band 4"
    schedules = [parse_version_1_name(name) for name in names]
    assert match_algorithm(prefix, schedules) == {schedules[index] for index in expected}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 2', '"format": 3', "format 3, but"),
        ('"entries"', '"choices"', 'expected "format": 2 with "entries"'),
        ("]}\n", "", "not a tuning record"),
        ('"f32"', '"f8"', r"entries.0.: .*f8"),
        ('"target"', '"cpu"', r"entries.0.: workload: expected target"),
        ('"k_block": 16', '"k_block": [[]]', r"entries.0.: k_block: expected"),
    ],
)
def test_corrupt_record_is_an_error(old, new, message, spec):
    save_record(spec, {WORKLOAD: SCHEDULE})
    path = get_record_path(spec)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(Error, match=message):
        select_schedule(spec)


@pytest.mark.parametrize("choices", [{KEY: 3}, {KEY[:-1]: NAME}, {"layer": NAME}])
def test_corrupt_format_1_record_is_an_error(choices, spec):
    write_format_1(spec, choices)
    with pytest.raises(Error, match="not a tuning record"):
        select_schedule(spec)


def test_failed_save_keeps_the_previous_record(spec, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    write_format_1(spec, FORMAT_1["choices"])
    monkeypatch.setattr(records.os, "fsync", raise_disk_full)
    with pytest.raises(Error, match="No space"):
        save_record(spec, {})
    assert load_record(spec) == {WORKLOAD: SCHEDULE}
    assert set(spec.parent.iterdir()) == {spec, get_record_path(spec)}
