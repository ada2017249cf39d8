"""TorchRL's batched environments pass unknown attributes on to their members."""

import pytest
import torch

import gradsweep
from gradsweep.policies import MLP
from gradsweep.tasks.environments import action_size, observation_size

pytest.importorskip("torchrl")
from torchrl.data import Composite, Unbounded
from torchrl.envs import EnvBase, ParallelEnv, SerialEnv, StepCounter, TransformedEnv

pytestmark = pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning")


class Target(EnvBase):
    """The cost is (a - 1)², for each of `agents`."""

    def __init__(self, agents=1, batch_size=()):
        super().__init__(batch_size=batch_size)
        self.observation_spec = Composite(x=Unbounded((*batch_size, 1)), shape=batch_size)
        self.action_spec = Unbounded((*batch_size, agents))
        self.reward_spec = Unbounded((*batch_size, agents))

    def _set_seed(self, seed):
        pass

    def _reset(self, data):
        return self.observation_spec.zero().update(self.full_done_spec.zero())

    def _step(self, data):
        return self._reset(None).set("reward", -(data["action"] - 1).square())


@pytest.mark.parametrize(
    "build",
    [
        lambda: SerialEnv(2, Target),
        lambda: TransformedEnv(SerialEnv(2, Target), StepCounter()),
        lambda: ParallelEnv(2, Target, mp_start_method="fork"),
    ],
    ids=["serial", "transformed", "parallel"],
)
def test_a_batch_gives_the_numbers_of_one_environment_of_its_size(build):
    torch.manual_seed(0)
    env, settings = build(), {"horizon": 2, "trajectories": 4}
    try:
        policy = MLP(observation_size(env), action_size(env), [])
        result = gradsweep.analyze(env, policy, **settings)
        expected = gradsweep.analyze(Target(batch_size=(2,)), policy, **settings)
        assert result.loss.item() == pytest.approx(expected.loss.item())
        for name in ["score"] if isinstance(env, ParallelEnv) else ["score", "pathwise"]:
            found = result.gradient.sel(estimator=name).values
            assert found == pytest.approx(expected.gradient.sel(estimator=name).values)
        assert result.checks == ""
        assert gradsweep.train(env, policy, iterations=1, **settings).update_norm > 0
    finally:
        env.close(raise_if_closed=False)


def test_a_reward_for_each_agent_is_refused():
    with pytest.raises(ValueError, match=r"holds 3, as with one for each agent; sum the rewards"):
        gradsweep.analyze(Target(3, (2,)), torch.nn.Linear(1, 3))
