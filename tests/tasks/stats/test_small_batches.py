"""What holds with 32 to 64 trajectories. `benchmarks.trust.calibration` measures it more widely."""

import numpy as np
import pytest
import torch
from numerics import analyze, bandit, of
from scipy.stats import norm

import gradsweep
from gradsweep.pipeline.analysis.sentences import answers

pytestmark = pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning")
NAMES = ["score", "pathwise", "score_cv", "hybrid"]
USUAL = {"estimators": NAMES, "curvature": []}


class Bowl:
    """One step, from a random state. The loss is half the squared distance of the action from 1."""

    def __init__(self, size):
        self.action_size = size

    def init(self, n, generator):
        return torch.randn(n, self.action_size, generator=generator)

    def observe(self, state):
        return state

    def transition(self, state, action):
        return state, -(action - 1).square().sum(1) / 2, state[:, 0] > 99


class Ledge(Bowl):
    """It earns about 1 a step. At a limit of 0.83, 2% fall within 4 steps."""

    def __init__(self, limit=0.83):
        self.action_size, self.limit = 1, limit

    def transition(self, state, action):
        return state, 1 + 0.01 * action[:, 0], action[:, 0].abs() > self.limit


def at_zero(size):
    policy = torch.nn.Linear(size, size).double()
    torch.nn.init.zeros_(policy.weight), torch.nn.init.zeros_(policy.bias)
    return policy


def update(window, env, n=32, steps=1, ends=True, estimator="hybrid", scaled=lambda x: x):
    state, over = env.init(n, torch.default_generator).double(), torch.zeros(n, dtype=torch.bool)
    for _ in range(steps):
        state, reward, done = env.transition(state, window.sample(state))
        reward, over = scaled(reward) * ~over, over | done
        window.record(reward, over if ends else None)
    return window.backward(estimator)


def test_on_a_smooth_problem_hybrid_pays_nothing_for_doubting_pathwise():
    size = 8
    torch.manual_seed(0)
    window = gradsweep.Window(at_zero(size), pool=1, curvature=[])
    results = [update(window, Bowl(size)) for _ in range(30)]
    truth = np.r_[np.zeros(size**2), -np.ones(size)]
    errors = sum(np.square(x.gradient - truth).sum("parameter") for x in results) / 30
    assert errors.sel(estimator="hybrid") < 1.2 * errors.sel(estimator="pathwise")
    assert {x.recommended.item() for x in results} <= {"pathwise", "hybrid"}
    reported = np.array([of(x, "mse", "pathwise") for x in results])
    assert np.mean(reported > 5 * errors.sel(estimator="pathwise").item()) <= 0.1


def test_wide_starts_are_not_taken_for_a_jump():
    class Scattered(Bowl):
        def transition(self, state, action):
            _, reward, done = super().transition(state, action)
            return state, reward + 30 * (5 * state).sin().sum(1), done

    torch.manual_seed(0)
    window = gradsweep.Window(at_zero(1), pool=1, curvature=[])
    results = [update(window, Scattered(1)) for _ in range(30)]
    errors = sum(np.square(x.gradient - [0, -1]).sum("parameter") for x in results)
    assert errors.sel(estimator="score") > 1000 * errors.sel(estimator="pathwise")
    assert errors.sel(estimator="hybrid") < 1.2 * errors.sel(estimator="pathwise")


def test_the_interval_of_a_skewed_variance_holds():
    settings = {"sigma": 1, "trajectories": 32, "baseline": "none", "curvature": []}
    results = [bandit(torch.square, 0.0, seed=k, estimators="score", **settings) for k in range(40)]
    low, high = np.array([[x.variance_low.item(), x.variance_high.item()] for x in results]).T
    known = np.isfinite(high)
    assert known.mean() > 0.2
    assert (low < 15).mean() > 0.9  # The gradient is a³, for a standard normal a.
    assert (high[known] > 15).mean() > 0.85


def test_a_variance_that_a_few_carry_has_only_a_lower_bound():
    result = bandit(lambda a: (300 * a).sin() / (a.square() + 1e-3), 0.0, trajectories=64, **USUAL)
    unknown = ["variance_se", "variance_high", "mse", "mse_high", "snr", "noise_scale"]
    assert np.isnan([of(result, name, "pathwise") for name in unknown]).all()
    assert of(result, "mse_low", "pathwise") > of(result, "mse", "score")
    assert "a few trajectories carry" in of(result, "error_note", "pathwise").item()
    assert "the pathwise variance" in result.warnings.item()


@pytest.mark.parametrize("way", ["analyze", "window"])
def test_rare_falls_leave_no_number_that_they_could_change(way):
    torch.manual_seed(0)
    crossings = set()
    for seed in range(8):
        if way == "analyze":
            result = analyze(Ledge(), at_zero(1), horizon=4, trajectories=32, seed=seed, check=True)
        else:
            result = update(gradsweep.Window(at_zero(1)), Ledge(), steps=4)
        unknown = [*result.mse, *result.true_cosine, *result.noise_scale]
        assert np.isnan([*unknown, result.curvature, result.slope]).all()
        assert of(result, "error_note", "score").item() in result.verdict.item()
        assert "at most" not in result.verdict.item()
        crossings.add(bool(result.jump_crossings > 0))
    assert crossings == {False, True}


def test_a_loop_that_reports_no_ends_fears_no_falls():
    result = update(gradsweep.Window(at_zero(1)), Ledge(np.inf), steps=4, ends=False)
    assert np.isfinite([of(result, "mse", "score"), result.loss_se]).all()


class Pit(Ledge):
    """As the ledge, but the episode goes on, and so a window is told of no jump."""

    def transition(self, state, action):
        state, reward, fell = super().transition(state, action)
        return state, reward - 2.0 * fell, fell & False


@pytest.mark.parametrize("way", ["unchecked", "window"])
def test_intervals_allow_for_a_jump_that_no_row_met_in_code_that_was_not_read(way):
    env, settings = Ledge() if way == "unchecked" else Pit(), {"horizon": 4} | USUAL
    large = analyze(env, at_zero(1), trajectories=2**13, block=2**13, **settings)
    torch.manual_seed(0)
    if way == "unchecked":
        results = [analyze(env, at_zero(1), trajectories=32, seed=k, **settings) for k in range(6)]
    else:
        window = gradsweep.Window(at_zero(1), pool=1, curvature=[])
        results = [update(window, env, steps=4, ends=False) for _ in range(6)]
    calm = [x for x in results if x.loss_std < 0.02]
    assert calm
    truth = of(large, "variance", "score")
    for result in calm:
        assert 100 * of(result, "variance", "score") < truth < of(result, "variance_high", "score")
        assert truth / 32 < of(result, "mse_high", "score")
        assert np.isnan(result.noise_scale).all()
        assert abs(result.loss - large.loss) < 1.96 * result.loss_se


def test_a_calm_batch_of_a_run_allows_for_the_jump_that_the_others_met():
    env, policy = Pit(), at_zero(1)
    large = analyze(env, policy, horizon=4, trajectories=2**13, block=2**13, **USUAL)
    truth, variance = large.loss, of(large, "variance", "score")
    torch.manual_seed(0)
    window = gradsweep.Window(policy, curvature=[])
    settled = [update(window, env, steps=4, ends=False) for _ in range(20)][10:]
    calm = [x for x in settled if x.loss_std < 0.02]
    assert calm
    for result in calm:
        assert 5 * result.loss_std / 32**0.5 < abs(result.loss - truth) < 1.96 * result.loss_se
        assert 100 * of(result, "variance", "score") < variance
    assert np.nanmin([of(x, "variance_high", "score") for x in calm]) > variance


def test_a_window_states_no_bound_until_it_has_rows_enough_to_meet_a_rare_jump():
    torch.manual_seed(0)
    window = gradsweep.Window(at_zero(1), curvature=[])
    results = [update(window, Toll(1, fine=0.0), ends=False) for _ in range(4)]
    assert ["at most" in x.verdict.item() for x in results] == [False] * 3 + [True]
    assert np.isnan(results[2].noise_scale).all()
    assert "all 96 trajectories missed" in of(results[2], "error_note", "pathwise").item()
    # The gradient is the action less 1, so its variance is 0.3² and its mean -1.
    assert of(results[3], "noise_scale", "pathwise") == pytest.approx(0.09, rel=0.3)


def test_an_unseen_fall_counts_for_the_gradient_that_it_would_take_away():
    class Slope(Ledge):
        """Its pathwise gradient is -1 for each step that it lasts."""

        def init(self, n, generator):
            return torch.zeros(n, 1)

        def transition(self, state, action):
            return state, action[:, 0], action[:, 0] > 0.65

    chances = norm.cdf(0.65, scale=0.3) ** np.arange(4)  # Of lasting over 0, 1, 2 and 3 steps.
    truth = chances @ (2 * np.arange(4) + 1) - chances.sum() ** 2
    torch.manual_seed(0)
    window = gradsweep.Window(at_zero(1), pool=1, curvature=[])
    results = [update(window, Slope(), steps=4) for _ in range(12)]
    calm = [x for x in results if x.jump == ""]
    assert calm
    for result in calm:
        assert (
            5 * of(result, "variance", "pathwise") < truth < of(result, "variance_high", "pathwise")
        )


class Toll(Bowl):
    """A fine for a rare action. `score_cv` explains all the rest of the loss."""

    def __init__(self, size, fine=0.25):
        self.action_size, self.fine = size, fine

    def init(self, n, generator):
        return torch.zeros(n, 1)

    def transition(self, state, action):
        state, reward, done = super().transition(state, action)
        return state, reward - self.fine * (action[:, 0] > 0.55), done


def test_an_unseen_jump_counts_in_full_for_what_a_control_variate_leaves():
    env, policy = Toll(1), at_zero(1)
    large = analyze(env, policy, horizon=1, trajectories=2**13, block=2**13, **USUAL)
    torch.manual_seed(0)
    window = gradsweep.Window(policy, pool=1, curvature=[])
    results = [update(window, env) for _ in range(12)]
    truth = of(large, "variance", "score_cv")
    calm = [x for x in results if of(x, "variance", "score_cv") < truth / 1000]
    assert calm
    highs = np.array([of(x, "variance_high", "score_cv") for x in calm])
    assert truth < np.nanmin(highs) < 20 * truth
    assert np.nanmin([of(x, "mse_high", "hybrid") for x in calm]) > truth / 32


class Trapdoor(Bowl):
    """A fine of 20 times the usual loss, for a rare action. It turns the gradient round."""

    def transition(self, state, action):
        loss = 0.1 * (action[:, 0] - 1).square() + 2.0 * (action[:, 0] > 0.56)
        return state, -loss, state[:, 0] > 99


def test_outliers_that_no_slope_explains_warn_of_a_jump_larger_than_the_loss():
    pathwise, bias = -0.2, 2 * norm.pdf(0.56, scale=0.3)
    assert pathwise + bias > 0
    torch.manual_seed(0)
    window = gradsweep.Window(at_zero(1), pool=1, curvature=[])
    results = [update(window, Trapdoor(1), ends=False) for _ in range(16)]
    fined = [x for x in results if x.loss_std > 0.2]
    assert len(fined) > 5
    for result in results:
        assert (result.outlier_weight > 0) == (result.loss_std > 0.2)
    for result in fined:
        assert result.recommended != "pathwise"
        assert result.bias_pvalue < 0.01 or "as if after a jump" in result.verdict.item()
        assert of(result, "mse_high", "pathwise") > bias**2
        assert np.isnan(result.noise_scale).all()
        assert not of(result, "true_cosine_se", "pathwise") < 1


def test_a_steep_tail_of_a_smooth_loss_has_no_outliers():
    torch.manual_seed(0)
    window = gradsweep.Window(at_zero(1), pool=1, curvature=[])
    steep = {"ends": False, "scaled": lambda reward: -(-4 * reward).exp()}
    results = [update(window, Bowl(1), **steep) for _ in range(12)]
    assert max(x.loss_std / x.loss for x in results) > 2
    assert not any(x.outlier_weight for x in results)


def test_hybrid_is_near_score_where_a_few_falls_in_each_batch_pull_one_way():
    class Brink(Ledge):
        def transition(self, state, action):
            return 0 * state, 1 + 0.01 * action[:, 0], action[:, 0] > 0.36

    prepared = gradsweep.prepare(Brink(), at_zero(1), horizon=2, trajectories=32, **USUAL)
    # A fall at the first step loses the second step's reward of 1.
    truth = [0, norm.pdf(0.36, scale=0.3) - 0.01 * (1 + norm.cdf(0.36, scale=0.3))]
    errors = np.square([prepared(seed=k).gradient - truth for k in range(40)]).sum(2).mean(0)
    assert errors[3] < 1.75 * errors[:2].min()  # The bias is at its worst, 2.5 times the noise.


def test_pooled_updates_bound_the_error_of_rare_falls():
    torch.manual_seed(0)
    window = gradsweep.Window(at_zero(1), curvature=[])
    result = [update(window, Ledge(), steps=4) for _ in range(22)][-1]
    large = analyze(
        Ledge(),
        at_zero(1),
        horizon=4,
        trajectories=2**13,
        block=2**13,
        curvature=[],
        estimators="score",
    )
    truth = of(large, "variance", "score") / 32
    assert of(result, "mse_low", "score") < truth < of(result, "mse_high", "score") < 10 * truth
    assert (result.pooled_updates, result.recommended_before) == (20, "")
    assert "cannot see a jump at the end of an episode" in result.verdict.item()
    # The last batch may have no fall, and by itself would rule out the slightest bias.
    assert "Even a bias as large as the gradient" in answers(result)["Is pathwise biased?"][-1]


class Rippled(Bowl):
    def transition(self, state, action):
        state, reward, done = super().transition(state, action)
        return state, reward + 0.1 * (1e3 * action[:, 0]).sin(), done


def test_the_answer_follows_a_change_and_a_log_gives_the_same(tmp_path):
    def run(pool):
        torch.manual_seed(0)
        window = gradsweep.Window(at_zero(2), pool=pool, curvature=[], estimators=NAMES[:2])
        with gradsweep.Log(tmp_path / f"{pool}.zarr") as log:
            for env in [Bowl(2)] * 8 + [Rippled(2)] * 8:
                log.append(update(window, env, estimator="score"))
        return gradsweep.open_results(tmp_path / f"{pool}.zarr")

    pooled, alone = run(20), run(1)
    assert set(pooled.recommended.values[2:8]) == {"pathwise"}
    assert "pathwise" not in pooled.recommended.values[8:]
    last = pooled.isel(iteration=-1).compute()
    assert last.recommended_before == "pathwise"
    assert 8 <= last.pooled_updates <= 10
    assert (alone.pooled_updates == 1).all()
    for log in pooled, alone:
        said = answers(log)
        use, change, reason = said["Which estimator should I use?"]
        assert use == f"Use {last.recommended.item()}."
        assert change.endswith("the answer was pathwise.")
        assert f"pooled over {last.pooled_updates.item():.0f} updates" in reason
        assert "95% interval" in said["How many trajectories do I need?"][0]


def test_a_bias_that_no_one_window_shows_is_found_by_many():
    class Stepped(Bowl):
        def transition(self, state, action):
            state, reward, done = super().transition(state, action)
            return state, reward - 0.3 * (action[:, 0] > 0), done

    torch.manual_seed(0)
    window = gradsweep.Window(at_zero(1), curvature=[])
    result = [update(window, Stepped(1)) for _ in range(20)][-1]
    bias = (0.3 * norm.pdf(0, scale=0.3)) ** 2
    assert "pathwise is biased" in result.verdict.item()
    assert of(result, "mse_low", "pathwise") < bias + 1.18 / 32 < of(result, "mse_high", "pathwise")
    assert result.recommended in ("hybrid", "score_cv")


def test_rows_that_share_a_statistic_leave_only_the_mean_of_pathwise():
    def scaled(reward):
        return reward / reward.std()

    torch.manual_seed(0)
    result = update(gradsweep.Window(at_zero(2)), Bowl(2), scaled=scaled)
    assert result.verdict.item().startswith("the leakage check failed")
    assert result.recommended == "inconclusive"
    np.testing.assert_array_equal(*(of(result, "gradient", x) for x in ("hybrid", "pathwise")))
    assert np.isnan([*result.variance, *of(result, "gradient", "score")]).all()
    with pytest.raises(ValueError, match="another row's actions"):
        update(gradsweep.Window(at_zero(2)), Bowl(2), estimator="score", scaled=scaled)


def test_a_windows_curvature_is_not_inflated_by_the_rows_that_chose_the_direction():
    class Level(Bowl):
        """The true gradient is 0, and the curvature is 1 in every direction."""

        def transition(self, state, action):
            return state, -action.square().sum(1) / 2, state[:, 0] > 99

    torch.manual_seed(0)
    window = gradsweep.Window(at_zero(12), pool=1)
    results = [update(window, Level(12), estimator="pathwise") for _ in range(12)]
    assert np.mean([x.curvature for x in results]) == pytest.approx(1, abs=0.08)
    assert abs(np.mean([x.slope for x in results])) < 0.05


def test_no_remedy_is_advised_where_pathwise_is_as_good():
    result = analyze(Bowl(2), at_zero(2), horizon=4, trajectories=64, remedies=True, curvature=[])
    assert result.best_remedy == "pathwise"
