"""Runs that mineral itself trained. Run with its commit 12a6604."""

from pathlib import Path
from unittest import mock

import pytest
import torch
from saved_agents import assert_same, sampled, seeded, shaken
from simulators import Swings

import gradsweep
from gradsweep.tasks.checkpoints.files import checkpoints_in
from gradsweep.tasks.checkpoints.saved import by_epoch

mineral = pytest.importorskip("mineral")
import hydra  # noqa: E402
import wandb  # noqa: E402
from gym import spaces  # noqa: E402
from mineral import agents  # noqa: E402
from mineral.scripts.run import save_run_metadata  # noqa: E402
from omegaconf import OmegaConf  # noqa: E402

HORIZON = 4


class Robot(Swings):
    """With the names that mineral reads. Like dflex, it does not flag a time-out."""

    num_obs = 4
    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, cloud=False):
        super().__init__(dtype=torch.float32)
        self.cloud = cloud
        shapes = {key: x.shape[1:] for key, x in self.reset().items()} if cloud else {}
        boxes = {key: spaces.Box(-9, 9, shape) for key, shape in shapes.items()}
        self.observation_space = spaces.Dict(boxes) if cloud else spaces.Box(-9, 9, (4,))

    episode_length = max_episode_length = property(lambda self: self.length)
    progress_buf = property(lambda self: self.progress)

    def observe(self, state):
        if not self.cloud:
            return state
        points = (state[:, :, None] * torch.tensor([1.0, 2.0, 3.0])).sin()
        return {"speed": state[:, 2:], "particle_q": points, "angle": state[:, :2]}

    def step(self, actions):
        observation, reward, done, info = super().step(actions.clone())
        return observation, reward, done.clone(), {"obs_before_reset": info["obs_before_reset"]}


def trained(folder, name, overrides, cloud=False):
    section = next((key for key in ("bptt", "ppo") if key.upper() in name), "shac")
    length = ["max_agent_steps=160", "minibatch_size=16"] if section == "ppo" else ["max_epochs=5"]
    own = [f"agent.{section}.{text}" for text in [*length, f"horizon_len={HORIZON}", "gamma=0.9"]]
    own += [f"agent.{section}.reward_shaper.scale=0.5", "agent.ckpt_every=2", "task.env.numEnvs=8"]
    own += ["task=Rewarped", f"agent={name}", "sim_device=cpu", "rl_device=cpu"]
    with hydra.initialize_config_dir(
        str(Path(mineral.__file__).parent / "cfgs"), version_base="1.1"
    ):
        config = hydra.compose("config", own + overrides)
    save_run_metadata(folder, "", "", OmegaConf.to_container(config, resolve=True))
    torch.manual_seed(0)
    with wandb.init(mode="disabled"):
        agent = getattr(agents, config.agent.algo)(config, logdir=folder, env=Robot(cloud))
        agent.train()
    return agent


OWN_ENCODER = [
    "agent.network.encoder=MultiEncoder",
    "++agent.network.encoder_kwargs={mlp_kwargs:{units:[12],act_type:Mish}}",
    "++agent.shac.share_encoder=False",
]
CLOUD = ["agent.network.encoder_kwargs.mlp_keys='angle|speed'"]
DREAMER = "{dist_type:dreamerv3_squashed_normal,minstd:0.1,maxstd:1.0}"
RUNS = {
    "shac": ("DFlexAntSHAC", []),
    "shac, least of two critics": ("DFlexAntSHAC2", ["agent.shac.actor_loss_avgcritics=False"]),
    "shac, own encoder": ("DFlexAntSHAC", OWN_ENCODER),
    "shac, shared encoder": ("DFlexAntSHAC", OWN_ENCODER[:2]),
    "sapo": ("DFlexAntSAPO", []),
    "sapo, dreamer": ("DFlexAntSAPO", [f"++agent.network.actor_kwargs.dist_kwargs={DREAMER}"]),
    "sapo, point cloud": ("RewarpedJumperSAPO", CLOUD, True),
    "bptt": ("DFlexAntBPTT", []),
    "bptt, point cloud": ("RewarpedJumperBPTT", CLOUD, True),
    "ppo": ("DFlexAntPPO", []),
    "ppo, point cloud": ("RewarpedJumperPPO", CLOUD, True),
}


def normalized(agent, observation):
    return {k: agent.obs_rms[k].normalize(x) for k, x in agent._convert_obs(observation).items()}


@pytest.mark.parametrize("run", RUNS)
def test_actions_and_values_equal_minerals_own(run, tmp_path):
    agent = trained(tmp_path, *RUNS[run])
    observation = agent.env.observe(4 * torch.randn(64, 4))
    seen, value = normalized(agent, observation), None
    if run.startswith("ppo"):
        output = seeded(agent.model.act, seen)
        expected, value = (
            output["actions"].clamp(-1, 1),
            agent.value_rms.unnormalize(output["values"]),
        )
    else:
        expected = seeded(agent.get_actions, seen)
    if run.startswith(("shac", "sapo")):
        code = (agent.encoder if agent.share_encoder else agent.encoder_target)(seen)
        value = agent.critic_target(code, return_type="min_and_avg")[agent.actor_loss_avgcritics]

    for loaded in gradsweep.load_agent(tmp_path), gradsweep.load_agent(agent):
        assert_same(sampled(loaded.policy, observation), expected)
        assert loaded.settings == {"horizon": HORIZON, "discount": 0.9, "reward_scale": 0.5}
        assert loaded.epoch == 5
        assert (loaded.value is None) == (value is None)
        if value is not None:
            torch.testing.assert_close(loaded.value(observation), value[:, 0].float())
    epochs = [epoch for _, epoch in by_epoch(checkpoints_in(tmp_path), gradsweep.load_agent)]
    assert epochs == [1, 2, 4, 5]


def test_a_checkpoint_loads_into_minerals_own_classes(tmp_path):
    agent = trained(tmp_path, "DFlexAntSHAC", OWN_ENCODER)
    observation = torch.randn(64, 4)
    expected = agent.get_actions(normalized(agent, observation), dist=True)[1]
    policy = shaken(gradsweep.Normalized(agent.actor, encoder=agent.actor_encoder))
    policy = gradsweep.load_agent(tmp_path / "ckpt/final.pth", policy).policy
    assert_same(policy(observation)[0], expected)


def test_its_normaliser_keeps_its_constants():
    rms = mineral.common.normalizers.RunningMeanStd(
        4, eps=0.3, with_clamp=True, clamp_range=(-1, 2)
    )
    rms.update(torch.randn(9, 4))
    observation = 3 * torch.randn(64, 4)
    assert_same(
        gradsweep.Normalized(torch.nn.Identity(), rms)(observation), rms.normalize(observation)
    )


@pytest.mark.parametrize("name", ["DFlexAntSHAC", "DFlexAntSHAC2"])
@pytest.mark.parametrize("length", [1000, HORIZON])
def test_the_pathwise_gradient_is_the_one_that_it_trains_on(name, length, tmp_path):
    agent = trained(tmp_path, name, OWN_ENCODER)
    env, loaded = agent.env, gradsweep.load_agent(tmp_path)
    env.length = agent.max_episode_length = length
    env.episodes.clear()
    options = {"trajectories": 8, "keep_gradients": True, "curvature": [], "check": False}
    result = gradsweep.analyze(env, loaded.policy, value=loaded.value, **loaded.settings, **options)
    env.state, env.progress, actions = env.episodes[0]

    def same_action(normal, shape=()):
        sample = actions.pop(0).double().atanh().float()
        return normal.loc + normal.scale * ((sample - normal.loc) / normal.scale).detach()

    agent.episode_lengths.zero_()
    for kind in "rewards", "lengths", "discounted_rewards":  # Training has left them as arrays.
        setattr(agent, f"episode_{kind}_hist", [])
    with mock.patch.object(torch.distributions.Normal, "rsample", same_action):
        loss = -agent.compute_actor_loss()[0].mean()
    parameters = [*agent.actor_encoder.parameters(), *agent.actor.parameters()]
    expected = torch.cat([x.flatten() for x in torch.autograd.grad(loss, parameters)])
    found = torch.tensor(result.pathwise_gradients.values).mean(0)
    assert result.loss.item() == pytest.approx(loss.item(), rel=1e-5)
    assert (found - expected).norm() < 1e-3 * expected.norm()
