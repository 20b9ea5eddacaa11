"""ONNX's node tests: each is computed correctly, or rejected with its operator's name."""

import re
import warnings
from collections import Counter
from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.loader import load_model_tests

from kernelmill import Error, reference
from kernelmill.frontends.onnx.call import RULES
from kernelmill.frontends.onnx.model import DTYPES, MIN_OPSET
from kernelmill.ir.problem import Problem
from support import kernel_runner, models

# The floating-point inputs that must be constants. Inputs of other types must always be.
CONSTANT_INPUTS = {"Resize": (1, 2), "Pad": (2,), "Dropout": (1,)}
CONSTANT_ONLY = "Equal|(Greater|Less)(OrEqual)?|Mod|Range|ReduceProd|Trilu"

# The error messages with which a case of a supported operator may be rejected.
ALLOWED_ERRORS = {
    ".*": r"float32, float16 or bfloat16|extents from 1 to|a tensor of known rank",
    "Attention": "softcap|window_size|nonpad_kv_seqlen|output 3",
    "BatchNormalization": "training_mode",
    "Cast|CastLike|Equal|Constant": "constants of type|dense tensor",
    "Dropout": "training mode|output 1",
    "MaxPool": "output 1",
    "Pow": "type int",
    "ReduceMax": "zero-size array",
    "Resize": "tf_crop_and_resize",
}


@dataclass
class Case:
    name: str
    operators: set[str]
    inputs: list
    expected: list
    problem: Problem | None = None
    error_message: str = ""

    def check_outputs(self, outputs):
        for actual, expected in zip(outputs, self.expected, strict=True):
            # The expected values were computed in their own dtype, and one case has 4 decimals.
            decimal_error = 5e-5 * ("starts_on_pad" in self.name)
            tolerance = {"float16": 4e-3, "bfloat16": 2e-2}.get(expected.dtype.name, 5e-5)
            with np.errstate(all="ignore"):
                actual, expected = (
                    x.astype(expected.dtype).astype(float) for x in (actual, expected)
                )
            max_magnitude = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            assert actual.shape == expected.shape, self.name
            np.testing.assert_allclose(
                actual, expected, 0, tolerance * max_magnitude + decimal_error, err_msg=self.name
            )


def _to_array(data):
    return numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else data


def _import_case(test):
    model, graph = test.model, test.model.graph
    inputs, expected = ([_to_array(data) for data in group] for group in test.data_sets[0])
    case = Case(test.name, {node.op_type for node in graph.node}, [], expected)
    for opset in model.opset_import:
        # A case has the opset in which its operator last changed.
        if opset.domain == "" and "_old" not in test.name:
            opset.version = max(opset.version, MIN_OPSET)
    if re.search("averagepool_3d.*count_include_pad_is_1_ceil_mode_is_True", test.name):
        # Its expected output counts the elements that ceil_mode adds, so they must be padding.
        graph.node[0].attribute.append(helper.make_attribute("pads", [0, 0, 0, 1, 1, 1]))
    constant_names = {
        name
        for node in graph.node
        for i, name in enumerate(node.input)
        if i in CONSTANT_INPUTS.get(node.op_type, ()) or re.fullmatch(CONSTANT_ONLY, node.op_type)
    }
    for info, data in zip(graph.input, inputs, strict=True):
        if not isinstance(data, np.ndarray | np.generic):
            continue
        if info.name in constant_names or data.dtype not in DTYPES or not data.size:
            graph.initializer.append(numpy_helper.from_array(np.asarray(data), info.name))
        else:
            case.inputs.append(data)
    # Integer and boolean outputs are not supported, so cast them to float.
    for i, (info, data) in enumerate(zip(graph.output, expected, strict=True)):
        if isinstance(data, np.ndarray | np.generic) and data.dtype.kind in "biu":
            graph.node.append(helper.make_node("Cast", [info.name], [f"float{i}"], to=1))
            info.name, expected[i] = f"float{i}", data.astype(np.float32)
    try:
        (case.problem,) = models.load_model(model, test.name)
    except Error as error:
        case.error_message = str(error)
    return case


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return [_import_case(test) for test in load_model_tests(kind="node")]


def test_imported_graphs_match_expected_outputs(cases):
    for case in cases:
        if case.problem:
            case.check_outputs(reference.evaluate_graph(case.problem.graph, case.inputs))


def test_each_rule_is_covered_by_a_case(cases):
    assert set(RULES) <= {name for case in cases if case.problem for name in case.operators}


def test_unsupported_operators_are_rejected_by_name(cases):
    for case in cases:
        unsupported = case.operators - set(RULES)
        if unsupported and not re.search(r"onnx: (input|opset|not an ONNX)", case.error_message):
            assert all(f"{name}: the operator is not" in case.error_message for name in unsupported)
        assert not (unsupported and case.problem)


def test_supported_operators_are_rejected_only_as_documented(cases):
    for case in cases:
        (operator, *others) = case.operators
        if case.error_message and operator in RULES and not others and "_old" not in case.name:
            patterns = [
                pattern
                for names, pattern in ALLOWED_ERRORS.items()
                if re.fullmatch(names, operator)
            ]
            assert re.search("|".join(patterns), case.error_message), case.error_message


def _run_cases(selected):
    library = kernel_runner.build_library([case.problem for case in selected])
    for index, case in enumerate(selected):
        case.check_outputs(library.run(index, case.inputs, threads=2))


def test_one_case_of_each_operator_runs(cases):
    case_counts = Counter()
    selected = []
    for case in reversed(cases):
        if case.problem and case.inputs and len(case.operators) == 1:
            case_counts.update(case.operators)
            selected += [case] * (case_counts[min(case.operators)] == 1)
    _run_cases(selected)


@pytest.mark.long
@pytest.mark.parametrize("shard_index", range(4))
def test_every_case_runs(cases, shard_index):
    _run_cases([case for case in cases if case.problem][shard_index::4])
