"""Parts of the pathwise Hessian: its top eigenvalues, its trace, and the first action's block."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..backends.eager import AutogradRollout
from ..backends.simulator import Simulator
from ..core.declining import Attempt
from ..core.precision import Precision
from ..core.randomness import Purpose
from ..core.unfused import ASYMMETRIC, asymmetric
from ..spec.errors import UnsupportedError
from ..stats.covariance import Array
from ..stats.mean import Mean
from .pathwise import along, derivative, differentiating_twice, flat

LANCZOS_TOLERANCE = 1e-4


@dataclass
class HessianParts:
    """The fields are result variables, and None where the settings do not ask for one."""

    hessian_eigenvalues: Array | None
    hessian_trace: float | None
    hessian_trace_se: float | None
    action_hessian: Array | None


class Hessian:
    """The pathwise Hessian of the mean loss. Each product simulates the same trajectories anew."""

    def __init__(self, simulator: Simulator) -> None:
        self.simulator, self.problem, self.actor = (
            simulator,
            simulator.problem,
            simulator.problem.actor,
        )
        self.size = sum(self.actor.sizes)
        self._mixing = np.random.default_rng(0)
        self._earlier = torch.zeros(2, self.size, dtype=torch.float64, device="cpu")
        """A random combination of the vectors so far, and its product."""

    @cached_property
    def precision(self) -> Precision:
        return self.simulator.precision(self.simulator.keys(0, Purpose.HESSIAN)[0])[0]

    def eigenvalues(self, count: int) -> Array:
        from scipy.sparse.linalg import ArpackError, LinearOperator, eigsh

        if self.size <= max(2 * count + 1, 20):
            found = np.linalg.eigvalsh(np.stack([self.product(x) for x in np.eye(self.size)]))
        else:
            start = np.random.default_rng(self.problem.settings.seed).normal(size=self.size)
            operator = LinearOperator((self.size, self.size), self.product, dtype=np.float64)
            try:
                found, _ = eigsh(operator, count, which="LA", v0=start, tol=LANCZOS_TOLERANCE)
            except ArpackError as error:
                if self.product(start).any():
                    raise UnsupportedError("the Lanczos iteration did not converge") from error
                found = np.zeros(count)
        top = np.sort(found)[::-1][:count]
        return np.pad(top, (0, count - len(top)), constant_values=np.nan)

    def trace(self, probes: int) -> Mean:
        """Hutchinson's estimate, or the exact sum if that takes no more products."""
        if self.size <= probes:
            return Mean(sum(float(x @ self.product(x)) for x in np.eye(self.size)), 0.0)
        generator = np.random.default_rng(self.problem.settings.seed)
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
            raise UnsupportedError(ASYMMETRIC)
        self._earlier += self._mixing.normal() * pair
        return total

    def in_first_action(self) -> Array:
        """With the policy's feedback on later steps, and before any squash."""
        width = self.problem.adapter.width
        total = np.zeros((width, width))
        for rollout, loss in self._losses():
            if not rollout.distributions[0].gaussian:
                raise UnsupportedError("it needs Gaussian actions")
            mean = rollout.dist_params[0][0]
            with differentiating_twice():
                gradient = derivative(loss, [mean], create_graph=True)[0].flatten(1).sum(0)
                rows = [derivative(x, [mean], retain_graph=True)[0].sum(0) for x in gradient]
            total += torch.stack(rows).flatten(1).double().cpu().numpy()
        matrix = torch.from_numpy(_finite(total))
        u, v = torch.from_numpy(self._mixing.normal(size=(2, width)))
        if asymmetric(u, matrix @ u, v, matrix @ v, self.precision.loss):
            raise UnsupportedError(ASYMMETRIC)
        return total

    def _losses(self) -> Iterator[tuple[AutogradRollout, Tensor]]:
        """Each microbatch's share of the mean loss."""
        for block in range(self.problem.blocks):
            for key in self.simulator.keys(block, Purpose.HESSIAN):
                rollout = self.simulator.run_users_code(key)
                counted = rollout.loss[: max(self.problem.counted(block) - key.first, 0)]
                yield rollout, counted.sum() / self.problem.settings.trajectories


def _finite(x: Array) -> Array:
    if not np.isfinite(x).all():
        raise UnsupportedError("a trajectory's second derivative is not finite")
    return x


def hessian_parts(simulator: Simulator, skip_reason: str) -> tuple[HessianParts, list[str]]:
    """What the settings ask for, and a warning if any of it is left NaN."""
    hessian, settings = Hessian(simulator), simulator.problem.settings
    width, trace = simulator.problem.adapter.width, np.nan if settings.trace_probes else None
    parts = HessianParts(
        np.full(settings.eigenvalues, np.nan) if settings.eigenvalues else None,
        trace,
        trace,
        np.full((width, width), np.nan) if settings.action_hessian else None,
    )
    with Attempt() as attempt:
        if reason := skip_reason or hessian.precision.skip_reason("pathwise"):
            raise UnsupportedError(reason)
        if settings.eigenvalues:
            parts.hessian_eigenvalues = hessian.eigenvalues(settings.eigenvalues)
        if settings.trace_probes:
            mean = hessian.trace(settings.trace_probes)
            parts.hessian_trace, parts.hessian_trace_se = mean.value, mean.se
        if settings.action_hessian:
            parts.action_hessian = hessian.in_first_action()
    return parts, [f"the Hessian is unresolved: {attempt.failure}"] if attempt.failure else []
