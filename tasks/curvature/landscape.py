"""Optional views of the loss around the parameters: a profile, and parts of the Hessian."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backends.simulator import Simulation
from ..core.distributions import Gaussian
from ..core.randomness import Purpose
from ..core.trajectories import AutogradRollout
from ..spec.errors import UnsupportedError
from ..stats.covariance import Array
from ..tools.unfused import ASYMMETRIC, asymmetric, unfused
from .block import record
from .differences import losses_at
from .pathwise import along, derivative, differentiating_twice, flat
from .precision import Precision, precision_of
from .score import natural_step
from .trust import Mean

LANCZOS_TOLERANCE = 1e-4


class UntrustedError(Exception):
    """The second derivative cannot be relied on."""


def profile(
    simulation: Simulation, direction: Tensor, step: float, microbatches: int
) -> dict[str, Any]:
    """The mean loss on shared noise, from half a step back to well past the predicted minimum."""
    blocks = [
        simulation.microbatches(simulation.key(block, Purpose.PROFILE), microbatches)
        for block in range(simulation.blocks)
    ]
    if not math.isfinite(step) or step == 0:
        step = natural_step(simulation.actor, record(simulation, blocks[0]), direction)
    points = simulation.settings.profile
    offsets = (max(round((points - 1) / 6), 1) - np.arange(points)) * (3 * step / (points - 1))

    def losses(offset: float) -> Array:
        parts = [losses_at(simulation, keys, offset * direction) for keys in blocks]
        return torch.cat(parts)[: simulation.settings.trajectories].cpu().numpy()

    offsets = np.sort(offsets)
    table = np.stack([losses(float(offset)) for offset in offsets])
    centre = table[np.flatnonzero(offsets == 0)[0]]
    table = table[:, np.isfinite(centre)]
    return {
        "profile_offset": offsets,
        "profile_loss": table.mean(1),
        "profile_se": [Mean.of(row - centre[np.isfinite(centre)]).se for row in table],
    }


class Hessian:
    """The pathwise Hessian of the mean loss. Each product simulates the same trajectories anew."""

    def __init__(self, simulation: Simulation, microbatches: int) -> None:
        self.simulation, self.microbatches = simulation, microbatches
        self.actor, self.size = simulation.actor, sum(simulation.actor.sizes)
        self._mixing = np.random.default_rng(0)
        self._earlier = torch.zeros(2, self.size, dtype=torch.float64, device="cpu")
        """A random combination of the vectors so far, and its product."""

    @cached_property
    def precision(self) -> Precision:
        key = self.simulation.key(0, Purpose.HESSIAN)
        return precision_of(
            self.simulation, self.simulation.microbatches(key, self.microbatches)[0]
        )

    def eigenvalues(self, count: int) -> Array:
        from scipy.sparse.linalg import ArpackError, LinearOperator, eigsh

        if self.size <= max(2 * count + 1, 20):
            found = np.linalg.eigvalsh(np.stack([self.product(x) for x in np.eye(self.size)]))
        else:
            start = np.random.default_rng(self.simulation.settings.seed).normal(size=self.size)
            operator = LinearOperator((self.size, self.size), self.product, dtype=np.float64)
            try:
                found, _ = eigsh(operator, count, which="LA", v0=start, tol=LANCZOS_TOLERANCE)
            except ArpackError as error:
                if self.product(start).any():
                    raise UntrustedError("the Lanczos iteration did not converge") from error
                found = np.zeros(count)
        top = np.sort(found)[::-1][:count]
        return np.pad(top, (0, count - len(top)), constant_values=np.nan)

    def trace(self, probes: int) -> Mean:
        """Hutchinson's estimate, or the exact sum if that takes no more products."""
        if self.size <= probes:
            return Mean(sum(float(x @ self.product(x)) for x in np.eye(self.size)), 0.0)
        generator = np.random.default_rng(self.simulation.settings.seed)
        signs = (generator.choice([-1.0, 1.0], self.size) for _ in range(probes))
        samples = np.array([x @ self.product(x) for x in signs])
        return Mean(float(samples.mean()), Mean.of(samples).se)

    def product(self, vector: Array) -> Array:
        weights = list(self.actor.weights.values())
        parts = list(self.actor.unflatten(torch.tensor(vector.ravel())).values())
        total = np.zeros(self.size)
        for _, loss in self._losses():
            with differentiating_twice():
                total += flat(along(loss, weights, parts), weights).double().cpu().numpy()
        pair = torch.from_numpy(np.stack([vector.ravel(), _finite(total)]))
        if asymmetric(self._earlier[0], self._earlier[1], pair[0], pair[1], self.precision.loss):
            raise UntrustedError(ASYMMETRIC)
        self._earlier += self._mixing.normal() * pair
        return total

    def in_first_action(self) -> Array:
        """With the policy's feedback on later steps, and before any squash."""
        width = self.simulation.adapter.width
        total = np.zeros((width, width))
        for trace, loss in self._losses():
            if not isinstance(trace.distribution.base, Gaussian):
                raise UntrustedError("it needs Gaussian actions")
            mean = trace.heads[0][0]
            with differentiating_twice():
                gradient = derivative(loss, [mean], create_graph=True)[0].flatten(1).sum(0)
                rows = [derivative(x, [mean], retain_graph=True)[0].sum(0) for x in gradient]
            total += torch.stack(rows).flatten(1).double().cpu().numpy()
        matrix = torch.from_numpy(_finite(total))
        u, v = torch.from_numpy(self._mixing.normal(size=(2, width)))
        if asymmetric(u, matrix @ u, v, matrix @ v, self.precision.loss):
            raise UntrustedError(ASYMMETRIC)
        return total

    def _losses(self) -> Iterator[tuple[AutogradRollout, Tensor]]:
        """Each piece's share of the mean loss."""
        simulation = self.simulation
        for block in range(simulation.blocks):
            for key in simulation.microbatches(
                simulation.key(block, Purpose.HESSIAN), self.microbatches
            ):
                start = simulation.start(key)
                with unfused():
                    trace = simulation.roll(start)
                kept = trace.loss[: max(simulation.kept(block) - key.first, 0)]
                yield trace, kept.sum() / simulation.settings.trajectories


def _finite(x: Array) -> Array:
    if not np.isfinite(x).all():
        raise UntrustedError("a trajectory's second derivative is not finite")
    return x


def hessian_values(hessian: Hessian, skip_reason: str) -> tuple[dict[str, Any], list[str]]:
    """The Hessian's variables that the settings ask for, and warnings for those left NaN."""
    settings, width = hessian.simulation.settings, hessian.simulation.adapter.width
    values: dict[str, Any] = {}
    if settings.eigenvalues:
        values["hessian_eigenvalues"] = np.full(settings.eigenvalues, np.nan)
    if settings.trace_probes:
        values["hessian_trace"] = values["hessian_trace_se"] = np.nan
    if settings.action_hessian:
        values["action_hessian"] = np.full((width, width), np.nan)
    try:
        if values and (skip_reason := skip_reason or hessian.precision.skip_reason("pathwise")):
            raise UntrustedError(skip_reason)
        if settings.eigenvalues:
            values["hessian_eigenvalues"] = hessian.eigenvalues(settings.eigenvalues)
        if settings.trace_probes:
            trace = hessian.trace(settings.trace_probes)
            values["hessian_trace"], values["hessian_trace_se"] = trace.value, trace.se
        if settings.action_hessian:
            values["action_hessian"] = hessian.in_first_action()
    except (UntrustedError, UnsupportedError) as error:
        return values, [f"the Hessian is unresolved: {error}"]
    return values, []
