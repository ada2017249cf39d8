"""A user's own estimators and backends, among them those of the manual."""

import runpy
from pathlib import Path

import docs_page
import numpy as np
import pytest
from numerics import Springs, analyze, assert_equals_loop, of, perceptron

import gradsweep
from gradsweep.policies import MLP

SMALL = {"horizon": 4, "trajectories": 24, "block": 8}


@pytest.fixture
def manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for fence in docs_page.fences(Path(__file__).parents[3] / "docs" / "extending.md"):
        if fence.title:
            assert len(fence.text.splitlines()) < 60
            Path(fence.title).write_text(fence.text)


class Blend(gradsweep.Estimator):
    name = "blend"

    def cotangent(self, batch):
        return tuple((a + b) / 2 for a, b in zip(batch.score, batch.pathwise, strict=True))


class Halves(gradsweep.Mixture):
    name = "halves"

    def weight(self, pair):
        return 0.5


def test_a_cotangent_and_a_weight_give_the_same_blend():
    estimators = ["score", "pathwise", Blend(), Halves()]
    result = analyze(Springs(1.0), perceptron(), estimators=estimators, direction="blend", **SMALL)
    expected = (of(result, "gradient", "score") + of(result, "gradient", "pathwise")) / 2
    for name in ("blend", "halves"):
        np.testing.assert_allclose(of(result, "gradient", name), expected)
    assert of(result, "variance", "blend") == pytest.approx(of(result, "variance", "halves"))
    np.testing.assert_allclose(result.direction, expected / np.linalg.norm(expected))


@pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning")
@pytest.mark.parametrize("estimator", [Blend(), "clipped_score.py:ClippedScore"])
def test_training_steps_on_it(manual, estimator):
    policy = perceptron().double()
    before = policy[2].bias.detach().clone()
    optimizer = {"name": "sgd", "lr": 0.1}
    run = gradsweep.train(
        Springs(), policy, iterations=1, estimator=estimator, optimizer=optimizer, **SMALL
    )
    np.testing.assert_allclose(policy[2].bias.detach() - before, -0.1 * run.gradient[0, -1, -2:])


def test_the_manuals_estimator_is_score_when_it_clips_nothing(manual):
    unclipped = runpy.run_path("clipped_score.py")["ClippedScore"](limit=1e9)
    result = analyze(Springs(), perceptron(), estimators=["score", unclipped], **SMALL)
    np.testing.assert_allclose(*result.gradient)


def test_the_manuals_backend_equals_the_loop(manual):
    policy = MLP(3, 2, [4], std="state")
    result = assert_equals_loop(
        Springs(1.0), policy, backend="recompute.py:Recompute", discount=0.9
    )
    assert result.backend == "recompute"
    assert "only plain backpropagation" in result.backend_note.item()


def estimator(**members):
    return type("Own", (Blend,), members)()


def decline(self, batch):
    raise gradsweep.UnsupportedError("not today")


@pytest.mark.parametrize(
    "members", [{"skip_reason": lambda *_: "not today"}, {"cotangent": decline}]
)
def test_one_that_does_not_apply_is_nan_with_its_reason(members):
    result = analyze(Springs(), perceptron(), estimators=["score", estimator(**members)], **SMALL)
    assert of(result, "estimator_note", "blend") == "not today"
    assert np.isnan(of(result, "gradient", "blend")).all()


@pytest.mark.parametrize(
    ("own", "message"),
    [
        (
            estimator(cotangent=lambda _, batch: (batch.score[0][..., :1],)),
            "must be tensors of shapes",
        ),
        (estimator(name="score"), "give yours another name"),
        (Blend, "must be an instance"),
        (3, "a name or a gradsweep.Estimator"),
    ],
)
def test_a_faulty_estimator_is_refused(own, message):
    with pytest.raises((TypeError, ValueError), match=message):
        analyze(Springs(), perceptron(), estimators=[own], **SMALL)
