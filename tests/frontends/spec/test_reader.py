"""The spec reader: valid specs, invalid specs, and the round trip through the writer."""

import re
import tomllib
from contextlib import suppress
from pathlib import Path

import pytest
import tomli_w
from hypothesis import strategies as st

from kernelmill import Error
from kernelmill.codegen.library import generate_library_files
from kernelmill.frontends import spec
from kernelmill.frontends.operators import get_attributes, get_selection_key
from kernelmill.frontends.spec.entries import ENTRIES
from kernelmill.ir.problem import SIGNATURES
from support import fuzzing
from support.libraries import lower_problems

VERSION_1_SPEC = Path(__file__).with_name("version_1.toml")
MANUAL = Path(__file__).parents[3] / "docs" / "spec.md"
CONV = {"operator": "conv2d", "input": [1, 8, 9, 9], "weight": [4, 8, 3, 3]}


def parse_tables(*tables):
    return spec.parse(tomli_w.dumps({"kernel": list(tables)})).problems


def get_selection_keys(problems):
    return [get_selection_key(problem) for problem in problems]


def test_version_1_keeps_its_meaning():
    loaded = spec.load(VERSION_1_SPEC)
    assert loaded.name == "frozen"
    signatures = [
        (" ".join(str(value.type) for value in p.tensors if value), p.attributes)
        for p in loaded.problems
    ]
    nhwc = " channels_last"
    assert signatures[3:] == [
        (
            f"bf16[1, 128, 64, 64]{nhwc} bf16[128, 128, 3, 3]{nhwc} f32[128] "
            f"bf16[1, 128, 64, 64]{nhwc} bf16[1, 128, 64, 64]{nhwc}",
            ((1, 1), (1, 1), (1, 1), (1, 1), 1, "silu", False),
        ),
        (
            "f32[N, 20, 8, 9, 10] blocked f32[24, 10, 3, 3, 3] fractal_z f32[24] "
            "f32[N, 24, 8, 5, 5]",
            ((1, 2, 2), (2, 1, 1), (0, 1, 1), (1, 1, 1), 2, "none", True),
        ),
        (
            f"f32[2, 3, 9, 9] f32[8, 3, 4, 4]{nhwc} f32[2, 8, 9, 9]",
            ((1, 1), (1, 1), (2, 2), (1, 1), 1, "none", False),
        ),
        (
            "f32[1, 320, 8, 8] blocked f32[320] f32[320] f32[1, 320, 8, 8] blocked",
            (32, 1e-6, "silu"),
        ),
        ("f32[N, 2, 3] f32[N, 16, 24, 2]", (True,)),
        ("f16[1, 3, 16, 16] f32[1, 8, 8, 2] f16[1, 3, 8, 8]", ("bicubic", "reflection", False)),
        ("f32[1, 2, 8, 8, 8] f32[1, 3, 4] f32[1, 2, 4, 6, 6]", ("bilinear", "border", False)),
        (
            "bf16[N, 4, 1280] f32[24, 5120] f32[3] f32[24] f32[4, 1280] "
            "bf16[N, 1280] f32[N, 4] f32[N, 4, 4] f32[N] f32[N, 24] f32[N, 4]",
            (1e-6, 1e-6, 20, 1e-6),
        ),
        ("f32[N, 4, 4] f32[N, 4, 4]", (1e-6, 10)),
        ("bf16[16, 4, 1280] f32[16, 4, 4] bf16[16, 1280] f32[16, 4] bf16[16, 4, 1280]", ()),
    ]
    assert {problem.operator for problem in loaded.problems} == set(SIGNATURES)


def test_written_entries_round_trip():
    original = spec.load(VERSION_1_SPEC).problems + parse_tables(
        {**CONV, "name": 'a "b"\n\\ \x7f 名'}
    )
    reparsed = spec.parse(spec.format_spec(original)).problems
    assert get_selection_keys(reparsed) == get_selection_keys(original)
    assert [(p.name, p.algorithm, len(p.weights)) for p in reparsed] == [
        (p.name, p.algorithm, len(p.weights)) for p in original
    ]


def test_alternative_spellings_are_equivalent(tmp_path):
    path = tmp_path / "мой spec.toml"
    text = """[[Kernel]]
    Operator = "Conv2D"
    INPUT = ["batch", 8, 9, 9]
    weight = [4, 8, 3, 3]
    dtype = [" Float16", "FP16", "half"]
    layout = "channels-last"
    padding = [1, 1]
    stride = 2
    activation = "Swish"
    """
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    canonical = {"input": ["N", 8, 9, 9], "dtype": "f16", "layout": "NHWC", "activation": "silu"}
    loaded = spec.load(path)
    assert loaded.name == "мой spec"
    expected = parse_tables({**CONV, **canonical, "padding": 1, "stride": [2, 2]})
    assert get_selection_keys(loaded.problems) == get_selection_keys(expected)


def test_nested_list_is_alternatives_and_flat_list_is_per_axis():
    problems = parse_tables(
        {**CONV, "input": [[1, 2], 8, 9, 9], "stride": [[1], [2, 3]], "padding": [0, 1]}
    )
    assert [
        (
            p.tensors[0].type.shape[0],
            get_attributes(p)["stride"],
            get_attributes(p)["padding_after"],
        )
        for p in problems
    ] == [(n, stride, (0, 1)) for n in (1, 2) for stride in ((1, 1), (2, 3))]


def test_duplicates_are_removed():
    assert len(parse_tables(CONV, {**CONV, "name": "again", "stride": [1, 1]})) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"strides": 2}, "unknown key 'strides'; did you mean stride?"),
        ({"operator": "conv2"}, "operator: unknown value 'conv2'; did you mean conv2d?"),
        ({"dtype": "int8"}, "dtype: unknown value 'int8'"),
        ({"dtype": []}, "dtype: expected at least one value"),
        ({"groups": 3}, "groups: expected a divisor of the 8 input channels, got 3"),
        ({"groups": True}, "groups: expected a valid integer, got True"),
        ({"input": [-1, 8, 9, 9]}, 'the first may be "N"'),
        ({"input": [1, 8, "H", 9]}, 'the first may be "N"'),
        ({"input": [1, 8, 9]}, "input: expected 4 axes, got [1, 8, 9]"),
        ({"input": [2**20, 8, 2**20, 9]}, "elements"),
        ({"weight": ["N", 8, 3, 3]}, "weight: expected a fixed leading extent"),
        ({"weight": [4, 3, 3, 8], "layout": "NHWC"}, "channels first in every layout"),
        ({"stride": [1, 2, 3]}, "stride: expected 1 or 2 integers"),
        ({"stride": 0}, "stride: expected an integer from 1"),
        ({"padding": 1, "padding_after": 0}, "padding: cannot be combined with"),
        ({"padding": "same", "stride": 2}, 'stride: expected 1 with padding "same"'),
        ({"bias": "f16"}, "bias: expected dtype f32, got f16"),
        ({"algorithm": "direct"}, "repeats kernel 1"),
        ({"Input": [1, 8, 9, 9]}, "given twice"),
        ({"input": [list(range(1, 1000))] * 3 + [9]}, "at most 10000 shapes"),
        ({"groups": [1] * 9000, "stride": [[1]] * 9000}, "at most 10000 in a spec, got 81000001"),
    ],
)
def test_error_names_file_entry_and_cause(tmp_path, change, message):
    path = tmp_path / "bad.toml"
    path.write_text(tomli_w.dumps({"kernel": [CONV, {**CONV, **change}]}))
    with pytest.raises(Error, match=f"^{re.escape(str(path))}: kernel 2.*{re.escape(message)}"):
        spec.load(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no kernels"),
        (b"[[kernels]]", "did you mean kernel?"),
        (b"[[kernel]]\noperator = 'conv2d'", "input: missing"),
        (b"[[kernel]]\ninput = [1", "not valid TOML"),
        (b"version = 2\n[[layer]]", "version: expected 1"),
        (b"a = " + b"[" * 5000, "nested too deeply"),
        ("[[kernel]]".encode("utf-16"), "save it as UTF-8"),
        (None, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_files(tmp_path, content, message):
    if content is not None:
        (tmp_path / "bad.toml").write_bytes(content)
    with pytest.raises(Error, match=re.escape(message)):
        spec.load(tmp_path / "bad.toml")


KEYWORDS = ["N", "f16", "f32", "NHWC", "NC1HWC0", "FRACTAL_Z", "same", "silu", "bicubic", ""]
SCALARS = st.one_of(
    st.integers(-1, 5),
    st.integers(),
    st.floats(),
    st.booleans(),
    st.sampled_from(KEYWORDS),
    st.dates(),
)
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=5), max_leaves=8)
SHAPES = st.lists(st.integers(1, 4), min_size=1, max_size=6)
TABLES = tomllib.loads(VERSION_1_SPEC.read_text())["kernel"]


@st.composite
def draw_entry(draw):
    table = draw(st.sampled_from(TABLES))
    keys = st.sampled_from(list(ENTRIES[table["operator"]].model_fields))
    return table | draw(st.dictionaries(keys, VALUES | SHAPES, max_size=2))


def check_entry_is_parsed_or_rejected(table):
    try:
        problems = parse_tables(table)
    except Error as error:
        assert str(error).startswith("kernel 1")
    else:
        assert get_selection_keys(
            spec.parse(spec.format_spec(problems)).problems
        ) == get_selection_keys(problems)
        with suppress(Error):
            generate_library_files("fuzzed", lower_problems(problems[:1], ["native"]))


CORRUPTIONS = st.tuples(st.integers(0, 1500), st.integers(0, 8), st.text(max_size=4))


def check_corrupt_spec_is_parsed_or_rejected(corruption):
    (start, length, replacement), text = corruption, VERSION_1_SPEC.read_text()
    try:
        assert spec.parse(text[:start] + replacement + text[start + length :]).problems
    except Error as error:
        assert str(error)


def test_random_entry_is_parsed_or_rejected():
    fuzzing.check_property(check_entry_is_parsed_or_rejected, draw_entry(), 300)


def test_corrupt_spec_is_parsed_or_rejected():
    fuzzing.check_property(check_corrupt_spec_is_parsed_or_rejected, CORRUPTIONS, 300)


@pytest.mark.long
def test_fuzzed_specs():
    for seed in fuzzing.generate_seeds():
        fuzzing.check_property(
            check_entry_is_parsed_or_rejected, draw_entry(), fuzzing.EXAMPLES, seed
        )
        fuzzing.check_property(
            check_corrupt_spec_is_parsed_or_rejected, CORRUPTIONS, fuzzing.EXAMPLES, seed
        )


def test_manual_has_every_key_and_its_examples_parse():
    manual = MANUAL.read_text()
    assert [
        k for entry in ENTRIES.values() for k in entry.model_fields if f"`{k}`" not in manual
    ] == []
    examples = re.findall(r"```toml\n(.*?)```", manual, re.DOTALL)
    assert {p.operator for text in examples for p in spec.parse(text).problems} == set(SIGNATURES)
