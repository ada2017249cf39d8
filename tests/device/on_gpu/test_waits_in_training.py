"""An update waits for the device no more often in a long window than in a short one."""

import pytest
import torch
from both_devices import perceptron
from numerics import Springs

import gradsweep
from gradsweep.tasks.api.training import Training
from gradsweep.tasks.spec.settings import Settings
from gradsweep.tasks.spec.train_settings import TrainSettings

pytestmark = [
    pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning"),
    pytest.mark.skipif(torch.cuda.get_device_name() != "stand-in", reason="only it counts waits"),
]
ROWS = 8


class Stateful:
    """Some row ends at every step, and it gives no last observation."""

    num_envs, num_actions = ROWS, 2

    def reset(self):
        self.state = Springs().init(ROWS, torch.Generator().manual_seed(0)).cuda()
        self.done = torch.arange(ROWS, device="cuda") == 0
        return Springs().observe(self.state)

    def initialize_trajectory(self):
        self.state = self.state.detach()
        return Springs().observe(self.state)

    def step(self, action):
        self.state, reward, _ = Springs().transition(self.state, action)
        self.done = self.done.roll(1)
        return Springs().observe(self.state), reward, self.done, {}


def in_a_loop(call, horizon):
    policy, env = perceptron("cuda", std="free"), Stateful()
    window = gradsweep.Window(policy, curvature=[], every=20)
    optimizer = torch.optim.Adam(policy.parameters(), 1e-5)
    env.reset()

    def update():
        seen = env.initialize_trajectory()
        for _ in range(horizon):
            seen, reward, done, _ = env.step(window.sample(seen))
            window.record(reward, done, next_value=seen.sin().sum(1))
        return window.update(optimizer) if call == "update" else window.backward("hybrid")

    return update


def with_a_critic(backend, horizon):
    env = Stateful() if backend == "auto" else Springs(limit=1.5)
    settings = Settings(horizon=horizon, trajectories=ROWS, check=False, backend=backend)
    train = TrainSettings(critic={"hidden": [4]}, optimizer={"lr": 1e-5})
    return Training(env, perceptron("cuda", std="free"), settings, train).step


def waits(update):
    from second_device.install import counting

    update()  # The first one is analysed.
    with counting() as counts:
        update()
    return counts.waits


@pytest.mark.parametrize(
    ("make", "kind", "most"),
    [
        (in_a_loop, "backward", 25),
        (in_a_loop, "update", 35),
        (with_a_critic, "auto", 50),
        (with_a_critic, "eager", 50),
        (with_a_critic, "recorded", 50),
    ],
)
def test_no_step_waits(make, kind, most):
    """Twenty of these waits are two for each step of the optimizer."""
    short, long = (waits(make(kind, horizon)) for horizon in (3, 9))
    assert long <= min(short + 2, most)  # A longer window may be the first to hold an end.
