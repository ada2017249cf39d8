"""The remedies by name: each against its definition, and the ladder that ranks them."""

import subprocess
import sys
from functools import reduce

import numpy as np
import pytest
import torch
from numerics import Springs, analyze, bandit, flat_gradient, of, perceptron
from rule_loops import Hiding, Nested, Remembering, critic, loop

import gradsweep
from gradsweep.envs import LQR, Hopper
from gradsweep.policies import MLP, Linear
from gradsweep.tasks.api.analysis import plan_analysis
from gradsweep.tasks.core.randomness import BatchKey, Purpose, Stream
from gradsweep.tasks.core.trees import tree_map
from gradsweep.tasks.spec.settings import Settings
from gradsweep.tasks.spec.stages import merge
from gradsweep.tasks.spec.train_settings import TrainSettings

ROWS, HORIZON = 6, 8
SMALL = {"trajectories": ROWS, "horizon": HORIZON, "discount": 0.9, "curvature": []}
RULES = {
    "decay(0.7)": {"decay": 0.7},
    "truncate(3)": {"truncate": 3},
    "detach_observation": {"detach_observation": True},
    "state_clip(1.5)": {"state_clip": 1.5},
}


def starts():
    key = BatchKey(0, 0, Purpose.GRADIENT, ROWS)
    states = Nested().init(ROWS, torch.Generator().manual_seed(key.integer(Stream.START)))
    for row, noise in enumerate(key.normal(Stream.ACTIONS, HORIZON, 2).transpose(0, 1)):
        yield tree_map(lambda x, row=row: x[row : row + 1], states), noise


def gradients(policy, **rule):
    losses = (loop(policy, *x, value=critic, discount=0.9, **rule)[0] for x in starts())
    return np.array([flat_gradient(loss, policy).numpy() for loss in losses])


def assert_gradients(result, name, wanted):
    np.testing.assert_allclose(of(result, "gradient", name), wanted.mean(0), atol=1e-11)
    assert of(result, "variance", name) == pytest.approx(wanted.var(0, ddof=1).sum())


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("hidden", [False, True])
def test_damped_remedies_equal_their_definitions(hidden, recurrent):
    torch.manual_seed(1)
    policy = (Remembering() if recurrent else MLP(4, 2, [5])).double()
    plain = gradients(policy)
    norms = np.linalg.norm(plain, axis=1, keepdims=True)
    limit = round(float(np.median(norms)), 2)
    names = [*RULES, f"trajectory_clip({limit})"]
    env = Hiding(ROWS) if hidden else Nested()
    result = analyze(env, policy, value=critic, estimators=names, **SMALL)
    assert_gradients(result, names[-1], plain * np.minimum(1, limit / norms))
    for name, rule in RULES.items():
        if hidden and "state_clip" in rule:
            assert "hides its state" in of(result, "estimator_note", name).item()
        else:
            assert_gradients(result, name, gradients(policy, **rule))


def test_gae_equals_its_definition():
    torch.manual_seed(1)
    env, policy, wanted = Nested(), MLP(4, 2, [5]).double(), []
    for state, noise in starts():
        deltas, scores = [], []
        for e in noise:
            seen = env.observe(state)
            scores.append((policy(seen) * e / 0.3).sum())
            state, reward, fell, timed_out = env.transition(state, policy(seen).detach() + 0.3 * e)
            deltas.append(reward + 0.9 * critic(env.observe(state)) * ~fell - critic(seen))
            if fell or timed_out:
                break
        total = sum(
            -(0.9**t) * score * sum((0.9 * 0.8) ** k * x for k, x in enumerate(deltas[t:]))
            for t, score in enumerate(scores)
        )
        wanted.append(flat_gradient(total.sum(), policy).numpy())
    result = analyze(env, policy, value=critic, estimators="gae(0.8)", **SMALL)
    assert_gradients(result, "gae(0.8)", np.array(wanted))


def test_gae_fits_a_value_where_there_is_none():
    torch.manual_seed(0)
    env, policy = LQR(), Linear(4, 2).double()
    names = ["score", "gae(1)", "gae(0.8)"]
    result = analyze(env, policy, horizon=8, estimators=names, curvature=[])
    exact = env.exact_gradient(policy, horizon=8, sigma=0.3).numpy()
    assert (np.square(result.gradient - exact).sum("parameter") < 6 * result.variance / 1024).all()
    assert (np.diff(result.variance) < 0).all()


def test_a_costly_simulator_runs_as_seldom_as_it_can():
    def rollouts(**settings):
        env = Hiding(ROWS)
        result = analyze(env, MLP(4, 2, [5]), value=critic, **SMALL | settings)
        return env.resets, result

    count, result = rollouts()
    assert count == 1
    assert "second rollout" in of(result, "estimator_note", "total_propagation").item()
    assert rollouts(estimators=["total_propagation"])[0] == 2
    assert rollouts(estimators=["trajectory_clip(1)", "gae(0.9)", "hybrid"])[0] == 1
    for name in ("decay(0.7)", "truncate(3)", "detach_observation"):
        torch.manual_seed(0)
        count, alone = rollouts(estimators=[name])
        torch.manual_seed(0)
        more, both = rollouts(estimators=[name, "pathwise"])
        assert (count, more) == (1, 2)
        np.testing.assert_allclose(alone.gradient[0], both.gradient[0])


@pytest.mark.parametrize(
    ("text", "label"),
    [
        (" Decay( .80 ) ", "decay(0.8)"),
        ("decay:0.8", "decay(0.8)"),
        ("decay 1", "decay(1)"),
        ("truncate(8.0)", "truncate(8)"),
        ("state-clip(1e3)", "state_clip(1000)"),
        ("trajectory_clip=0.00003", "trajectory_clip(3e-05)"),
        ("detach observation()", "detach_observation"),
        ("GAE(-0)", "gae(0)"),
    ],
)
def test_a_remedy_has_one_label(text, label):
    settings = Settings(estimators=[text], direction=text)
    assert settings.estimators == (settings.direction,) == (label,)
    assert TrainSettings(estimator=text).estimator == Settings(direction=label).direction == label


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["decay"], r"a rate above 0 and at most 1, as in decay\(0.8\)"),
        (["decay(1.5)"], "a rate above 0"),
        (["decay(0", "8)"], r"as in decay\(0.8\); found 'decay\(0'"),
        (["truncate(2.5)"], "whole number"),
        (["truncate(inf)"], "whole number"),
        (["state_clip(nan)"], "positive norm"),
        (["detach_observation(2)"], "takes no argument"),
        (["decai(0.8)"], r"did you mean 'decay\(0.8\)'"),
        (["gae(0.5)", "gae(.50)"], "may stand once"),
    ],
)
def test_a_bad_remedy_says_what_it_needs(texts, message):
    with pytest.raises(ValueError, match=message):
        Settings(estimators=texts)


def test_names_are_read_without_torch():
    code = "from gradsweep.tasks.spec.settings import *; Settings(direction='decay(.5)'); "
    code += "import sys; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_remedy_gives_the_direction_and_trains():
    policy, settings = perceptron(), {"horizon": 4, "trajectories": 32}
    listed = analyze(Springs(), policy, estimators="decay(0.5)", curvature=[], **settings)
    result = analyze(Springs(), policy, direction="decay(.5)", curvature="pathwise", **settings)
    np.testing.assert_allclose(result.direction, listed.gradient[0] / listed.gradient_norm[0])
    assert result.best_remedy == ""
    optimizer = torch.optim.Adam(policy.parameters(), 0.05)
    settings |= {"curvature": [], "check": False, "optimizer": optimizer}
    history = gradsweep.train(Springs(), policy, iterations=8, estimator="Decay(.5)", **settings)
    assert history.loss[-1] < history.loss[0]


def test_the_ladder_finds_a_remedy_for_stiff_contact_that_can_be_pasted():
    torch.manual_seed(1)
    env, policy = Hopper(3e4), MLP(3, 1, [16])
    settings = {"horizon": 48, "trajectories": 512, "block": 512, "curvature": []}
    result = analyze(env, policy, remedies=True, **settings)
    best = result.best_remedy.item()
    kinds = {name.partition("(")[0] for name in result.estimator.values}
    assert kinds > {"decay", "truncate", "state_clip", "trajectory_clip", "gae", "hybrid"}
    assert np.isfinite(result.mse_low).all()
    assert of(result, "true_cosine", best) > 0.85 > of(result, "true_cosine", "pathwise")
    pasted = analyze(env, policy, estimators=best, **settings)
    np.testing.assert_allclose(pasted.gradient[0], of(result, "gradient", best), rtol=1e-9)


def test_the_ladder_follows_the_scale_of_the_loss():
    def norms(scale):
        settings = {"horizon": 4, "trajectories": 32, "curvature": [], "reward_scale": scale}
        torch.manual_seed(0)
        names = analyze(Springs(), perceptron(), remedies=True, **settings).estimator.values
        return np.array([float(x[:-1].partition("(")[2]) for x in names if "clip" in x])

    np.testing.assert_allclose(norms(1e-4), 1e-4 * norms(1))


def test_workers_agree_on_the_ladder_whichever_blocks_they_get():
    policy = perceptron().double()
    settings = Settings(horizon=4, trajectories=34, block=16, remedies=True, check=False)
    together = plan_analysis(Springs(), policy, settings)
    apart = [plan_analysis(Springs(), policy, settings).rollout(range(k, k + 1)) for k in range(3)]
    first, second = (
        together.estimate(reduce(merge, blocks), (), None)
        for blocks in ([together.rollout(range(3))], apart)
    )
    assert first.result.labels == second.result.labels
    assert first.usage == second.usage
    np.testing.assert_array_equal(first.result.values["gradient"], second.result.values["gradient"])


def test_without_derivatives_the_ladder_has_only_gae():
    env = Springs()
    env.differentiable = False
    result = analyze(env, perceptron(), horizon=4, remedies=True, curvature=[])
    assert [*result.estimator.values] == ["score", "pathwise", "gae(0.95)", "gae(0.8)", "gae(0.5)"]
    assert result.best_remedy == ""


def test_true_cosine_is_within_its_error_of_the_exact_one():
    torch.manual_seed(0)
    env, policy = LQR(), Linear(4, 2).double()
    exact = env.exact_gradient(policy, horizon=6, sigma=0.3).numpy()
    settings = {"horizon": 6, "trajectories": 256, "curvature": [], "check": False}
    analyzer = gradsweep.prepare(env, policy, estimators=["score", "decay(0.3)"], **settings)
    errors = []
    for result in (analyzer(seed=seed) for seed in range(30)):
        cosine = result.gradient.values @ exact / result.gradient_norm / np.linalg.norm(exact)
        errors.append((result.true_cosine - cosine) / result.true_cosine_se)
    sizes = np.abs(errors)
    assert (np.mean(sizes > 3, 0) <= 0.1).all()
    assert (np.nanmedian(sizes, 0) > 0.1).all()


def test_true_cosine_is_unknown_where_the_batch_shows_no_gradient():
    result = bandit(lambda a: 0 * a, 0.0, remedies=True, curvature=[])
    assert np.isnan(result.true_cosine).all()
    assert result.best_remedy == "pathwise"


def test_the_bias_of_a_clipped_gradient_is_measured_against_the_reference():
    torch.manual_seed(1)
    settings = {"horizon": 48, "trajectories": 2048, "curvature": [], "clip": 10}
    result = analyze(Hopper(3e4), MLP(3, 1, [16]), **settings)
    row, truth = result.sel(estimator="pathwise"), of(result, "gradient", "score_cv")
    gap = np.square(row.clipped_gradient - truth).sum()
    assert row.clip_bias_squared > 2 * row.clip_bias_squared_se > 0
    assert abs(row.clip_bias_squared - gap) < row.clip_bias_squared_se
