import pytest
import torch
from foreign_actors import DiffRLStatistics, DiffRLStyleActor, MineralStatistics, MineralStyleActor
from sb3_files import VecNormalize
from torch import nn

from gradsweep import Normalized
from gradsweep.policies import MineralActor, OpenLoop

X = torch.linspace(-2, 3, 12).reshape(4, 3)


@pytest.mark.parametrize(
    "form",
    [
        lambda rms: rms,
        lambda rms: rms.state_dict(),
        lambda rms: {"obs": rms},
        lambda rms: nn.ModuleDict({"obs": rms, "image": nn.Identity()}),
        lambda rms: nn.ModuleDict({"obs": rms}).state_dict(),
        lambda rms: {"mean": rms.running_mean.numpy(), "var": rms.running_var.numpy()},
    ],
)
def test_every_form_of_statistics_gives_the_same_input(form):
    network, rms = nn.Linear(3, 2), MineralStatistics(3)
    policy = Normalized(network, form(rms))
    torch.testing.assert_close(policy(X), network(rms.normalize(X)))
    torch.testing.assert_close(policy({"obs": X}), policy(X))
    assert list(policy.parameters()) == list(network.parameters())


def test_the_statistics_are_frozen():
    rms = MineralStatistics(3)
    policy = Normalized(nn.Linear(3, 2).double(), rms)
    before = policy(X.double())
    rms.running_mean += 1
    assert torch.equal(policy(X.double()), before)


def test_clipping_follows_normalising():
    statistics = {"mean": torch.ones(3), "var": torch.full((3,), 4.0)}
    policy = Normalized(nn.Identity(), statistics, epsilon=0, clip=0.5)
    torch.testing.assert_close(policy(X), ((X - 1) / 2).clamp(-0.5, 0.5))


def test_a_sampling_actor_gives_its_mean_and_std():
    actor, rms = DiffRLStyleActor(3, 2), DiffRLStatistics(3)
    mean, std = Normalized(actor, rms)(X)
    torch.testing.assert_close(mean, actor.mu_net(rms.normalize(X)))
    torch.testing.assert_close(std, actor.logstd.exp())


def test_encoders_by_key_are_joined_in_their_order():
    image, rms, pixels = nn.Conv2d(1, 2, 2), MineralStatistics(3), torch.randn(4, 1, 3, 3)
    encoder = {"pixels": image, "joints": nn.Identity()}
    policy = Normalized(nn.Identity(), {"joints": rms}, encoder=encoder)
    expected = torch.cat([image(pixels).flatten(1), rms.normalize(X)], 1)
    torch.testing.assert_close(policy({"joints": X, "pixels": pixels, "unused": X}), expected)


def test_only_a_recurrent_network_makes_the_wrapper_recurrent():
    assert not hasattr(Normalized(nn.Linear(3, 2)), "initial_state")
    policy = Normalized(OpenLoop(1, 3, 0.5), MineralStatistics(3))
    mean, step = policy(X, policy.initial_state(4))
    assert (mean.unique().tolist(), step.tolist()) == ([0.5], [1] * 4)


@pytest.mark.parametrize(
    "obs_rms", [3, nn.Linear(3, 3), {"obs.scale": X}, {"obs": nn.Linear(3, 3)}]
)
def test_unknown_statistics_are_refused(obs_rms):
    with pytest.raises(ValueError, match="running_mean and running_var"):
        Normalized(nn.Linear(3, 2), obs_rms)


def test_statistics_for_a_missing_key_are_refused():
    with pytest.raises(ValueError, match=r"'joints'.*\['obs'\]"):
        Normalized(nn.Linear(3, 2), {"joints": MineralStatistics(3)})(X)


@pytest.mark.parametrize("std", ["free", "state"])
def test_the_built_in_actor_takes_minerals_weights(std):
    theirs = MineralStyleActor(3, 2, fixed_sigma=std == "free")
    ours = MineralActor({"obs": 3, "image": 9}, 2, hidden=[6], std=std)
    ours.load_state_dict(theirs.state_dict())
    normal = theirs(X)[2]
    torch.testing.assert_close(ours({"obs": X, "image": X}), (normal.loc, normal.scale))


def test_the_log_std_keeps_to_its_range():
    _, std = MineralActor(3, 2, log_std_range=[-0.5, 2])(X)
    torch.testing.assert_close(std.log(), torch.full((4, 2), -0.5))


class Clamping(MineralStatistics):
    """With the constants that mineral's normaliser has."""

    def __init__(self, size, eps=0.3, with_clamp=True):
        super().__init__(size)
        self.eps, self.with_clamp, self.clamp_range = eps, with_clamp, (-0.5, 1.0)

    def normalize(self, x):
        x = (x - self.running_mean.to(x)) / (self.running_var.to(x) + self.eps).sqrt()
        return x.clamp(*self.clamp_range) if self.with_clamp else x


def test_each_normaliser_keeps_its_own_epsilon_and_clamp():
    rms = nn.ModuleDict({"a": Clamping(3), "b": Clamping(3, 2.0, with_clamp=False)})
    expected = {key: statistics.normalize(X) for key, statistics in rms.items()}
    policy = Normalized(nn.Identity(), rms)
    torch.testing.assert_close(policy({"a": X, "b": X}), expected)
    torch.testing.assert_close(
        Normalized(nn.Identity(), policy.obs_rms)({"a": X, "b": X}), expected
    )


def test_given_constants_overrule_the_normalisers():
    rms = Clamping(3)
    expected = MineralStatistics.normalize(rms, X).clamp(-2, 2)
    torch.testing.assert_close(Normalized(nn.Identity(), rms, epsilon=1e-5, clip=2)(X), expected)


def test_a_wrapper_gives_its_constants_to_its_statistics():
    wrapper = VecNormalize()
    torch.testing.assert_close(Normalized(nn.Identity(), wrapper)(X), wrapper.normalize_obs(X))


def test_an_epsilon_that_is_only_a_first_count_is_not_taken():
    rms = DiffRLStatistics(3)
    rms.epsilon = 0.5
    torch.testing.assert_close(Normalized(nn.Identity(), rms)(X), rms.normalize(X))


def test_a_clamp_that_no_attribute_shows_is_not_ignored():
    class Hidden(MineralStatistics):
        def normalize(self, x):
            self.running_count += 1
            return super().normalize(x).clamp(-1, 1)

    rms = Hidden(3)
    with pytest.raises(ValueError, match=r"Hidden does not compute.*`clip`"):
        Normalized(nn.Identity(), rms)
    assert rms.running_count == 100
    torch.testing.assert_close(Normalized(nn.Identity(), rms, clip=1)(X), rms.normalize(X))


def test_torchs_layers_get_an_encoders_entry_z_and_a_users_class_the_whole_dict():
    class Encoder(nn.Module):
        def forward(self, observation):
            return {"mlp": observation["obs"], "z": 2 * observation["obs"]}

    class Both(nn.Module):
        def forward(self, code):
            return code["z"] + code["mlp"]

    stock = nn.Sequential(nn.Linear(3, 1))
    torch.testing.assert_close(Normalized(stock, encoder=Encoder())(X), stock(2 * X))
    torch.testing.assert_close(Normalized(Both(), encoder=Encoder())(X), 3 * X)


def test_statistics_that_carry_a_graph_are_copied_without_it():
    for rms, name in (MineralStatistics(3), "running_mean"), (DiffRLStatistics(3), "mean"):
        setattr(rms, name, 2 * torch.ones(3, requires_grad=True))
        normalized = Normalized(nn.Identity(), rms)(X)
        assert not normalized.requires_grad
        torch.testing.assert_close(normalized, rms.normalize(X))
