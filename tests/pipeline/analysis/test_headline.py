"""The sentences that the summary and the report open with."""

import numpy as np
import pytest
import xarray as xr
from known_results import known_results, stiffness_sweep, with_remedies, with_steps

from gradsweep.pipeline.analysis.axes import at_end, in_memory
from gradsweep.pipeline.analysis.findings import findings
from gradsweep.pipeline.analysis.sentences import headline
from gradsweep.pipeline.analysis.wording import with_error

pytestmark = pytest.mark.filterwarnings("error")


def said(results):
    history = in_memory(results)
    return headline(history, findings(at_end(history)))


def along(dim, *values):
    return xr.DataArray(list(values), dims=dim)


def recommending(*names):
    results = known_results({"k": range(1, len(names) + 1)})
    return said(results.assign(recommended=along("k", *names)))


def test_one_axis_divides_the_estimators_into_ranges():
    assert recommending("pathwise", "pathwise", "hybrid", "hybrid", "score", "score") == [
        "Use pathwise up to k=2, hybrid from k=3 to 4, and score from k=5."
    ]
    assert recommending("pathwise", "pathwise", "inconclusive", "score") == [
        "Use pathwise up to k=2, and score at k=4. "
        "No estimator is clearly the best in 1 of 4 settings (k=3)."
    ]


def test_no_range_spans_a_setting_that_says_otherwise():
    assert recommending("score", "pathwise", "score") == [
        "Use score in 2 of 3 settings (k=1 and 3); pathwise in 1 of 3 settings (k=2)."
    ]
    assert said(stiffness_sweep()) == [
        "Use pathwise at env_stiffness=10, and score from env_stiffness=1000. "
        "At env_stiffness=100 it also depends on horizon. The seeds agree on each choice."
    ]


def test_a_jump_is_named_and_a_rare_one_bounds_nothing():
    results = known_results({"k": [1, 2]}, pathwise=1e4).assign(
        jump=along("k", "sim.py:7", "sim.py:7"),
        jump_crossings=along("k", 200, 3),
        stop_reason=along("k", "certain", "limit"),
    )
    (text,) = said(results)
    assert "The loss jumps at sim.py:7 in both settings" in text
    assert "to bound any error in 1 of 2 settings (k=2)" in text
    assert "before the choice was settled in 1 of 2 settings (k=2)" in text


def test_a_step_needs_most_seeds_and_is_not_averaged_with_none():
    steps = xr.DataArray([[0, 1, 3], [0, 0, 8]], dims=["k", "seed"])
    assert said(with_steps(known_results({"k": [1, 2], "seed": range(3)}), steps))[1] == (
        "A step of length 2 lowers the loss by 6 ± 0.2 in 1 of 2 settings (k=1). "
        "No step that was tried clearly lowers the loss in 1 of 2 settings (k=2)."
    )


def test_after_training_the_step_is_the_last_that_was_measured():
    results = with_steps(known_results({"iteration": range(3)}), along("iteration", 1, 2, np.nan))
    assert said(results)[-1] == "A step of length 2 lowers the loss by 6 ± 0.2."


def test_seeds_vote_on_the_remedy_and_the_cosine_breaks_a_tie():
    cosines = {"decay(0.8)": along("seed", 0.7, 0.5), "truncate(8)": along("seed", 0.6, 0.9)}
    assert said(with_remedies(known_results({"seed": [0, 1]}), cosines))[-1] == (
        "The best remedy is truncate(8): its cosine with the true gradient is 0.75 ± 0.02, "
        "against 0.10 for pathwise."
    )
    assert "cannot be ranked" in said(known_results().assign(best_remedy="inconclusive"))[-1]


@pytest.mark.parametrize(
    ("value", "se", "text"),
    [
        (0.6912, 0.0312, "0.69 ± 0.03"),
        (18.26, 1.42, "18.3 ± 1.4"),
        (1234.5, 312, "1,200 ± 300"),
        (2.5, 0, "2.5"),
    ],
)
def test_digits_follow_the_standard_error(value, se, text):
    assert with_error(value, se) == text


def test_no_remedy_is_named_unless_it_clearly_helps_and_the_unmeasured_are_listed():
    results = with_remedies(known_results(), {"trajectory_clip(3)": 0.1, "decay(0.8)": np.nan})
    notes = along("estimator", "", "", "", "", "it needs a second backward pass")
    assert said(results.assign(best_remedy="pathwise", estimator_note=notes))[-1] == (
        "No remedy clearly helps. Not measured: decay(0.8) (it needs a second backward pass)."
    )


def test_a_failed_check_comes_before_a_jump_and_a_crossed_jump_before_another():
    results = known_results({"k": [1, 2]}).assign(
        jump=along("k", "a.py:1", "b.py:2"),
        jump_crossings=along("k", 0, 50),
        checks=along("k", "gradient: 8% off", ""),
    )
    text = " ".join(said(results))
    assert 0 < text.index("check failed") < text.index("b.py:2") < text.index("a.py:1")


def test_a_failed_check_comes_first():
    results = known_results({"k": [1, 2]}).assign(
        recommended=along("k", "pathwise", "score"),
        checks=along("k", "", "gradient: 100% off finite differences. Look for detach()"),
    )
    assert said(results)[0] == (
        "The gradient check failed in 1 of 2 settings (k=2): 100% off finite differences. "
        "Look for detach()."
    )
