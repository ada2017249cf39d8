"""A prepared analysis equals `analyze`, and records only when something has changed."""

import inspect
from unittest import mock

import pytest
import torch
import xarray
from numerics import Springs, perceptron
from recordings import Wrapped

import gradsweep
from gradsweep.tasks.backends.recording import step
from gradsweep.tasks.spec.settings import Settings
from gradsweep.tasks.spec.train_settings import TrainSettings

pytestmark = pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning")
SMALL = {"horizon": 5, "trajectories": 16, "block": 8}


@torch.no_grad()
def disturb(policy):
    for weight in policy.parameters():
        weight.add_(0.1 * torch.randn_like(weight))


@pytest.mark.parametrize(
    ("backend", "critic"),
    [("auto", "none"), ("auto", "separate"), ("auto", "shares the trunk"), ("eager", "separate")],
)
def test_it_equals_analyze_after_anything_changes_in_place(backend, critic):
    env, policy, other = Springs(limit=1.0), perceptron(), perceptron(width=4)
    network = {"none": None, "separate": other, "shares the trunk": policy}[critic]
    settings = SMALL | {"backend": backend, "value": network and (lambda x: network(x)[:, 0])}
    analyzer = gradsweep.prepare(env, policy, **settings)
    changes = [lambda: None, lambda: disturb(policy), lambda: disturb(other)]
    for change in [*changes, lambda: setattr(env, "rate", 0.2)]:
        change()
        expected = gradsweep.analyze(env, policy, seed=3, **settings)
        xarray.testing.assert_identical(analyzer(seed=3), expected)
    expected = gradsweep.analyze(env, policy, sigma=0.5, **settings)
    xarray.testing.assert_identical(analyzer(sigma=0.5), expected)


def test_a_second_call_runs_no_step_of_the_users_code():
    env, policy = Springs(), perceptron()
    analyzer = gradsweep.prepare(env, policy, **SMALL)
    analyzer()
    disturb(policy)
    with mock.patch.object(step.Stepper, "advance", side_effect=AssertionError):
        assert analyzer(seed=1).backend != "eager"


def test_training_records_once():
    with mock.patch.object(step, "record", wraps=step.record) as record:
        gradsweep.analyze(Springs(), perceptron(), **SMALL)
        once = record.call_count
        gradsweep.train(Springs(), perceptron(), iterations=3, **SMALL)
    assert record.call_count == 2 * once > 0


@pytest.mark.parametrize("horizon", [1, 2, 8])
def test_a_small_analysis_of_a_built_in_is_not_eager(horizon):
    env, policy = gradsweep.envs.Hopper(), gradsweep.policies.MLP(3, 1, [4])
    assert gradsweep.analyze(env, policy, horizon=horizon, trajectories=8).backend != "eager"


def test_a_backend_that_declines_says_why_and_warns_only_if_it_was_named():
    env = Wrapped(lambda _, action: action + torch.randn_like(action))
    quiet = gradsweep.analyze(env, perceptron(), check=False, **SMALL)
    assert (quiet.backend, quiet.warnings) == ("eager", "")
    assert "random numbers" in quiet.backend_note.item()
    with pytest.warns(gradsweep.GradsweepWarning, match="recorded backend.*random numbers"):
        gradsweep.analyze(env, perceptron(), backend="recorded", **SMALL)
    with pytest.raises(TypeError, match="did you mean 'discount'"):
        gradsweep.analyze(env, perceptron(), gamma=0.99)
    with pytest.raises(ValueError, match="did you mean 'eager'"):
        gradsweep.analyze(env, perceptron(), backend="eagre")


@pytest.mark.parametrize("name", ["analyze", "prepare", "check", "train"])
def test_every_setting_is_in_the_help(name):
    function = getattr(gradsweep, name)
    parameters = inspect.signature(function).parameters
    for key, field in Settings.model_fields.items():
        assert f"{key}={field.default!r}: " in function.__doc__
    for key in TrainSettings.model_fields.keys() & parameters.keys() - {"optimizer", "reuse"}:
        assert parameters[key].default == TrainSettings.model_fields[key].default


def test_results_share_nothing_that_can_be_edited():
    env, policy = gradsweep.envs.Pendulum(), gradsweep.policies.MLP(3, 1, hidden=[4])
    analyzer = gradsweep.prepare(env, policy, horizon=2, trajectories=8)
    first = analyzer()
    expected = first.copy(deep=True)
    for x in (first, first.loss, first.estimator):
        x.attrs["long_name"] = "mine"
    first.gradient.values[:] = 0
    assert analyzer().identical(expected)
