"""The stages of a routing analysis, so that it runs through the same graph, store and training."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from ..core.contexts import isolated
from ..core.devices import device_name
from ..core.randomness import BatchKey, Purpose, Stream, seed_globals
from ..core.snapshots import Snapshots
from ..spec.results import Result
from ..spec.settings import Settings
from ..spec.stages import Analysis
from ..stats.covariance import RunningCovariance
from .gradients import Instances, Sample, sample
from .graphs import Graphs

_USED = {"trajectories", "block", "seed", "baseline", "clip", "keep_gradients"}
# Whatever these ask for, routing has one estimator, no curvature, no step and no simulator.
_MOOT = {"estimators", "curvature", "step_search", "direction", "backend", "compile", "check"}


def _spread(samples: Tensor) -> RunningCovariance:
    """Of the rows of `[count, size]`, or of scalars `[count]`."""
    rows = samples.double().reshape(len(samples), math.prod(samples.shape[1:])).numpy()
    mean = rows.sum(0) / max(len(rows), 1)
    square = np.square(rows - mean).sum()
    return RunningCovariance(len(rows), mean[None], square.reshape(1, 1, 1), (0, len(mean)))


def _mean(spread: RunningCovariance) -> float:
    return float(spread.mean[0, 0]) if spread.count else math.nan


def _variance(spread: RunningCovariance) -> float:
    return float(spread.covariance[0, 0])


@dataclass(frozen=True)
class TourStats:
    """Blocks of tours, summed up. Each of `spreads` is over tours or over instances."""

    spreads: dict[str, RunningCovariance]
    greedy_tour: np.ndarray
    kept: tuple[tuple[np.ndarray, np.ndarray], ...]

    def merge(self, other: Self) -> Self:
        spreads = {name: own.merge(other.spreads[name]) for name, own in self.spreads.items()}
        return type(self)(spreads, self.greedy_tour, self.kept + other.kept)


class RoutingAnalysis(Analysis):
    """Every block draws the same number of tours, at least 2, of each instance."""

    def __init__(self, env: Instances, policy: nn.Module, settings: Settings) -> None:
        self.env, self.policy, self.settings = env, policy, settings
        self.parameters = [p for p in policy.parameters() if p.requires_grad]
        if not self.parameters:
            raise ValueError("the policy has no trainable parameters")
        if "score" not in (settings.estimators or ["score"]):
            raise ValueError(f"routing has only the `score` estimator, found {settings.estimators}")
        self.blocks = math.ceil(settings.trajectories / settings.block)
        self.tours = max(2, math.ceil(settings.trajectories / self.blocks / env.graphs.instances))

    def rollout(self, blocks: range, failures: object = ()) -> TourStats:
        (block,) = blocks
        draw = BatchKey(self.settings.seed, block, Purpose.GRADIENT, self.tours)
        start, noise = (
            torch.Generator().manual_seed(draw.integer(stream))
            for stream in (Stream.START, Stream.ACTIONS)
        )
        graphs = self.env.draw(start) if self.env.fresh else self.env.graphs
        device = self.parameters[0].device
        with isolated(device, Snapshots(), self.policy):
            seed_globals(draw.integer(Stream.GLOBAL_STEPS), device)
            drawn = sample(self.env, graphs, self.policy, self.tours, self.settings.baseline, noise)
        return self._tally(graphs, drawn)

    def _tally(self, graphs: Graphs, drawn: Sample) -> TourStats:
        valid, greedy_valid = drawn.length.isfinite(), drawn.greedy_length.isfinite()
        loss = graphs.loss(drawn.length)
        gradient = drawn.gradient.flatten(0, 1)
        samples = {
            "instance_loss": loss.mean(0),
            "instance_loss_variance": loss.var(0),
            "feasible": drawn.feasible,
            "length": drawn.length[valid],
            "greedy_length": drawn.greedy_length[greedy_valid],
            "valid_gradient": drawn.gradient[valid],
            "invalid_gradient": drawn.gradient[~valid],
        }
        if self.settings.clip is not None:
            excess = gradient.norm(dim=1, keepdim=True) / self.settings.clip
            samples["clipped"] = excess > 1
            samples["clipped_gradient"] = gradient / excess.clamp(min=1)
            samples["removed_gradient"] = gradient - samples["clipped_gradient"]
        kept = ((loss.flatten().numpy(), gradient.numpy()),) * self.settings.keep_gradients
        tour = torch.where(greedy_valid[:, None], drawn.greedy_tour.double(), math.nan)
        spreads = {name: _spread(rows) for name, rows in samples.items()}
        return TourStats(spreads, tour.numpy(), kept)

    def finish(self, estimate: TourStats, samples: object) -> Result:
        of = estimate.spreads
        valid, invalid = of["valid_gradient"], of["invalid_gradient"]
        gradient, instances = valid.merge(invalid), of["instance_loss"].count
        count = gradient.count
        # Fixed instances add no sampling error; fresh ones do, and their tours are correlated.
        loss_variance = (
            _variance(of["instance_loss"]) / instances
            if self.env.fresh
            else _mean(of["instance_loss_variance"]) / count
        )
        values: dict[str, object] = {
            "loss": _mean(of["instance_loss"]),
            "loss_se": math.sqrt(loss_variance),
            "trajectory_count": count,
            "parameter_count": gradient.mean.size,
            "simulator_steps": count * self.env.graphs.cities,
            "warnings": "\n".join(self._warnings(_mean(of["feasible"]))),
            "gradient": gradient.mean,
            "gradient_norm": np.linalg.norm(gradient.mean, axis=1),
            "variance": [_variance(gradient)],
            "alpha": [0.0],
            "backend": "eager",
            "backend_note": "",
            "device_name": device_name(self.parameters[0].device),
            "recommended": "score",
            "verdict": "Tours are discrete, so only the score estimator applies.",
            "valid_fraction": valid.count / count,
            "tour_length": _mean(of["length"]),
            "valid_variance": _variance(valid),
            "invalid_variance": _variance(invalid),
            "greedy_valid_fraction": of["greedy_length"].count / instances,
            "greedy_length": _mean(of["greedy_length"]),
        }
        if not self.env.fresh:
            values["greedy_tour"] = estimate.greedy_tour
        if "clipped" in of:
            removed = of["removed_gradient"]
            values["clipped_gradient"] = of["clipped_gradient"].mean
            values["clipped_variance"] = [_variance(of["clipped_gradient"])]
            values["clip_fraction"] = [_mean(of["clipped"])]
            values["clip_bias_squared"] = [
                np.square(removed.mean).sum() - _variance(removed) / count
            ]
        if estimate.kept:
            losses, gradients = map(np.concatenate, zip(*estimate.kept, strict=True))
            values |= {"trajectory_loss": losses, "score_gradients": gradients}
        return Result(values, {"estimator": ["score"]})

    def _warnings(self, feasible: float) -> list[str]:
        lines = []
        if feasible < 1:
            lines.append(
                f"{1 - feasible:.0%} of the instances are infeasible: no choice of edges leaves "
                "and enters each city once. Their tours are invalid and their gradient is 0."
            )
        ignored = [
            name
            for name, field in Settings.model_fields.items()
            if name not in _USED | _MOOT and getattr(self.settings, name) != field.default
        ]
        if ignored:
            lines.append(f"These settings have no effect on routing: {', '.join(ignored)}.")
        return lines
