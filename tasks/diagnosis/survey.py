"""One block's gradients as `analyze` finds them, with the adjoints behind them."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.eager import EagerBackend
from ..core.backward import PLAIN
from ..core.distributions import DistParams
from ..core.trajectories import Trajectories
from ..estimators.batch import advantages
from ..per_sample.replay import Replay
from ..spec.settings import Settings
from .adjoints import Adjoints, adjoints_of
from .experiment import Experiment
from .profile import Profile, RowGradients
from .signals import finite, largest


class Survey(NamedTuple):
    lost: Tensor
    """Whether a trajectory's loss or gradient is not finite, other than by overflow going back."""
    cotangent: Tensor
    """Of plain backpropagation, NaNs included, [step, trajectory, entry]."""
    adjoints: Adjoints
    profile: Profile


def survey(experiment: Experiment) -> Survey | None:
    """None if there is no pathwise gradient."""
    problem, base = experiment.problem, experiment.base
    rollout = EagerBackend(problem).run(problem.start(experiment.key))
    trajectories = rollout.trajectories()
    trajectories.require_positive_std()
    if experiment.no_pathwise:
        return None
    zeros = tuple(map(torch.zeros_like, trajectories.dist_params))
    plain = _by_step(trajectories.masked(rollout.vjp(PLAIN).cotangent or zeros))
    del rollout

    adjoints = adjoints_of(experiment)
    lost = ~(trajectories.loss.isfinite().cpu() & base.loss.isfinite())
    scaled = adjoints.decisions.where(base.alive[..., None], 0.0) * adjoints.scale
    most = torch.finfo(problem.actor.dtype if experiment.epsilon < 1e-10 else torch.float32).max
    broken = ~plain.isfinite().all(2).all(0)
    # An overflow comes after a long climb, where a division by 0 comes out of the blue.
    overflowed = broken & ~lost & (largest(finite(scaled)).amax(0) > min(most**0.7, 1e100))
    lost = lost | (broken & ~overflowed)
    cotangent = torch.where(overflowed[:, None], scaled.nan_to_num(most, most, -most), plain)
    cotangent = cotangent.clamp(-1e130, 1e130)

    # Score at its best, whatever the settings say, since it is the yardstick.
    advantage = advantages(trajectories.costs, None, Settings()).T[..., None].cpu()
    by_score = _by_step(trajectories.score) * advantage
    pathwise, score = (
        _gradients(Replay(problem.actor, trajectories), trajectories, x, lost)
        for x in (cotangent, by_score)
    )
    profile = Profile.of(experiment, adjoints, pathwise, score, overflowed)
    return Survey(~pathwise.norms.isfinite(), plain, adjoints, profile)


def _by_step(parts: DistParams) -> Tensor:
    return torch.cat([x.reshape(*x.shape[:2], -1).double() for x in parts], 2).transpose(0, 1).cpu()


def _gradients(replay: Replay, like: Trajectories, cotangent: Tensor, lost: Tensor) -> RowGradients:
    """Each trajectory is pulled back at size 1, so that the policy's type cannot overflow."""
    actor, cotangent = replay.actor, finite(cotangent).where(~lost[:, None], 0.0)
    sizes = largest(cotangent).amax(0).clamp(min=1e-300)
    unit = (cotangent / sizes[:, None]).transpose(0, 1)
    columns = unit.split([x[0, 0].numel() for x in like.dist_params], 2)
    parts = tuple(x.reshape(y.shape).to(y) for x, y in zip(columns, like.dist_params, strict=True))
    dtype = torch.promote_types(actor.dtype, torch.float32)
    norms, total = [], sizes.new_zeros(sum(actor.sizes))
    for rows in replay.chunks():
        out = torch.empty(1, rows.stop - rows.start, len(total), dtype=dtype, device=actor.device)
        replay.gradients(rows, [parts], out)
        gradients = out[0].detach().cpu().double() * sizes[rows, None]
        norms.append(gradients.norm(dim=1).where(~lost[rows], torch.nan))
        total += gradients[norms[-1].isfinite()].sum(0)
    return RowGradients(cotangent, torch.cat(norms), total[:, None])
