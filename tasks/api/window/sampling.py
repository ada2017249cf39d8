"""One call of the policy in the user's loop, and the action that is drawn from its output."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Normal

from ...core.actor import Actor
from ...core.custom_distributions import Reparameterized, ScoreOnly, log_prob_by_row, with_tensors
from ...core.distributions import ActionDistribution, DistParams, Gaussian
from ...core.flags import exact_arithmetic
from ...core.policy_outputs import distribution_in, read_output, unwrapped
from ...core.trees import Tree, tree_map
from ...spec.settings import Settings


@dataclass(frozen=True)
class Draw:
    """The policy's output forks in two, so that a backward pass can tell the two uses apart."""

    kind: ActionDistribution
    to_sample: DistParams
    """The copy that the sample is made from."""
    to_user: DistParams
    """The copy inside `distribution`, from which the user may compute a bonus."""
    sample: Tensor
    noise: Tensor
    original: Any
    """The policy's own distribution, or None if it returned tensors."""
    base: Any
    """The distribution inside it that the noise comes from."""

    @cached_property
    def distribution(self) -> Any:
        base = self.kind.base
        if isinstance(base, ScoreOnly):
            return self.original
        if isinstance(base, Reparameterized):
            return with_tensors(self.original, base.pairs(self.to_user))
        assert isinstance(base, Gaussian)
        mean, std = self.to_user[0], base.std(self.to_user)
        if self.original is None:
            return Normal(mean, std, validate_args=False)
        scale = torch.as_tensor(std).to(mean)
        return with_tensors(self.original, [(self.base.loc, mean), (self.base.scale, scale)])

    @cached_property
    def unsquashed(self) -> Tensor:
        """Made by the transforms of `distribution`, whose `log_prob` may count on their cache."""
        action = self.sample
        for transform in unwrapped(self.distribution, True)[1] if self.kind.transforms else ():
            action = transform(action)
        return action

    @property
    def action(self) -> Tensor:
        bound = self.kind.squash
        if bound is None and self.kind.transforms:
            return self.unsquashed
        # A copy, since simulators clip their actions in place.
        return self.unsquashed.clone() if bound is None else bound * self.unsquashed.tanh()

    @property
    def log_prob(self) -> Tensor:
        if isinstance(self.kind.base, ScoreOnly):
            return self.to_user[0]
        return log_prob_by_row(self.distribution, self.unsquashed)


def actor_for(policy: nn.Module, observation: Tree, rows: int, settings: Settings) -> Actor:
    """No simulator says how many actions there are, so the policy's output does."""
    actor = Actor(policy, 0, settings)
    observation = actor.adopt(tree_map(lambda x: x.detach().clone(), observation))
    with actor.isolated():
        output, _ = actor.call(observation, actor.initial_memory(rows))
        if (distribution := distribution_in(output)) is not None:
            output = distribution.sample()
        first = output[0] if isinstance(output, tuple | list) else output
        if isinstance(first, Tensor):
            actor.width = first.numel() // rows if first.shape[:1] == (rows,) else first.numel()
        actor.inspect(observation, rows)
    return actor


def draw(
    actor: Actor, observation: Tree, memory: Tree, rows: int, noise: Tensor | None
) -> tuple[Draw, Tree]:
    """The draw and the next memory. It takes the random numbers that `rsample` would."""
    assert actor.reading is not None
    with exact_arithmetic(actor.policy):  # The policy is run again later, and must agree.
        output, memory = actor.call(observation, memory)
        kind, parts = read_output(output, rows, actor.width, actor.settings, actor.reading, None)
    to_sample, to_user = (tuple(x.clone() for x in parts) for _ in range(2))
    if not kind.gaussian:
        if noise is not None:
            raise ValueError("noise is for Gaussian actions; this policy draws its own")
        noise = parts[0].new_zeros(rows, actor.width)
    elif noise is None:
        noise = torch.randn(rows, actor.width, dtype=parts[0].dtype, device=actor.device)
    elif noise.shape not in (parts[0].shape, (rows, actor.width)):
        raise ValueError(f"noise needs shape {list(parts[0].shape)}, found {list(noise.shape)}")
    noise = noise.detach().to(parts[0], copy=True).reshape(rows, -1)
    original = distribution_in(output)
    base, _ = unwrapped(original, actor.reading.fixed_transforms)
    sample = kind.base.sample(to_sample, noise)
    return Draw(kind, to_sample, to_user, sample, noise, original, base), memory
