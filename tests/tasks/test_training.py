import io

import numpy as np
import pytest
import torch

import gradsweep
from gradsweep.tasks.api.training import Training, iteration_seed
from gradsweep.tasks.environments import LQR, Pivot
from gradsweep.tasks.environments.balance import Balance
from gradsweep.tasks.optimizers import find_optimizer
from gradsweep.tasks.policies import CategoricalMLP, Linear, OpenLoop
from gradsweep.tasks.spec.errors import GradsweepWarning
from gradsweep.tasks.spec.settings import Settings
from gradsweep.tasks.spec.train_settings import TrainSettings

SMALL = {"horizon": 4, "trajectories": 16, "estimators": ["pathwise"], "check": False}
TORCH_OPTIMIZERS = [
    name
    for name in torch.optim.__all__
    if isinstance(getattr(torch.optim, name), type) and name != "Optimizer"
]


def seeded(factory=Linear, *arguments):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return factory(*arguments or (4, 2)).double()


def flat(policy):
    return torch.nn.utils.parameters_to_vector(policy.parameters()).detach().numpy().copy()


@pytest.mark.parametrize("clip", [None, 1.0])
def test_an_iteration_is_an_analysis_on_fresh_noise_and_one_step(clip):
    policy, twin, settings = seeded(), seeded(), SMALL | {"seed": 3, "clip": clip}
    sgd = {"name": "sgd", "lr": 0.01}
    history = gradsweep.train(LQR(), policy, iterations=2, optimizer=sgd, **settings)
    for i in range(2):
        result = gradsweep.analyze(LQR(), twin, **settings | {"seed": iteration_seed(3, i)})
        step = 0.01 * result["clipped_gradient" if clip else "gradient"].values[0]
        assert history.loss[i] == pytest.approx(result.loss.item(), rel=1e-12)
        assert history.update_norm[i] == pytest.approx(np.linalg.norm(step))
        torch.nn.utils.vector_to_parameters(torch.tensor(flat(twin) - step), twin.parameters())
    np.testing.assert_allclose(flat(policy), flat(twin), rtol=1e-12)
    assert all(p.grad is None for p in policy.parameters())
    assert len({iteration_seed(seed, i) for seed in range(9) for i in range(9)}) == 81


def test_curvature_is_measured_on_schedule_and_its_rollouts_are_counted():
    history = gradsweep.train(LQR(), seeded(), iterations=4, curvature_every=3, **SMALL)
    assert history.curvature.notnull().values.tolist() == [True, False, False, True]
    assert history.curvature_method.values.tolist() == ["pathwise", "", "", "pathwise"]
    assert history.simulator_steps[1] == 4 * 16 < history.simulator_steps[0]


@pytest.mark.parametrize(
    "altered", [{}, {"clip": 1.0}, {"transform": lambda gradient: 100 * gradient.sign()}]
)
def test_curvature_sgd_gets_the_curvature_along_the_way_it_steps(altered):
    policy = seeded()
    start, optimizer = flat(policy), gradsweep.CurvatureSGD(policy.parameters(), radius=1e3)
    history = gradsweep.train(LQR(), policy, iterations=1, optimizer=optimizer, **SMALL, **altered)
    first, prefix = history.isel(iteration=0, estimator=0), "clipped_" * ("clip" in altered)
    gradient, unit = first[f"{prefix}gradient"].values, first.direction.values
    share = 1 / (1 + first[f"{prefix}variance"].item() / 16 / (gradient @ gradient))
    expected = share * (gradient @ unit) / first.curvature.item() * unit
    np.testing.assert_allclose(start - flat(policy), expected)
    exact = LQR().exact_curvature(seeded(), unit, horizon=4, sigma=0.3)
    assert abs(first.curvature - exact) < 4 * first.curvature_se


class NoisyAverage:
    """A transform with state that also draws random numbers."""

    def __init__(self, decay):
        self.decay, self.average = decay, torch.zeros(10, dtype=torch.float64)

    def __call__(self, gradient):
        self.average = self.decay * self.average + gradient + 0.1 * torch.randn_like(gradient)
        return self.average

    def state_dict(self):
        return {"average": self.average}

    def load_state_dict(self, state):
        self.average = state["average"]


def training(optimizer, env=None, **train):
    factories = {"mine.py:average": NoisyAverage, "mine.py:adam": torch.optim.Adam}
    train = TrainSettings(iterations=3, optimizer=optimizer, curvature_every=2, **train)
    return Training(env or LQR(), seeded(), Settings(**SMALL), train, load=factories.__getitem__)


AVERAGE = {"name": "mine.py:average", "decay": 0.5}


@pytest.mark.parametrize("optimizer", ["auto_adam", "curvature_sgd", "mine.py:adam", "lbfgs"])
def test_a_resumed_run_has_the_same_bits(optimizer):
    whole, random_state = training(optimizer, transform=AVERAGE), torch.get_rng_state()
    saved = whole.state()
    while not whole.finished:
        resumed = training(optimizer, transform=AVERAGE)
        resumed.restore(saved)
        assert resumed.step().values["loss"] == whole.step().values["loss"]
        saved = resumed.state()
    state = torch.load(io.BytesIO(saved), weights_only=True)
    torch.testing.assert_close(state["policy"], whole.policy.state_dict(), rtol=0, atol=0)
    assert state["iteration"] == 3
    assert torch.equal(torch.get_rng_state(), random_state)


def test_an_analysis_that_fails_changes_nothing():
    class Fails(LQR):
        def transition(self, state, action):
            if run.transform.average.any():  # Only in the second pass, for the curvature.
                raise MemoryError
            return super().transition(state, action)

    run = training("curvature_sgd", Fails(), transform=AVERAGE)
    with pytest.raises(MemoryError):
        run.step()
    assert (run.iteration, run.transform.average.any()) == (0, False)
    np.testing.assert_array_equal(flat(run.policy), flat(seeded()))


@pytest.mark.parametrize("name", TORCH_OPTIMIZERS)
def test_every_torch_optimizer_steps_downhill(name):
    run = training(f"torch.optim.{name}")
    run.settings = run.settings.model_copy(update={"curvature": ()})
    start, gradient = flat(run.policy), run.step().values["gradient"][0]
    moved = flat(run.policy) - start
    assert moved @ gradient < 0
    assert moved.all()


def test_names_find_the_right_rule_or_say_what_to_write():
    assert find_optimizer("RMSProp") is find_optimizer("rmsprop") is gradsweep.RMSProp
    assert find_optimizer("CurvatureSGD") is gradsweep.CurvatureSGD
    assert find_optimizer("ADAMW") is torch.optim.AdamW
    with pytest.raises(ValueError, match="'RMSprop' is ambiguous"):
        find_optimizer("RMSprop")
    with pytest.raises(ValueError, match="did you mean 'adam'"):
        find_optimizer("adan")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"transform": torch.sum}, r"must return a tensor \[10\], found \[\]"),
        ({"transform": lambda gradient: gradient / 0}, "NaN or infinite"),
        ({"direction": "score", "optimizer": "curvature_sgd"}, "leave `direction` out"),
        ({"estimator": "ddcg"}, "ddcg has no finite gradient at iteration 0 .*open-loop"),
        ({"optimizer": {"lr": 1}}, "needs a `name`"),
        ({"optimizer": {"name": "lbfgs", "max_iter": 5}}, "max_iter=1"),
        ({"optimizer": torch.optim.SGD(seeded().parameters())}, "none of the policy's"),
    ],
)
def test_what_cannot_work_is_named(keywords, message):
    with pytest.raises(ValueError, match=message):
        gradsweep.train(LQR(), seeded(), iterations=1, **SMALL, **keywords)


def test_a_run_that_diverges_keeps_its_history():
    with pytest.warns(GradsweepWarning) as caught:
        history = gradsweep.train(LQR(), seeded(), optimizer={"name": "sgd", "lr": 1e9}, **SMALL)
    assert "diverged" in str(caught[0].message)
    assert 0 < history.sizes["iteration"] < 10


@pytest.mark.parametrize("optimizer", ["auto_adam", "curvature_sgd"])
def test_it_nears_the_optimum_of_lqr_with_no_learning_rate(optimizer):
    env, policy, best, problem = LQR(), seeded(), seeded(), {"horizon": 16, "sigma": 0.3}
    start = env.exact_loss(policy, **problem)
    search = torch.optim.LBFGS(best.parameters(), max_iter=50, line_search_fn="strong_wolfe")

    def exact():
        gradient = torch.as_tensor(env.exact_gradient(best, **problem))
        best.weight.grad, best.bias.grad = gradient[:8].view(2, 4), gradient[8:]
        return torch.tensor(env.exact_loss(best, **problem), dtype=torch.float64)

    search.step(exact)
    gradsweep.train(env, policy, iterations=30, optimizer=optimizer, **SMALL | problem)
    assert start - env.exact_loss(policy, **problem) > 0.97 * (start - exact())


@pytest.mark.filterwarnings("ignore:.*a few trajectories carry")
def test_curvature_sgd_stops_short_of_the_cliff_of_pivot():
    policy = OpenLoop(1, 1, 0.1)
    gradsweep.train(
        Pivot(),
        policy,
        iterations=60,
        optimizer="curvature_sgd",
        estimator="score",
        horizon=1,
        sigma=0.02,
        trajectories=256,
        estimators="score",
    )
    assert policy.actions.item() == pytest.approx(0.74, abs=0.02)


def test_reinforce_with_rmsprop_learns_to_balance():
    policy = seeded(CategoricalMLP, 4, 2, [16])
    history = gradsweep.train(
        Balance(),
        policy,
        iterations=25,
        optimizer={"name": "rmsprop", "lr": 0.02},
        horizon=60,
        trajectories=32,
        curvature=[],
    )
    assert -history.loss[0] < 30
    assert -history.loss[-1] > 54
