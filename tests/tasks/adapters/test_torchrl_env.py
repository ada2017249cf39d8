import pytest
import torch
from simulators import RAW, assert_matches_loops

import gradsweep
from gradsweep.policies import MLP, CategoricalMLP
from gradsweep.tasks.environments import action_size, observation_size

pytest.importorskip("torchrl")
from tensordict import TensorDict
from torchrl.data import Binary, Categorical, Composite, OneHot, Unbounded
from torchrl.envs import EnvBase, PendulumEnv, StepCounter, TransformedEnv
from torchrl_pendulum import RecordedPendulum, pendulum_loops

pytestmark = pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning")


def test_the_pendulum_runs_as_it_is_and_equals_the_loop():
    torch.manual_seed(0)
    env = RecordedPendulum()
    assert (observation_size(env), action_size(env)) == ({"th": 1, "thdot": 1}, 1)
    policy = MLP(2, 1, [5]).double()
    result = gradsweep.analyze(env, policy, horizon=6, trajectories=8, curvature=[], **RAW)
    assert_matches_loops(result, pendulum_loops(policy, env.seen[-6:]), tolerance=1e-5)
    assert result.checks == ""


def test_a_time_out_adds_the_value_of_the_last_observation():
    def value(observation):
        return -observation["thdot"].square()

    torch.manual_seed(0)
    base, policy = RecordedPendulum(), MLP(2, 1, [5]).double()
    env = TransformedEnv(base, StepCounter(3))
    settings = {"horizon": 5, "trajectories": 4, "curvature": [], "check": False}
    result = gradsweep.analyze(env, policy, value=value, **settings, **RAW)
    loops = pendulum_loops(policy, base.seen[:5], limit=3, value=value)
    assert_matches_loops(result, loops, tolerance=1e-5)


def test_keys_choose_what_the_policy_sees():
    assert observation_size(gradsweep.TorchRLEnv(PendulumEnv(), 4, keys="thdot")) == 1
    both = gradsweep.TorchRLEnv(PendulumEnv(), 4, keys=["th", ["params", "g"]])
    assert observation_size(both) == {"th": 1, "params_g": 1}
    with pytest.raises(ValueError, match=r"among the observations.*'angle'"):
        gradsweep.TorchRLEnv(PendulumEnv(), keys=["angle"])


class Bandit(EnvBase):
    """Arm k pays k, and the best arm is masked."""

    def __init__(self, spec, batch=(64,)):
        super().__init__(batch_size=batch)
        self.observation_spec = Composite(
            x=Unbounded((*batch, 1)), action_mask=Binary(3, (*batch, 3)), shape=batch
        )
        self.action_spec = OneHot(3, (*batch, 3)) if spec is OneHot else Categorical(3, batch)
        self.reward_spec = Unbounded((*batch, 1))

    def _reset(self, data):
        mask = torch.tensor([1, 1, 0], dtype=torch.int8).repeat(64, 1)
        return TensorDict({"x": torch.zeros(64, 1), "action_mask": mask}, [64])

    def _step(self, data):
        arm = data["action"] if data["action"].ndim == 1 else data["action"].int().argmax(-1)
        done = torch.ones(64, 1, dtype=torch.bool)
        return self._reset(None).update({"reward": arm[:, None].float(), "done": done})

    def _set_seed(self, seed):
        pass


@pytest.mark.parametrize("spec", [Categorical, OneHot])
def test_masked_discrete_actions_get_the_score_gradient(spec):
    env = Bandit(spec)
    policy = CategoricalMLP(observation_size(env), action_size(env), hidden=[])
    torch.nn.init.zeros_(policy.layers[0].bias)
    result = gradsweep.analyze(env, policy, horizon=2, trajectories=512, curvature=[])
    bias_gradient = result.gradient.sel(estimator="score").values[3:]
    assert bias_gradient == pytest.approx([0.25, -0.25, 0], abs=0.02)


def test_a_single_locked_environment_is_refused_with_a_way_out():
    with pytest.raises(ValueError, match="SerialEnv"):
        gradsweep.TorchRLEnv(Bandit(Categorical, batch=()))


@pytest.mark.parametrize(("clip_actions", "seen"), [(True, [2, -2, 1]), (False, [5, -3, 1])])
def test_actions_are_clamped_to_a_bounded_spec(clip_actions, seen):
    env = gradsweep.TorchRLEnv(base := RecordedPendulum(), 3, clip_actions=clip_actions)
    env.reset()
    env.step(torch.tensor([[5.0], [-3.0], [1.0]]))
    assert base.seen[0]["action"].flatten().tolist() == seen
