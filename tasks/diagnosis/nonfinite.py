"""Find the step and the operation that create a NaN or an infinity.

Code often makes NaNs that it then discards. So an operation is blamed only if the trajectory comes
out finite once that operation's results are made finite.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..adapters.jax import WatchedOperation
from ..core.autograd import nodes_behind
from ..core.trees import tensors
from .experiment import Experiment, Trial
from .faults import Fault
from .signals import finite, first, largest
from .survey import Survey
from .watches import KernelWatch

MOST_SUSPECTS = 12
_WHERE = "Guard its input, not its result: `where` does not stop a NaN on the way back."
_ROOT = "Use a safe square root, such as (x.clip(min=0) + 1e-12) ** 0.5, also inside a norm."
_DIVISION = "Keep the divisor away from 0, as in x / y.clip(min=1e-9)."
_OVERFLOW = "Bound its argument, or use a stable form such as softplus or logsumexp."
_SINGULAR = "The matrix is singular there. Add a small multiple of the identity."
_REMEDIES = {
    **dict.fromkeys(("sqrt", "rsqrt", "pow", "hypot", "linalg_vector_norm", "std"), _ROOT),
    **dict.fromkeys(("div", "reciprocal"), _DIVISION),
    **dict.fromkeys(("log", "log2", "log10", "log1p"), "Clamp its argument above 0."),
    **dict.fromkeys(("acos", "asin", "atanh"), "Clamp its argument to ±(1 - 1e-6)."),
    **dict.fromkeys(("exp", "expm1", "cosh", "sinh"), _OVERFLOW),
    "atan2": "Keep its two arguments from being 0 together.",
    **dict.fromkeys(("linalg_solve_ex", "linalg_inv_ex", "linalg_cholesky_ex"), _SINGULAR),
    **dict.fromkeys(("linalg_solve_triangular", "linalg_slogdet", "linalg_qr"), _SINGULAR),
    **dict.fromkeys(("triangular_solve", "cholesky", "lu"), _SINGULAR),
}
_SPECTRAL = ("linalg_svd", "linalg_eigh", "linalg_eig", "svd", "eigh")
_REPEATED = (
    "Its derivative divides by the gaps between the singular values or eigenvalues, so repeated "
    "values make it infinite, as in a multiple of the identity. Add a small diagonal of unequal "
    "entries, or use only the values (svdvals, eigvalsh)."
)
_DIVERGES = "Shorten the time step, bound the actions with `squash`, or end such episodes."


class _Origin(NamedTuple):
    line: str
    """The innermost, which may be a built-in environment's."""
    source: str
    operation: str
    backward: bool

    def described(self, source: str) -> str:
        place = f" ({self.line})" if self.line != source else ""
        return f"{'the derivative of ' * self.backward}`{self.operation}`{place}"


def nonfinite_fault(experiment: Experiment, survey: Survey | None, count: int, total: int) -> Fault:
    """`count` of the `total` trajectories of all blocks are lost, some of them in this one."""
    base = experiment.base
    backward = bool(base.loss.isfinite().all())
    if survey and backward:
        bad = ~torch.cat([survey.adjoints.inputs, survey.cotangent], 2).isfinite()
        steps = experiment.horizon - 1 - first((bad.any(2) & survey.lost).flip(0))
        row = int(steps.where(survey.lost, -2).argmax())
        entries = experiment.entries.state if experiment.open_state else []
    else:
        bad, entries = _broken(base, base), experiment.output_entries[:-1]
        steps = first(bad.any(2) & base.alive & ~base.loss.isfinite())
        row = int(steps.argmin())
    step = int(steps[row]) if steps[row] >= 0 else None

    origins, made_at = _origins(experiment, row, backward, None if backward else step)
    step = step if made_at is None else made_at
    column = len(entries) if step is None else int(first(bad[step, row]))
    name, number = entries[column] if column < len(entries) else ("", None)

    what = "gradient, though the loss is finite" if backward else "loss"
    sentences = [f"{count} of {total} trajectories have a NaN or infinite {what}."]
    remedy = "Look there for a square root, norm, acos or division at the edge of its domain."
    if not origins:
        half = "backward" if backward else "forward"
        sentences.append(
            f"It arises in the {half} pass, but no operation was found to make it, so look "
            "in foreign code such as a kernel, or for a NaN that the simulator stores."
        )
    else:
        *others, origin = origins
        also = "".join(f", and also by {x.described(origin.source)}" for x in others)
        sentences.append(f"It is made by {origin.described(origin.source)}{also}.")
        remedy = _REMEDIES.get(origin.operation, "Keep that operation's inputs within its domain.")
        if origin.backward and origin.operation in _SPECTRAL:
            remedy = _REPEATED
        remedy += f" {_WHERE}" if backward else ""
    if name:
        sentences.append(f"It first shows in {'the adjoint of ' * backward}{name}.")
    shown = "state" if experiment.entries.state else "observation"
    if not backward and step and (size := _runaway(getattr(base.before, shown)[: step + 1, row])):
        sentences.append(f"By then the {shown} has grown to {size:.2g}: the simulation diverges.")
        remedy = _DIVERGES
    source = origins[-1].source if origins else ""
    return Fault(
        "nonfinite", " ".join(sentences), remedy, step, experiment.trajectory(row), number, source
    )


def _broken(trial: Trial, base: Trial) -> Tensor:
    """What the steps give that is not finite. What is so from the start is a limit or the like."""
    left = [x.where(x0[:1].isfinite(), 0.0) for x, x0 in zip(trial.after, base.before, strict=True)]
    return ~torch.cat([*left, trial.decisions, trial.costs[..., None]], 2).isfinite()


def _runaway(values: Tensor) -> float:
    sizes = largest(finite(values))
    return sizes[-1].item() if sizes[-1] > 1e8 * (1 + sizes[0]) else 0.0


def _origins(
    experiment: Experiment, row: int, backward: bool, last: int | None
) -> tuple[list[_Origin], int | None]:
    """The operations to blame, and the step in which the last acts on this row, if known."""

    def cured(watch: _Watch) -> bool:
        steps = None if last is None else last + 1
        trial = experiment.run(steps=steps, graph=backward, watch=watch)
        if not backward:
            return not _broken(trial, experiment.base)[-1, row].any()
        weights = experiment.problem.actor.weights.values()
        outputs = tensors([outputs for outputs, _ in trial.taken])
        with torch.enable_grad():
            loss = trial.attached[-1][:, row].sum()
        nodes_behind([loss])  # The watch touches each node, and only a walked graph survives that.
        with watch:
            found = torch.autograd.grad(loss, [*outputs, *weights], materialize_grads=True)
        if watch.in_weights is None:
            watch.in_weights = all(x[row].isfinite().all() for x in found[: len(outputs)])
        counted = (
            found[len(outputs) :] if watch.in_weights else [x[row] for x in found[: len(outputs)]]
        )
        return all(x.isfinite().all() for x in counted)

    if cured(seen := _Watch(experiment, row)):  # The rollout does not repeat.
        return [], None

    def cures(origins: Collection[_Origin]) -> bool:
        watch = _Watch(experiment, row, origins, seen.in_weights)
        found = cured(watch)
        for origin, steps in watch.origins.items():
            seen.origins.setdefault(origin, steps)
        seen.from_finite |= watch.from_finite
        return found

    suspects = [x for x in seen.origins if x in seen.from_finite]
    needed = next(([x] for x in suspects[:MOST_SUSPECTS] if cures([x])), [])
    # Mending one NaN can uncover the next, which until then only passed it on.
    tried: list[_Origin] = []
    while not needed:
        # One that only turns another's infinity into a NaN is the last to be suspected.
        rest = [x for x in seen.origins if x not in tried]
        if not rest:
            return [], None
        tried += [x for x in rest if x in seen.from_finite] or rest
        needed = tried if cures(tried) else []
    for origin in needed[::-1] if needed[1:] else ():
        if cures(others := [x for x in needed if x != origin]):
            needed = others
    steps = seen.origins[needed[-1]]
    return needed, (max(steps) if backward else min(steps)) if steps else None


class _Watch(KernelWatch):
    """Notes the operations that make a NaN or an infinity, and makes those in `mended` give 1."""

    def __init__(
        self,
        experiment: Experiment,
        row: int,
        mended: Collection[_Origin] = (),
        in_weights: bool | None = None,
    ) -> None:
        super().__init__(experiment, range(experiment.horizon))
        self.row, self.mended = row, mended
        self.in_weights = in_weights
        """Whether only the last pull-back, into the policy's weights, is not finite."""
        self.origins: dict[_Origin, list[int]] = {}
        """With the steps in which each surely acts on the row."""
        self.from_finite: set[_Origin] = set()

    def follows(self, arguments: Sequence[Tensor], results: Sequence[Tensor]) -> bool:
        def own(xs: Sequence[Tensor]) -> list[Tensor]:
            return [x[self.row] if x.shape[:1] == (self.experiment.rows,) else x for x in xs]

        passes_on = self.origins and any(x.isnan().any() for x in own(arguments))
        return not passes_on and not all(x.isfinite().all() for x in own(results))

    def see(self, operation: WatchedOperation) -> list[Tensor] | None:
        origin = _Origin(operation.line, operation.source, operation.name, operation.backward)
        made = [self._made(origin, operation, x) for x in operation.outputs]
        if origin not in self.mended:
            return None
        return [x.masked_fill(new, 1) for x, new in zip(operation.outputs, made, strict=True)]

    def _made(self, origin: _Origin, operation: WatchedOperation, x: Tensor) -> Tensor:
        """Where this result is not finite, and has not merely inherited that."""
        rows, new, new_nan = self.experiment.rows, ~x.isfinite(), x.isnan()
        if not new.any():
            return new
        by_row = x.shape[:1] == (rows,)

        def inherited(bad: Tensor) -> Tensor:
            if operation.pointwise:
                return bad.to(x.device)
            if by_row and bad.shape[:1] == (rows,):
                return bad.reshape(rows, -1).any(1).reshape(rows, *[1] * (x.ndim - 1))
            return bad.any()

        for given in operation.inputs:
            new, new_nan = new & ~inherited(~given.isfinite()), new_nan & ~inherited(given.isnan())
        if (new[self.row] if by_row else new).any():
            self.from_finite.add(origin)
        new |= new_nan
        if (new[self.row] if by_row else new).any():
            self.origins.setdefault(origin, []).extend([operation.step] if by_row else [])
        return new
