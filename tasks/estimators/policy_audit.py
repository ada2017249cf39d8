"""Faults of a policy that would leave every number finite and plausible."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical

from ..core.actor import Actor
from ..core.autograd import nodes_behind, pull_back
from ..core.custom_distributions import Reparameterized, ScoreOnly, log_prob_by_row
from ..core.distributions import Gaussian
from ..core.trajectories import Trajectories
from ..core.trees import Tree, tree_map
from .critic import Critic

OBSERVATIONS, DRAWS = 8, 512
STANDARD_ERRORS = 6
# The share of draws that may pile up on one value, or fall outside a neighbour's support.
STRAY_SHARE = 0.01
_STD_NAME = re.compile(r"std|sigma|scale|var(?![a-z])|variance|noise|cov", re.IGNORECASE)


def unused_std(actor: Actor, trajectories: Trajectories) -> tuple[str, ...]:
    """A warning, if `sigma` stands in for a std that the policy learns and does not return."""
    base = trajectories.distribution.base
    if not isinstance(base, Gaussian) or base.sigma is None:
        return ()
    suspects = {
        name: p
        for name, p in actor.weights.items()
        if _STD_NAME.search(name) or (p.numel() in (1, actor.width) and not name.endswith("bias"))
    }
    if not suspects:
        return ()
    rows = min(len(trajectories), OBSERVATIONS)
    observation = tree_map(lambda x: x[:rows, 0].clone(), trajectories.observations)
    _, dist_params, memory = actor.forward(observation, actor.initial_memory(rows), rows)
    dist_params += actor.forward(tree_map(Tensor.detach, observation), memory, rows)[1]
    found = pull_back(dist_params, list(map(torch.ones_like, dist_params)), list(suspects.values()))
    unused = [repr(name) for name, x in zip(suspects, found, strict=True) if x is None]
    if not unused:
        return ()
    return (
        f"the policy returns only a mean, so its noise is sigma={base.sigma:g}, and its output "
        f"does not depend on {', '.join(unused)}; if that is its std, return (mean, std)",
    )


@torch.enable_grad()
def refuse_moving_critic(actor: Actor, critic: Critic | None) -> None:
    """A critic that moved with the policy's weights would spoil the curvature and the step."""
    settings = actor.settings
    moves = settings.curvature != () or settings.searches or settings.wants_hessian
    if critic is None or not (moves or settings.profile):
        return
    value = critic.value(tree_map(lambda x: x[:, 0].clone(), critic.trajectories.observations))
    reached = {id(getattr(node, "variable", None)) for node in nodes_behind([value])}
    if not reached.isdisjoint(map(id, actor.weights.values())):
        raise ValueError(
            "the value function uses the policy's weights inside TorchScript or an "
            "autograd.Function, where they cannot be held fixed; give it its own copy of those "
            "layers, with copy.deepcopy"
        )


@torch.no_grad()
def why_no_score(actor: Actor, trajectories: Trajectories) -> str:
    """Why the score estimator would be biased, or "". It needs samples that follow `log_prob`."""
    base = trajectories.distribution.base
    if not isinstance(base, Reparameterized | ScoreOnly) or type(base.distribution) is Categorical:
        return ""
    alive = trajectories.alive.nonzero()
    rows, steps = alive[torch.linspace(0, len(alive) - 1, OBSERVATIONS).long()].T
    inputs = tree_map(
        lambda x: x[rows, steps].repeat_interleave(DRAWS, 0),
        (trajectories.observations, trajectories.memories),
    )
    here = _distribution(actor, inputs, None)
    near = _neighbour(actor, inputs, here)
    name = type(here).__name__
    if isinstance(base, ScoreOnly):
        if fault := _fault(here, near, lambda x: x.sample()):
            raise ValueError(f"no estimator applies to the policy's {name}: {fault}")
        return ""
    fault = _fault(here, near, lambda x: x.rsample())
    if not fault and (other := _fault(here, near, lambda x: x.sample())):
        raise ValueError(
            f"sample and rsample of the policy's {name} give different actions, "
            f"and in sample {other}"
        )
    return fault and f"score would be biased for the policy's {name}: {fault}"


def _distribution(actor: Actor, inputs: Tree, offset: Tensor | None) -> Any:
    with actor.shifted(offset):
        observations, memories = tree_map(Tensor.clone, inputs)
        base: Any = actor.forward(observations, memories, OBSERVATIONS * DRAWS)[0].base
    return base.distribution


def _neighbour(actor: Actor, inputs: Tree, here: Any) -> Any:
    """The distribution at weights that are far enough away to tell the two apart."""
    generator = torch.Generator("cpu").manual_seed(0)
    direction = torch.randn(sum(actor.sizes), generator=generator, device="cpu").to(actor.device)
    sample = here.sample()
    for size in (1e-3 * 3**k for k in range(8)):
        near = _distribution(actor, inputs, size * direction)
        change = (log_prob_by_row(near, sample) - log_prob_by_row(here, sample)).abs()
        if change.nan_to_num(math.inf).median() > 0.3:
            break
    return near


def _fault(here: Any, near: Any, draw: Callable[[Any], Tensor]) -> str:
    """For densities p and q and any f, f q / (p + q) under p has the mean of f p / (p + q) under q.

    Those terms are bounded, so their standard errors can be trusted.
    """
    samples = draw(here), draw(near)
    if _piles_up(samples[0]):
        return (
            "its samples pile up on a bound, where log_prob sees no such mass. If it clamps, do "
            "that in the simulator; if they are rounded, keep its density finite at the bounds"
        )
    log_p, log_q = ([log_prob_by_row(x, a).double() for a in samples] for x in (here, near))
    inside = log_p[0].isfinite() & log_q[1].isfinite()
    if (inside & ~(log_q[0].isfinite() & log_p[1].isfinite())).double().mean() > 5 * STRAY_SHARE:
        return "its support moves with the weights; squash a Normal instead"
    ratios = [
        torch.where(inside, q - p, 0.0).nan_to_num(0) for p, q in zip(log_p, log_q, strict=True)
    ]
    for f in (torch.ones_like, torch.tanh):
        gap = f(ratios[0]) * ratios[0].sigmoid() - f(ratios[1]) * (-ratios[1]).sigmoid()
        gap = gap.view(OBSERVATIONS, DRAWS)
        # The last term allows for an outcome that no draw showed.
        allowed = STANDARD_ERRORS * (gap.std(1) / math.sqrt(DRAWS) + 1 / DRAWS)
        if (gap.mean(1).abs() > allowed).any():
            return "its samples do not follow its log_prob; make the two agree"
    return ""


def _piles_up(samples: Tensor) -> bool:
    """Whether a continuous action takes its lowest or its highest value again and again."""
    draws = samples.reshape(OBSERVATIONS, DRAWS, -1).double().sort(1).values
    distinct = (draws.diff(dim=1) != 0).sum(1)
    ties = (draws == draws[:, :1]).sum(1) + (draws == draws[:, -1:]).sum(1) - 2
    continuous = (distinct > DRAWS / 8) & (draws != draws.round()).any(1)
    return bool(((ties * continuous).double().mean(0) > STRAY_SHARE * DRAWS).any())
