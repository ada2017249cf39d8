"""How fast a change in the state grows from step to step, whatever the cost makes of it."""

import math

import torch
from torch import Tensor

from .adjoints import adjoints_of
from .experiment import Experiment
from .signals import finite, first

SETTLING = 0.1
"""The share of steps, at the end, in which the cotangent turns to the fastest direction."""


def amplification(experiment: Experiment) -> Tensor:
    """The log-norm [step, trajectory] of a random cotangent, sent back from each episode's end.

    It passes through the policy's feedback. A hidden state's is seen through the actions.
    """
    base, is_open = experiment.base, experiment.open_state
    # A clock or a constant would hold the exponent at 0 or above.
    reached = experiment.reached[0 if is_open else 1]
    moves = reached.any(0).any(0)
    last = (first(~base.goes_on) - 1).clamp(min=0)
    random = experiment.normal(4, len(moves))[0] * moves * (experiment.steps == last)[..., None]
    weights, start = torch.zeros_like(base.outputs), 0 if is_open else base.after.state.shape[2]
    # Nothing keeps a hidden state's cotangent from overflowing, so it starts small.
    weights[..., start : start + len(moves)] = random * (1.0 if is_open else 1e-12)
    found = adjoints_of(experiment, weights)
    counts, cotangent = experiment.steps <= last, found.samples
    if is_open:
        counts = counts & reached.any(2)
        cotangent = torch.cat([finite(found.before.state) * reached, cotangent], 2)
    logs: Tensor = cotangent.norm(dim=2).log() + found.log_scale
    return logs.where(counts & logs.isfinite(), torch.nan)


def lyapunov_exponent(logs: Tensor) -> float:
    """The mean growth per step over all trajectories, once each has settled."""
    gains = logs[:-1] - logs[1:]
    known = gains.isfinite()
    later = known.flip(0).cumsum(0).flip(0)
    settled = known & (later > (SETTLING * known.sum(0)).ceil())
    return gains[settled].mean().item() if settled.any() else math.nan
