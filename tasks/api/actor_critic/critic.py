"""What a training learns beside its policy: a value function and the observations' statistics."""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ...checkpoints.trained import CriticMLP
from ...core.trees import Tree, tree_map
from ...normalizers import EPSILON, STATISTICS
from ...spec.train_settings import SHAC_BETAS, CriticSettings
from .windows import History

LAMBDA, MINIBATCHES = 0.95, 4
TARGET_RATE = 0.8


class RunningStatistics:
    """In float64, with the entries of `as_vector`."""

    mean: Tensor
    var: Tensor
    count: Tensor

    def __init__(self, state: Mapping[str, Tensor], like: Tensor) -> None:
        self.like = like.new_empty(())
        self.load_state_dict(state)

    @property
    def mean_and_scale(self) -> tuple[Tensor, Tensor]:
        return self.mean.to(self.like), (self.var.to(self.like) + EPSILON).rsqrt()

    def add(self, vectors: Tensor) -> None:
        vectors = vectors[vectors.isfinite().all(1)].double()
        self.count = self.count + len(vectors)
        (var, mean), share = torch.var_mean(vectors, 0, correction=0), len(vectors) / self.count
        self.var = self.var.lerp(var, share) + share * (1 - share) * (mean - self.mean).square()
        self.mean = self.mean.lerp(mean, share)

    def state_dict(self) -> dict[str, Tensor]:
        return dict(zip(STATISTICS, (self.mean, self.var, self.count), strict=True))

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        parts = (state[name].to(self.like.device, torch.float64) for name in STATISTICS)
        self.mean, self.var, self.count = parts


class LearnedValue:
    """TD(lambda). The loss uses `target`, which trails the network that is fitted."""

    def __init__(self, target: nn.Module, settings: CriticSettings) -> None:
        self.target, self.passes = target, settings.passes
        self.fitted = copy.deepcopy(target)
        # A loaded critic is frozen whole. One that is frozen in part was meant to be.
        if not any(p.requires_grad for p in target.parameters()):
            self.fitted.requires_grad_()
        self.weights = list(self.fitted.parameters())
        fused = self.weights[0].device.type == "cpu" or None  # Elsewhere the default is as fast.
        self.rescales = settings.rescale and isinstance(target, CriticMLP)
        parts = self.fitted.children() if self.rescales else [self.fitted]
        groups = [{"params": part.parameters()} for part in parts]
        self.optimizer = torch.optim.Adam(groups, settings.lr, SHAC_BETAS, fused=fused)

    @torch.enable_grad()
    def fit(self, observations: Tree, history: History) -> None:
        """`observations` are [row, step], as the network takes them."""
        returns = _returns(history)
        finite = returns.isfinite().all(1) & history.values.isfinite().all(1)
        samples = tree_map(
            lambda x: x[finite].transpose(0, 1).flatten(0, 1), (observations, returns)
        )
        if self.rescales:
            self._rescale(samples[1])
        size = -(-len(samples[1]) // MINIBATCHES)
        starts = range(0, len(samples[1]), size or 1)
        batches = [tree_map(lambda x, k=k: x[k : k + size], samples) for k in starts]
        for seen, wanted in self.passes * batches:
            self.optimizer.zero_grad()
            nn.functional.mse_loss(self.fitted(seen).view_as(wanted), wanted).backward()
            nn.utils.clip_grad_norm_(self.weights, 1.0, foreach=True)
            self.optimizer.step()
        with torch.no_grad():
            for old, new in zip(self.target.parameters(), self.weights, strict=True):
                old.lerp_(new, TARGET_RATE)

    def _rescale(self, returns: Tensor) -> None:
        """Adam moves a weight by about its rate, so returns in the hundreds would take it thousands
        of steps to reach. The last layer's rate is taken relative to the weights that they need."""
        hidden, last = self.optimizer.param_groups
        needed = (returns.square().mean() / last["params"][0].numel()).sqrt()
        last["lr"] = hidden["lr"] * max(1.0, needed.item())


def _returns(history: History) -> Tensor:
    settings, values = history.settings, history.next_values
    rewards, later = settings.reward_scale * history.progress.reward[:, 1:], values[:, -1]
    returns = torch.empty_like(values)
    for t in reversed(range(values.shape[1])):
        ahead = values[:, t].where(history.ends[:, t], values[:, t].lerp(later, LAMBDA))
        returns[:, t] = later = rewards[:, t] + settings.discount * ahead
    return returns
