"""Run the policy again on the observations it saw, and pull cotangents back to its parameters.

Each trajectory gets its own copy of the parameters under `vmap`, which is right for any module.
A copy is only a view until something needs its gradient, and linear layers never do: they run on
the shared weights, and their gradient is one contraction over time. So nothing has to be guessed
about a module, and each use of a weight takes the fastest path that is right for it.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from ..core.actor import Actor
from ..core.autograd import pull_back
from ..core.declining import Attempt, refusals_as
from ..core.distributions import ActionDistribution, DistParams, Gaussian
from ..core.torch_private import hooks_of
from ..core.trajectories import Trajectories, stack_steps
from ..core.trees import Tree, choose, refilled, tensors, tree_map
from ..spec.errors import UnsupportedError
from .audit import RouteAudit
from .layers import LinearCalls, Sums, contract

# Work on this many numbers at a time: a CPU wants them in cache, and a GPU wants few launches.
CHUNK_NUMBERS = {"cpu": 2**22, "cuda": 2**26}
LAYER_NUMBERS = {"cpu": 2**18, "cuda": 2**23}
MOST_ROWS = {"cpu": 2**12, "cuda": 2**17}
FEWEST_ROWS = 256
FEWEST_IN_A_CHUNK = 16
_NOT_ALONE = (
    "the policy's output for one observation changes with the rest of the batch, or from call to "
    "call, so a trajectory has no gradient of its own; return a mean and not a sample, remove "
    "batch statistics and dropout, freeze running averages, and carry any memory through "
    "initial_state"
)
_NO_SUM = (
    "the gradients of single trajectories do not add up to a plain backward pass through the "
    "policy; remove any hook or hand-written backward that clips or normalises over the batch"
)
# torch's only sign that such a checkpoint has dropped the gradients of the weights inside it.
_REENTRANT_WARNING = "None of the inputs have requires_grad"
_REENTRANT = (
    "the policy calls torch.utils.checkpoint with use_reentrant=True, which hides the weights "
    "inside it from autograd.grad; pass use_reentrant=False"
)


class Replay:
    """Per-trajectory gradients of a policy, for cotangents on its outputs."""

    def __init__(self, actor: Actor, trajectories: Trajectories, microbatches: int = 1) -> None:
        self.actor, self.trajectories, self.vectorized = actor, trajectories, True
        kind = "cpu" if actor.device.type == "cpu" else "cuda"
        widths = [max(p.shape, default=1) for p in actor.weights.values() if p.ndim <= 2]
        widths += [x.shape[2:].numel() for x in tensors(trajectories.observations)]
        rows = min(max(LAYER_NUMBERS[kind] // max(1, *widths), FEWEST_ROWS), MOST_ROWS[kind])
        # A recurrent policy takes one step of each trajectory in a call, and any other all steps.
        rows //= 1 if _remembers(trajectories) else trajectories.horizon
        most = max(CHUNK_NUMBERS[kind] // sum(actor.sizes), FEWEST_IN_A_CHUNK)
        self.chunk = max(min(4 * max(rows, 1), most) // microbatches, 1)
        self.compiled, self.microbatches = trajectories.compiled_policy, microbatches

    def chunks(self, cotangents: int = 1) -> Iterator[slice]:
        count, size = len(self.trajectories), self.chunk
        if self.compiled:  # It takes whole tiles, and needs memory for little but the gradients.
            most = CHUNK_NUMBERS["cpu"] // (cotangents * sum(self.actor.sizes))
            size = max(
                max(most // FEWEST_IN_A_CHUNK, 1) * FEWEST_IN_A_CHUNK // self.microbatches, 1
            )
        return (slice(k, min(k + size, count)) for k in range(0, count, size))

    @torch.no_grad()
    def log_probs(self) -> Tensor:
        """Of the samples, under the policy's present parameters, in float64."""
        whole, weights = self.trajectories, list(self.actor.weights.values())
        if self.compiled:
            with Attempt():
                dist_params = self.compiled.outputs(tensors(whole.policy_inputs), weights)
                base, samples = whole.distribution.base, whole.samples.double()
                terms = base.log_prob(tuple(x.double() for x in dist_params), samples)
                return torch.where(whole.alive, terms.reshape(*whole.alive.shape, -1).sum(2), 0.0)
        parts = (self.trajectories[rows] for rows in self.chunks())
        found = [
            _over_time(self.actor, x, (x.observations, x.memories, (x.samples,), x.ends), _log_prob)
            for x in parts
        ]
        return torch.where(self.trajectories.alive, torch.cat([x for (x,) in found]), 0.0)

    def total(self, cotangent: DistParams) -> Tensor:
        """The sum of all trajectories' gradients, which takes only one plain backward pass."""
        replayed, total = self.linearised()
        if not _agree(replayed, self.trajectories):
            raise ValueError(_NOT_ALONE)
        return total(cotangent)

    def linearised(self) -> tuple[DistParams, Callable[[DistParams], Tensor]]:
        """The outputs under the present parameters, and `total` for a cotangent on those."""
        replayed = self._plain(self.trajectories.policy_inputs)
        return replayed, lambda cotangent: self.actor.flatten(self._pull_back(replayed, cotangent))

    def gradients(self, rows: slice, cotangents: Sequence[DistParams], out: Tensor) -> None:
        """Fill `out`, which is [cotangent, trajectory, parameter]."""
        chunk, cotangents = self.trajectories[rows], [tuple(x[rows] for x in c) for c in cotangents]

        def plain(k: int, some: Tensor) -> Sequence[Tensor | None]:
            inputs, cotangent = tree_map(lambda x: x[some], (chunk.policy_inputs, cotangents[k]))
            return self._pull_back(self._plain(inputs), cotangent)

        def fills(name: str, route: Callable[..., None]) -> bool:
            audit = RouteAudit(self.actor, (name, len(cotangents), chunk.ends is None))
            if not audit.failed:
                with Attempt():
                    route(chunk, cotangents, out)
                    return audit.passes(out, plain)
            return False

        if self.compiled and fills("native", self._natively):
            return
        self.compiled = None
        self.vectorized = self.vectorized and fills("vmap", self._together)
        if not self.vectorized and not fills("one by one", self._one_by_one):
            raise ValueError(_NO_SUM)

    def _plain(self, inputs: Tree) -> DistParams:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", _REENTRANT_WARNING)
            try:
                return _over_time(self.actor, self.trajectories, inputs)
            except UserWarning as warning:
                if str(warning).startswith(_REENTRANT_WARNING):
                    raise ValueError(_REENTRANT) from None
                raise

    def _pull_back(self, replayed: DistParams, cotangent: DistParams) -> Sequence[Tensor | None]:
        weights = list(self.actor.weights.values())
        with ExitStack() as undo:
            # A window ends with a backward pass into `.grad`, and a weight's hooks must act once.
            for hooks in map(hooks_of, () if self.trajectories.ends is None else weights):
                undo.callback(hooks.update, dict(hooks))
                hooks.clear()
            return pull_back(replayed, cotangent, weights)

    def _natively(self, chunk: Trajectories, cotangents: Sequence[DistParams], out: Tensor) -> None:
        assert chunk.compiled_policy is not None
        weights = list(self.actor.weights.values())
        chunk.compiled_policy.gradients(tensors(chunk.policy_inputs), weights, cotangents, out)

    @refusals_as(UnsupportedError)
    def _together(self, chunk: Trajectories, cotangents: Sequence[DistParams], out: Tensor) -> None:
        weights = self.actor.weights
        copies = {
            name: p.detach().expand(len(chunk), *p.shape).requires_grad_()
            for name, p in weights.items()
        }
        linear, inputs = LinearCalls(self.actor), chunk.policy_inputs

        def trajectory(leaves: list[Tensor]) -> DistParams:
            return _over_time(self.actor, chunk, refilled(inputs, leaves))

        replayed = linear.run(trajectory, copies, tensors(inputs))
        if not _agree(replayed, chunk):
            raise UnsupportedError("the policy gives other outputs under vmap")
        layers, seen = [call.layer for call in linear.calls], [call.input for call in linear.calls]
        targets = [*weights.values(), *copies.values(), *(call.output for call in linear.calls)]
        for k, cotangent in enumerate(cotangents):
            found = pull_back(replayed, cotangent, targets)
            if any(gradient is not None for gradient in found[: len(weights)]):
                raise UnsupportedError("a parameter was reached through an alias")
            sums = Sums(dict(zip(weights, out[k].split(self.actor.sizes, 1), strict=True)))
            contract(layers, seen, found[2 * len(weights) :], sums)
            for name, gradient in zip(weights, found[len(weights) :], strict=False):
                if gradient is not None:
                    sums.add(name, gradient)
            sums.close()

    def _one_by_one(
        self, chunk: Trajectories, cotangents: Sequence[DistParams], out: Tensor
    ) -> None:
        """Plain autograd on the policy alone, for the modules that `vmap` cannot run."""
        outputs = []
        for row in range(len(chunk)):
            rows = slice(row, row + 1)
            replayed = self._plain(chunk[rows].policy_inputs)
            outputs.append(tuple(part.detach() for part in replayed))
            for k, cotangent in enumerate(cotangents):
                own = tuple(part[rows] for part in cotangent)
                out[k, row] = self.actor.flatten(self._pull_back(replayed, own))
        if not _agree(tuple(torch.cat(part) for part in zip(*outputs, strict=True)), chunk):
            raise ValueError(_NOT_ALONE)


def _remembers(trajectories: Trajectories) -> bool:
    """Whether gradients can flow through the policy's memory. A step counter has none."""
    return any(x.is_floating_point() for x in tensors(trajectories.memories))


def _output(distribution: ActionDistribution, dist_params: DistParams, *_: Tensor) -> DistParams:
    return dist_params


def _log_prob(
    distribution: ActionDistribution, dist_params: DistParams, sample: Tensor
) -> DistParams:
    base = distribution.base
    if isinstance(base, Gaussian):  # Differences of it are small, so every digit counts.
        dist_params, sample = tuple(part.double() for part in dist_params), sample.double()
    return (base.log_prob(dist_params, sample).reshape(len(sample), -1).sum(1).double(),)


def _over_time(
    actor: Actor, chunk: Trajectories, inputs: Tree, read: Callable[..., DistParams] = _output
) -> DistParams:
    """What `read` makes of each step's distribution, as [trajectory, step, ...]."""
    observations, memories, drawn, ends = inputs
    rows, steps = len(tensors(observations)[0]), chunk.horizon
    if not _remembers(chunk):
        observations, memories, drawn = tree_map(lambda x: x.flatten(0, 1).clone(), inputs[:3])
        *decided, _ = actor.forward(observations, memories, rows * steps, *drawn)
        return tuple(part.unflatten(0, (rows, steps)) for part in read(*decided, *drawn))
    first = tree_map(lambda x: x[:, 0], memories)
    memory, found = actor.initial_memory(rows) if chunk.learned_memory else first, []
    for t in range(steps):
        observation, sample = tree_map(lambda x, t=t: x[:, t].clone(), (observations, drawn))
        *decided, memory = actor.forward(observation, memory, rows, *sample)
        found.append(read(*decided, *sample))
        if ends is not None:
            memory = tree_map(partial(choose, ends[:, t]), actor.initial_memory(rows), memory)
    return stack_steps(found)  # type: ignore[no-any-return]


def _agree(replayed: DistParams, chunk: Trajectories) -> bool:
    """The replay batches rows differently, so it agrees only if the policy treats each alone."""
    differs = torch.zeros_like(chunk.alive)
    for part, recorded in zip(replayed, chunk.dist_params, strict=True):
        size = choose(chunk.alive, recorded, 0.0).abs().nan_to_num(0, 0).flatten(1).amax(1)
        precision = torch.finfo(recorded.dtype).eps ** 0.5
        error = (part.detach() - recorded).abs().reshape(*differs.shape, -1).nan_to_num(0).amax(2)
        differs |= error > precision * (size[:, None] + 1e-2)
    # Chaos can make a few observations so large that rounding alone changes the output.
    return bool((differs & chunk.alive).sum() <= 0.02 * chunk.alive.sum())
