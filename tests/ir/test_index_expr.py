"""An index expression's C text has the value of the same arithmetic on integers."""

import operator
from math import prod

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelmill.ir.index_expr import (
    ceil_div_index,
    clamp_tile_extent,
    delinearize_index,
    linearize_index,
    make_variables,
    max_index,
    min_index,
)

X, Y = make_variables("x y")
VALUES = {"x": 37, "y": 5}
OPERATIONS = (
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod),
    *(min_index, max_index),
)


def evaluate_text(index, values):
    """With non-negative dividends, Python's operators have the precedence and results of C's."""
    functions = {"km_min_index": min, "km_max_index": max, "km_ceil_div": lambda a, b: -(-a // b)}
    return eval(str(index).replace("/", "//"), functions | values)


def apply_operation(arguments):
    operation, (left, left_value), (right, right_value) = arguments
    if operation in (operator.floordiv, operator.mod) and (left_value < 0 or right_value <= 0):
        operation = operator.sub
    return operation(left, right), operation(left_value, right_value)


LEAVES = st.sampled_from([(X, 37), (Y, 5), *((value, value) for value in range(-2, 5))])
TREES = st.recursive(
    LEAVES, lambda tree: st.tuples(st.sampled_from(OPERATIONS), tree, tree).map(apply_operation)
)


@settings(max_examples=500, derandomize=True, deadline=None)
@given(TREES)
def test_text_evaluates_to_the_integer_result(tree):
    index, expected = tree
    assert evaluate_text(index, VALUES) == expected


def test_known_values_are_integers():
    assert (X + 3 - X, X * 0, X % 1, clamp_tile_extent(32, 8, X)) == (3, 0, 0, 8)
    assert ceil_div_index(33, 8) == 5


def test_text_has_no_redundant_terms():
    assert str(linearize_index([X, 2, Y - 1, Y, X], [1, 4, 3, 0, -2])) == "8 - x + (y - 1) * 3"


def test_delinearize_inverts_row_major_order():
    extents = (3, 1, 4, 5)
    coordinates = delinearize_index(X, extents)
    for index in range(prod(extents)):
        actual = [evaluate_text(coordinate, {"x": index}) for coordinate in coordinates]
        assert actual == list(np.unravel_index(index, extents))
