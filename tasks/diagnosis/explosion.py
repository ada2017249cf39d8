"""Whether right derivatives grow until they are useless, and where."""

import math

import torch
from torch import Tensor

from .faults import Fault, listed
from .profile import Profile

NOISIER = 10.0
"""Pathwise has exploded when its variance is this many times that of score."""
GROWTH = 100.0
"""Or when the adjoint and any change in the state both grow this much, and exponentially."""
WORST = 0.05
"""The share of the trajectories whose growth is examined."""
EVENT = 4.0


def explosion_fault(profile: Profile) -> Fault | None:
    pathwise, score = profile.pathwise.variance, profile.score.variance
    ratio = pathwise / score if score > 0 else math.nan
    exponential = _grows_exponentially(profile.amplification) and _grows_exponentially(
        profile.felt.log()
    )
    if not (ratio > NOISIER or exponential or profile.overflowed.any()):
        return None
    norms = profile.pathwise.norms.nan_to_num(0)
    worst = norms.argsort(descending=True)[: max(int(WORST * len(norms)), 3)]
    rises = _rises(profile.felt[:, worst], profile.felt)
    row, steady = int(worst[0]), _is_steady(rises, profile.felt[:, worst], profile)
    step = None if steady else int(rises[:, 0].argmax())
    places = profile.weighty[:, worst][rises > rises.amax(0) / 2].tolist()
    places = places if step is None else [int(profile.weighty[step, row])] * len(places) + places
    entries = [
        k for k in sorted(set(places), key=places.count, reverse=True) if k < len(profile.names)
    ]

    if step is None:
        sentences = [
            "The adjoint grows steadily on its way back, as under chaos or instability: a change "
            f"in the state grows by a factor of {math.exp(profile.lyapunov_exponent):.3g} a step."
        ]
    else:
        sentences = [
            "The adjoint grows at events, such as contacts: in the worst trajectory by a factor of "
            f"{math.exp(rises[step, 0]):.3g} in step {step} alone."
        ]
    if entries:
        sentences.append(f"It weighs most in {listed([profile.names[k] for k in entries[:3]])}.")
    if math.isfinite(ratio):
        sentences.append(f"Pathwise has {ratio:.3g} times the variance of score.")
    if count := int(profile.overflowed.sum()):
        sentences.append(f"In {count} of {len(norms)} trajectories it overflows, to NaN or inf.")
    horizon = _takeover(profile)
    if horizon is None:
        sentences.append("Score grows with it, and takes over at no horizon up to this one.")
    else:
        sentences.append(f"Score takes over from a horizon of about {horizon}.")

    shorter = f"`truncate({horizon - 1})`, " if horizon and horizon > 2 else ""
    remedy = f"Compare {shorter}`decay`, `state_clip` and score with `remedies: true`, or " + (
        "shorten the horizon." if steady else "soften what is stiff."
    )
    entry = entries[0] if entries else None
    return Fault("explosion", " ".join(sentences), remedy, step, row, entry)


def _grows_exponentially(logs: Tensor) -> bool:
    """In the typical trajectory. A power of the steps to go gains little in the earlier half."""
    typical = logs.where(logs.isfinite(), torch.nan).nanmedian(1).values
    typical = typical[typical.isfinite()]
    if len(typical) < 4:
        return False
    quarter = len(typical) // 4 + 1
    peak, middle, end = (
        typical[:quarter].max(),
        typical[len(typical) // 2],
        typical[-quarter:].min(),
    )
    return bool(peak - middle > math.log(GROWTH) / 2 and peak - end > math.log(GROWTH))


def _rises(norms: Tensor, batch: Tensor) -> Tensor:
    """By how much each step lifts the log-norm above all later steps', and above the usual."""
    usual = batch.where(batch > 0, torch.nan).nanquantile(0.25, 1)
    usual = usual[usual.isfinite()]
    floor = usual[-max(len(usual) // 8, 1) :].max() if len(usual) else norms.new_ones(())
    if len(norms) == 1:
        floor = floor.clamp(max=1)
    logs = norms.nan_to_num(0, 0).clamp(min=floor).log()
    peaks = torch.cat([logs, floor.log().expand(1, logs.shape[1])]).flip(0).cummax(0).values.flip(0)
    return peaks[:-1] - peaks[1:]


def _is_steady(rises: Tensor, norms: Tensor, profile: Profile) -> bool:
    """An event is a step that multiplies the adjoint by far more than the usual step does."""
    if not profile.lyapunov_exponent > 0:
        return False
    changes = norms.log().diff(dim=0).abs()
    usual = changes.where(changes.isfinite(), torch.nan).nanmedian(0).values.nan_to_num(0)
    events = rises.amax(0) > (EVENT * usual).clamp(min=math.log(2))
    return bool(events.double().mean() < 0.5)


def _takeover(profile: Profile) -> int | None:
    """The fewest last steps from which on pathwise's cotangents vary more than score's."""
    pathwise, score = (
        profile.variance_by_step(x.cotangent).flip(0).cumsum(0)
        for x in (profile.pathwise, profile.score)
    )
    if not pathwise[-1] > score[-1]:
        return None
    better = (pathwise <= score).nonzero()
    return int(better.max()) + 2 if len(better) else 1
