"""Run the policy again on a tape's observations, and pull cotangents back to its parameters.

Each trajectory gets its own copy of the parameters under `vmap`, which is right for any module.
A copy is only a view until something needs its gradient, and linear layers never do: they run on
the shared weights, and their gradient is one contraction over time. So nothing has to be guessed
about a module, and each use of a weight takes the fastest path that is right for it.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ..backends.recording.step import Recording
from ..core.actor import Actor
from ..core.autograd import pull_back
from ..core.declining import Attempt, refusals_as
from ..core.distributions import ActionDistribution, DistParams, Gaussian
from ..core.trajectories import Trajectories, stack_steps
from ..core.trees import Tree, choose, refilled, tensors, tree_map
from ..spec.errors import UnsupportedError
from .layers import LinearCalls, Sums, contract
from .tiles import Tiles

# Work on this many numbers at a time: a CPU wants them in cache, and a GPU wants few launches.
CHUNK_NUMBERS = {"cpu": 2**22, "cuda": 2**26}
TILE_NUMBERS = {"cpu": 2**18, "cuda": 2**23}
TILE_ROWS = {"cpu": 2**12, "cuda": 2**17}
FEWEST_ROWS = 256
TILES_IN_A_CHUNK = 4
FEWEST_IN_A_CHUNK = 16


class Replay:
    """Per-trajectory gradients of a policy on one tape, for cotangents on its heads."""

    def __init__(self, actor: Actor, trajectories: Trajectories, microbatches: int = 1) -> None:
        self.actor, self.trajectories, self.microbatches = actor, trajectories, microbatches
        self.kind = "cpu" if actor.device.type == "cpu" else "cuda"
        widths = [max(p.shape, default=1) for p in actor.weights.values() if p.ndim <= 2]
        widths += [x.shape[2:].numel() for x in tensors(trajectories.observations)]
        rows = max(TILE_NUMBERS[self.kind] // max(1, *widths), FEWEST_ROWS)
        self.rows = max(min(rows, TILE_ROWS[self.kind]) // microbatches, 1)
        self.tiles: Tiles | None = None
        self.vectorized = True

    def record(self, channels: int, compile: bool, step: Recording | None) -> None:
        """Prepare the fastest route, if the policy allows it."""
        if not _remembers(self.trajectories):
            steps = self.trajectories.alive.shape[1]
            rows = self.rows if compile else min(self._size() * steps, self.rows // steps * steps)
            with Attempt():
                self.tiles = Tiles(
                    self.actor, self.trajectories, rows or self.rows, channels, compile, step
                )

    @property
    def compile_failure(self) -> str:
        return self.tiles.kernel.failure if self.tiles else ""

    def chunks(self) -> Iterator[slice]:
        size, count = self._size(), len(self.trajectories)
        return (slice(first, min(first + size, count)) for first in range(0, count, size))

    @torch.no_grad()
    def log_probs(self) -> Tensor:
        """Of the tape's samples under the policy's present parameters, in float64."""
        size = (
            self.rows
            if _remembers(self.trajectories)
            else max(self.rows // self.trajectories.alive.shape[1], 1)
        )
        parts = [self.trajectories[k : k + size] for k in range(0, len(self.trajectories), size)]
        found = [
            _over_time(self.actor, x, (x.observations, x.memories, (x.samples,)), _log_prob)[0]
            for x in parts
        ]
        return torch.where(self.trajectories.alive, torch.cat(found), 0.0)

    def gradients(self, rows: slice, cotangents: Sequence[DistParams], out: Tensor) -> None:
        """Fill `out`, which is [channel, trajectory, parameter]."""
        trajectories, cotangents = (
            self.trajectories[rows],
            [tuple(x[rows] for x in c) for c in cotangents],
        )
        columns = dict(zip(self.actor.weights, out.split(self.actor.sizes, 2), strict=True))
        if self.tiles:
            with Attempt(), refusals_as(UnsupportedError):
                heads = self.tiles.gradients(trajectories, cotangents, columns)
                if _agree(heads, trajectories):
                    return None
            self.tiles = None
        if self.vectorized:
            with Attempt(), refusals_as(UnsupportedError):
                return self._together(trajectories, cotangents, columns)
            self.vectorized = False
        return self._one_by_one(trajectories, cotangents, columns)

    def _size(self) -> int:
        """How many trajectories a chunk has."""
        size = max(CHUNK_NUMBERS[self.kind] // sum(self.actor.sizes), FEWEST_IN_A_CHUNK)
        size = min(max(size // self.microbatches, 1), len(self.trajectories))
        if _remembers(self.trajectories):
            return min(size, self.rows)
        tile = max(self.rows // self.trajectories.alive.shape[1], 1)
        return min(size // tile, TILES_IN_A_CHUNK) * tile or size

    def _together(
        self, trajectories: Trajectories, cotangents: Sequence[DistParams], out: dict[str, Tensor]
    ) -> None:
        weights = self.actor.weights
        copies = {
            name: p.detach().expand(len(trajectories), *p.shape).requires_grad_()
            for name, p in weights.items()
        }
        recorder, inputs = LinearCalls(self.actor), trajectories.inputs

        def trajectory(leaves: list[Tensor]) -> DistParams:
            return _over_time(self.actor, trajectories, refilled(inputs, leaves))

        heads = recorder.run(trajectory, copies, tensors(inputs))
        if not _agree(heads, trajectories):
            raise UnsupportedError("the policy gives other outputs under vmap")
        calls = recorder.calls
        layers, seen = [call.layer for call in calls], [call.input for call in calls]
        targets = [*weights.values(), *copies.values(), *(call.output for call in calls)]
        for channel, cotangent in enumerate(cotangents):
            found = pull_back(heads, cotangent, targets)
            if any(gradient is not None for gradient in found[: len(weights)]):
                raise UnsupportedError("a parameter was reached through an alias")
            sums = Sums({name: column[channel] for name, column in out.items()})
            contract(layers, seen, found[2 * len(weights) :], sums)
            for name, gradient in zip(weights, found[len(weights) :], strict=False):
                if gradient is not None:
                    sums.add(name, gradient)
            sums.close()

    def _one_by_one(
        self, trajectories: Trajectories, cotangents: Sequence[DistParams], out: dict[str, Tensor]
    ) -> None:
        """Plain autograd on the policy alone, for the modules that `vmap` cannot run."""
        replayed = []
        for row in range(len(trajectories)):
            rows = slice(row, row + 1)
            heads = _over_time(self.actor, trajectories, trajectories[rows].inputs)
            replayed.append(tuple(params.detach() for params in heads))
            for channel, cotangent in enumerate(cotangents):
                own = tuple(part[rows] for part in cotangent)
                found = pull_back(heads, own, list(self.actor.weights.values()))
                for column, gradient in zip(out.values(), found, strict=True):
                    column[channel, row] = 0 if gradient is None else gradient.to_dense().flatten()
        if not _agree(tuple(torch.cat(part) for part in zip(*replayed, strict=True)), trajectories):
            raise ValueError(
                "the policy's output for one observation changes with the rest of the batch, or "
                "from call to call, so a trajectory has no gradient of its own; return a mean and "
                "not a sample, remove batch statistics and dropout, freeze running averages, and "
                "carry any memory through initial_state"
            )


def _remembers(trajectories: Trajectories) -> bool:
    """Whether gradients can flow through the policy's memory. A step counter has none."""
    return any(x.is_floating_point() for x in tensors(trajectories.memories))


def _head(distribution: ActionDistribution, params: DistParams, *_: Tensor) -> DistParams:
    return params


def _log_prob(distribution: ActionDistribution, params: DistParams, sample: Tensor) -> DistParams:
    if isinstance(
        distribution.base, Gaussian
    ):  # Differences of it are small, so every digit counts.
        params, sample = tuple(part.double() for part in params), sample.double()
    return (distribution.base.log_prob(params, sample).reshape(len(sample), -1).sum(1).double(),)


def _over_time(
    actor: Actor, trajectories: Trajectories, inputs: Tree, read: Callable[..., DistParams] = _head
) -> DistParams:
    """What `read` makes of each step's distribution, as [trajectory, step, ...]."""
    observations, memories, drawn = inputs
    rows, steps = len(tensors(observations)[0]), trajectories.alive.shape[1]
    if not _remembers(trajectories):
        observations, memories, drawn = tree_map(lambda x: x.flatten(0, 1).clone(), inputs)
        distribution, params, _ = actor.forward(observations, memories, rows * steps, *drawn)
        return tuple(
            part.unflatten(0, (rows, steps)) for part in read(distribution, params, *drawn)
        )
    memory = (
        actor.initial_memory(rows)
        if trajectories.learned_memory
        else tree_map(lambda x: x[:, 0], memories)
    )
    found = []
    for t in range(steps):
        observation, sample = tree_map(lambda x, t=t: x[:, t].clone(), (observations, drawn))
        distribution, params, memory = actor.forward(observation, memory, rows, *sample)
        found.append(read(distribution, params, *sample))
    return stack_steps(found)  # type: ignore[no-any-return]


def _agree(heads: DistParams, trajectories: Trajectories) -> bool:
    """The replay batches rows differently, so it agrees only if the policy treats each alone."""
    differs = torch.zeros_like(trajectories.alive)
    for params, recorded in zip(heads, trajectories.heads, strict=True):
        size = choose(trajectories.alive, recorded, 0.0).abs().nan_to_num(0, 0).flatten(1).amax(1)
        precision = torch.finfo(recorded.dtype).eps ** 0.5
        error = (
            (params.detach() - recorded)
            .abs()
            .reshape(*trajectories.alive.shape, -1)
            .nan_to_num(0)
            .amax(2)
        )
        differs |= error > precision * (size[:, None] + 1e-2)
    # Chaos can make a few observations so large that rounding alone changes the head.
    return bool((differs & trajectories.alive).sum() <= 0.02 * trajectories.alive.sum())
