"""One block's per-trajectory gradients, formed a chunk at a time and reduced to moments."""

from collections.abc import Mapping

import torch

from ..core.declining import Attempt
from ..core.distributions import DistParams
from ..core.memory import large_buffer
from ..spec.results import Result
from ..stats.moments import FiniteMask, Moments
from .accumulator import Accumulator
from .native_accumulator import NativeAccumulator
from .replay import Replay

KEPT = ("score", "pathwise")


def summarise(
    replay: Replay, cotangents: Mapping[str, DistParams], first_index: int, blocks: int = 1
) -> tuple[dict[FiniteMask, Moments], Result]:
    """The moments, and the gradients that `keep_gradients` asks for, whose cotangents come first.

    The trajectories are `blocks` blocks, and `first_index` numbers the first in the whole batch.
    """
    actor, settings, loss = replay.actor, replay.actor.settings, replay.trajectories.loss
    size, dtype = sum(actor.sizes), torch.promote_types(actor.dtype, torch.float32)
    names = [name for name in KEPT if name in cotangents and settings.keep_gradients]
    kept = large_buffer(len(names), len(loss), size * dtype.itemsize).view(dtype)
    direct = names == list(cotangents) and actor.device.type == "cpu"
    accumulator: Accumulator | NativeAccumulator = Accumulator(actor.sizes, first_index, blocks)
    if replay.trajectories.compiled_policy and actor.device.type == "cpu":
        with Attempt():
            accumulator = NativeAccumulator(actor.sizes, first_index, dtype)
    lost = ~loss.isfinite()
    any_lost = bool(lost.any())
    chunks = list(replay.chunks(len(cotangents)))
    # One buffer for all chunks, because fresh pages cost more than the arithmetic on them.
    buffer = torch.empty(len(cotangents), chunks[0].stop, size, dtype=dtype, device=actor.device)
    for rows in chunks:
        gradients = kept[:, rows] if direct else buffer[:, : rows.stop - rows.start]
        replay.gradients(rows, list(cotangents.values()), gradients)
        if any_lost:
            gradients[:, lost[rows]] = torch.nan
        if not direct:
            kept[:, rows] = gradients[: len(names)]
        if settings.clip is not None:
            norms = torch.linalg.vector_norm(gradients, dim=2, keepdim=True, dtype=torch.float64)
            clipped = gradients * (settings.clip / norms).clamp(max=1)
            gradients = torch.cat([gradients, clipped.to(dtype)])
        accumulator.add(gradients)
    arrays = {f"{name}_gradients": x for name, x in zip(names, kept.numpy(), strict=True)}
    return accumulator.moments(), Result(arrays | {"trajectory_loss": loss.cpu().numpy()})
