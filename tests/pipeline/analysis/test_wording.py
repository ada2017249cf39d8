import numpy as np
import pytest

from gradsweep.pipeline.analysis.wording import label, listed, number
from gradsweep.pipeline.errors import plain


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (0.0, "0"),
        (-0.0, "0"),
        (0.012345, "0.0123"),
        (1573.0, "1,570"),
        (99999.0, "1e5"),
        (-2.75e7, "-2.75e7"),
        (1e-300, "1e-300"),
        (np.inf, "inf"),
        (np.nan, "unresolved"),
    ],
)
def test_numbers(value, text):
    assert number(value) == text


@pytest.mark.parametrize(
    ("value", "text"),
    [(1000.0, "1000"), (0.99999, "0.99999"), (0.1 + 0.2, "0.3"), (1000**0.5, "31.62"), (8, "8")],
)
def test_a_typed_axis_value_keeps_its_digits(value, text):
    assert label(value) == text


def test_text_loses_only_what_could_steer_a_terminal():
    assert plain("é 剛性\x1b[2J\n$x$") == "é 剛性\ufffd[2J $x$"


def test_long_lists_are_cut_short():
    assert [listed("a"), listed("abc"), listed("abcde", 3)] == [
        "a",
        "a, b and c",
        "a, b and 3 more",
    ]
