"""Run the policy again on a tape's observations, and pull cotangents back to its parameters.

Each trajectory gets its own copy of the parameters under `vmap`, which is right for any module.
A copy is only a view until something needs its gradient, and linear layers never do: they run on
the shared weights, and their gradient is one contraction over time. So nothing has to be guessed
about a module, and each use of a weight takes the fastest path that is right for it.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ..fallback import Attempt, UnsupportedError, refusals_as
from ..kernels.step import Recording
from ..rollouts.actor import Actor
from ..rollouts.families import Family, Gaussian, Head
from ..rollouts.graphs import pull_back
from ..rollouts.tape import Tape, stack_steps
from ..rollouts.trees import Tree, choose, each, refilled, tensors
from .layers import Recorder, Sums, contract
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

    def __init__(self, actor: Actor, tape: Tape, pieces: int = 1) -> None:
        self.actor, self.tape, self.pieces = actor, tape, pieces
        self.kind = "cpu" if actor.device.type == "cpu" else "cuda"
        widths = [max(p.shape, default=1) for p in actor.weights.values() if p.ndim <= 2]
        widths += [x.shape[2:].numel() for x in tensors(tape.observations)]
        rows = max(TILE_NUMBERS[self.kind] // max(1, *widths), FEWEST_ROWS)
        self.rows = max(min(rows, TILE_ROWS[self.kind]) // pieces, 1)
        self.tiles: Tiles | None = None
        self.vectorized = True

    def record(self, channels: int, compile: bool, step: Recording | None) -> None:
        """Prepare the fastest route, if the policy allows it."""
        if not _remembers(self.tape):
            steps = self.tape.alive.shape[1]
            rows = self.rows if compile else min(self._size() * steps, self.rows // steps * steps)
            with Attempt():
                self.tiles = Tiles(
                    self.actor, self.tape, rows or self.rows, channels, compile, step
                )

    @property
    def compile_failure(self) -> str:
        return self.tiles.kernel.failure if self.tiles else ""

    def chunks(self) -> Iterator[slice]:
        size, count = self._size(), len(self.tape)
        return (slice(first, min(first + size, count)) for first in range(0, count, size))

    @torch.no_grad()
    def log_probs(self) -> Tensor:
        """Of the tape's samples under the policy's present parameters, in float64."""
        size = self.rows if _remembers(self.tape) else max(self.rows // self.tape.alive.shape[1], 1)
        parts = [self.tape[k : k + size] for k in range(0, len(self.tape), size)]
        found = [
            _over_time(self.actor, x, (x.observations, x.memories, (x.samples,)), _log_prob)[0]
            for x in parts
        ]
        return torch.where(self.tape.alive, torch.cat(found), 0.0)

    def gradients(self, rows: slice, cotangents: Sequence[Head], out: Tensor) -> None:
        """Fill `out`, which is [channel, trajectory, parameter]."""
        tape, cotangents = self.tape[rows], [tuple(x[rows] for x in c) for c in cotangents]
        columns = dict(zip(self.actor.weights, out.split(self.actor.sizes, 2), strict=True))
        if self.tiles:
            with Attempt(), refusals_as(UnsupportedError):
                heads = self.tiles.gradients(tape, cotangents, columns)
                if _agree(heads, tape):
                    return None
            self.tiles = None
        if self.vectorized:
            with Attempt(), refusals_as(UnsupportedError):
                return self._together(tape, cotangents, columns)
            self.vectorized = False
        return self._one_by_one(tape, cotangents, columns)

    def _size(self) -> int:
        """How many trajectories a chunk has."""
        size = max(CHUNK_NUMBERS[self.kind] // sum(self.actor.sizes), FEWEST_IN_A_CHUNK)
        size = min(max(size // self.pieces, 1), len(self.tape))
        if _remembers(self.tape):
            return min(size, self.rows)
        tile = max(self.rows // self.tape.alive.shape[1], 1)
        return min(size // tile, TILES_IN_A_CHUNK) * tile or size

    def _together(self, tape: Tape, cotangents: Sequence[Head], out: dict[str, Tensor]) -> None:
        weights = self.actor.weights
        copies = {
            name: p.detach().expand(len(tape), *p.shape).requires_grad_()
            for name, p in weights.items()
        }
        recorder, inputs = Recorder(self.actor), tape.inputs

        def trajectory(leaves: list[Tensor]) -> Head:
            return _over_time(self.actor, tape, refilled(inputs, leaves))

        heads = recorder.run(trajectory, copies, tensors(inputs))
        if not _agree(heads, tape):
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

    def _one_by_one(self, tape: Tape, cotangents: Sequence[Head], out: dict[str, Tensor]) -> None:
        """Plain autograd on the policy alone, for the modules that `vmap` cannot run."""
        replayed = []
        for row in range(len(tape)):
            rows = slice(row, row + 1)
            heads = _over_time(self.actor, tape, tape[rows].inputs)
            replayed.append(tuple(head.detach() for head in heads))
            for channel, cotangent in enumerate(cotangents):
                own = tuple(part[rows] for part in cotangent)
                found = pull_back(heads, own, list(self.actor.weights.values()))
                for column, gradient in zip(out.values(), found, strict=True):
                    column[channel, row] = 0 if gradient is None else gradient.to_dense().flatten()
        if not _agree(tuple(torch.cat(part) for part in zip(*replayed, strict=True)), tape):
            raise ValueError(
                "the policy's output for one observation changes with the rest of the batch, or "
                "from call to call, so a trajectory has no gradient of its own; return a mean and "
                "not a sample, remove batch statistics and dropout, freeze running averages, and "
                "carry any memory through initial_state"
            )


def _remembers(tape: Tape) -> bool:
    """Whether gradients can flow through the policy's memory. A step counter has none."""
    return any(x.is_floating_point() for x in tensors(tape.memories))


def _head(family: Family, head: Head, *_: Tensor) -> Head:
    return head


def _log_prob(family: Family, head: Head, sample: Tensor) -> Head:
    if isinstance(family.base, Gaussian):  # Differences of it are small, so every digit counts.
        head, sample = tuple(part.double() for part in head), sample.double()
    return (family.base.log_prob(head, sample).reshape(len(sample), -1).sum(1).double(),)


def _over_time(actor: Actor, tape: Tape, inputs: Tree, read: Callable[..., Head] = _head) -> Head:
    """What `read` makes of each step's distribution, as [trajectory, step, ...]."""
    observations, memories, drawn = inputs
    rows, steps = len(tensors(observations)[0]), tape.alive.shape[1]
    if not _remembers(tape):
        observations, memories, drawn = each(lambda x: x.flatten(0, 1).clone(), inputs)
        family, head, _ = actor.forward(observations, memories, rows * steps, *drawn)
        return tuple(part.unflatten(0, (rows, steps)) for part in read(family, head, *drawn))
    memory = (
        actor.initial_memory(rows) if tape.learned_memory else each(lambda x: x[:, 0], memories)
    )
    found = []
    for t in range(steps):
        observation, sample = each(lambda x, t=t: x[:, t].clone(), (observations, drawn))
        family, head, memory = actor.forward(observation, memory, rows, *sample)
        found.append(read(family, head, *sample))
    return stack_steps(found)  # type: ignore[no-any-return]


def _agree(heads: Head, tape: Tape) -> bool:
    """The replay batches rows differently, so it agrees only if the policy treats each alone."""
    differs = torch.zeros_like(tape.alive)
    for head, recorded in zip(heads, tape.heads, strict=True):
        size = choose(tape.alive, recorded, 0.0).abs().nan_to_num(0, 0).flatten(1).amax(1)
        precision = torch.finfo(recorded.dtype).eps ** 0.5
        error = (
            (head.detach() - recorded).abs().reshape(*tape.alive.shape, -1).nan_to_num(0).amax(2)
        )
        differs |= error > precision * (size[:, None] + 1e-2)
    # Chaos can make a few observations so large that rounding alone changes the head.
    return bool((differs & tape.alive).sum() <= 0.02 * tape.alive.sum())
