"""`load_agent`: from the files of a trainer to the agent that it trained."""

import copy
import hashlib
import io
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import ValidationError
from torch import nn

from . import mineral, rsl_rl, sb3, torchrl, trained
from .agent import Agent, Options
from .files import MINERAL_CONFIG, checkpoints_in, companions, read_torch, whole_policy
from .leftovers import without
from .mineral_config import parse_config, read_config
from .own_policy import load_checkpoint

PathLike = str | os.PathLike[str]
Bound = float | Sequence[float]


def load_agent(
    source: Any,
    policy: nn.Module | None = None,
    *,
    config: PathLike | None = None,
    normalizer: Any = None,
    activation: str | None = None,
    keys: Sequence[str] | str | None = None,
    distribution: Literal["normal", "tanh_normal"] | None = None,
    bounds: tuple[Bound, Bound] | None = None,
    std_mapping: str | None = None,
    std_range: tuple[float, float] | None = None,
    learn_std: bool | None = None,
    ignore: Sequence[str] | str | None = None,
    unpickle: bool = False,
) -> Agent:
    """Rebuild an agent of mineral, Stable-Baselines3, rsl_rl, TorchRL or `train`.

    The trainer need not be installed. The keywords say what a checkpoint does not record, and an
    error names any that is needed or does not apply. The agent is on the CPU, or where `policy` is.

    Args:
        source: A checkpoint; a run's folder, for its last checkpoint; or a live agent of mineral
            or model of Stable-Baselines3, which is copied as it is now.
        policy: A module like the one trained, for a checkpoint of `train` or of your own loop.
            The weights are loaded into a copy of it.
        config: mineral's `resolved_config.yaml`, if the checkpoint has left the run's folder.
        normalizer: Stable-Baselines3's VecNormalize or TorchRL's ObservationNorm, or its file.
            False if the observations arrive normalised already.
        activation: Of the hidden layers, such as "elu". For rsl_rl and TorchRL.
        keys: The entries of a dict observation that the actor joins. For rsl_rl and TorchRL.
        distribution: TorchRL's `IndependentNormal` or `TanhNormal`.
        bounds: The lowest and the highest action: TanhNormal's, or the clamp after rsl_rl's actor.
        std_mapping: From the network's output to the std: "exp", "none", "softplus", or
            "biased_softplus_1.0". For rsl_rl and TorchRL.
        std_range: The lowest and the highest std. For rsl_rl and TorchRL.
        learn_std: Whether rsl_rl's free std takes a gradient. By default, as in training.
        ignore: Entries of the checkpoint on which the actions do not depend.
        unpickle: Allow pickled objects and TorchScript, which can run any code.
    """
    given = locals()
    try:
        options = Options.model_validate({name: given[name] for name in Options.model_fields})
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{first['loc'][0]}: {first['msg']}, found {first['input']!r}") from None
    if not isinstance(source, str | os.PathLike):
        return _of_trainer(source, options)
    path = Path(source).expanduser()
    if path.is_dir():
        path, _ = by_epoch(checkpoints_in(path), lambda file: _of_file(file, options))[-1]
    return _of_file(path, options)


def by_epoch(paths: Sequence[Path], load: Callable[[Path], Agent]) -> list[tuple[Path, int | None]]:
    """One run's checkpoints in the order of training, with their epochs, and without copies.

    Of equal ones, a numbered file is kept: `best` and `latest` change as training goes on.
    """
    distinct: dict[bytes, tuple[Path, int | None]] = {}
    for path in sorted(paths, key=lambda p: p.name.startswith(("best", "final", "last", "latest"))):
        agent = load(path)
        distinct.setdefault(_digest(agent), (path, agent.epoch))
    return sorted(distinct.values(), key=lambda item: (item[1] is None, item[1] or 0))


def saved_policy(checkpoint: str, **options: Any) -> nn.Module:
    """The actor in a checkpoint of mineral, Stable-Baselines3, rsl_rl or TorchRL."""
    return load_agent(checkpoint, **options).policy


def saved_value(checkpoint: str, **options: Any) -> nn.Module:
    """The critic in a checkpoint of mineral or of `train`."""
    content, unpickle = Path(checkpoint).read_bytes(), options.get("unpickle", False)
    agent = trained.with_critic(nn.Identity(), content, unpickle)
    agent = agent or load_agent(checkpoint, **options)
    if (value := agent.value) is None:
        raise ValueError(
            "gradsweep loads only the critics of mineral's SHAC, SAPO and PPO, and its own"
        )
    return value


def _of_file(path: Path, options: Options) -> Agent:
    try:
        return (_rebuilt if options.policy is None else _into_policy)(path, options)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error.__cause__


def _into_policy(path: Path, options: Options) -> Agent:
    options.allow("a checkpoint that is loaded into your own module", "policy")
    content, unpickle = path.read_bytes(), options.unpickle
    policy = load_checkpoint(
        copy.deepcopy(options.policy), content, unpickle=unpickle, ignore=options.ignore or ()
    )
    return trained.with_critic(policy, content, unpickle) or Agent(policy)


def _rebuilt(path: Path, options: Options) -> Agent:
    beside = {k: v for k, v in companions(path.absolute()).items() if getattr(options, k) is None}
    content, options = path.read_bytes(), options.model_copy(update=beside)
    if sb3.wrote(content):
        return sb3.load(content, options)
    saved = without(read_torch(content, options.unpickle), options.ignore or ())
    if trained.is_from_training(saved):
        raise ValueError("a checkpoint of gradsweep needs the `policy` that its weights belong to")
    if mineral.wrote(saved):
        options.allow("a checkpoint of mineral", "config")
        if options.config is None:
            raise ValueError(
                f"a checkpoint of mineral needs its run's {MINERAL_CONFIG}, which is not beside "
                "the folder ckpt; give its path as `config`"
            )
        return mineral.load(saved, read_config(options.config), path.name)
    if rsl_rl.wrote(saved):
        return rsl_rl.load(saved, options)
    if torchrl.wrote(saved):
        return torchrl.load(saved, options)
    if (policy := whole_policy(saved)) is not None:
        options.allow("a pickled or scripted module")
        return Agent(policy)
    found = f"the keys {list(saved)[:6]}" if isinstance(saved, Mapping) else type(saved).__name__
    raise ValueError(
        f"it holds {found}, which is not a checkpoint of mineral, Stable-Baselines3, rsl_rl or "
        "TorchRL. Name the `policy` that its weights belong to"
    )


def _of_trainer(trainer: Any, options: Options) -> Agent:
    is_mineral = hasattr(trainer, "full_cfg")
    if not is_mineral and not hasattr(trainer, "get_vec_normalize_env"):
        raise TypeError(
            "load_agent takes a path, an agent of mineral or a model of Stable-Baselines3, found "
            f"{type(trainer).__name__}; a live TorchRL actor goes into gradsweep.Normalized"
        )
    trainer.save(file := io.BytesIO())
    if is_mineral:
        from omegaconf import OmegaConf

        options.allow("a live agent of mineral")
        data = OmegaConf.to_container(trainer.full_cfg, resolve=True)
        config = parse_config(data, "the agent's configuration")
        return mineral.load(read_torch(file.getvalue(), unpickle=False), config, "")
    if options.normalizer is None:
        normalizer = trainer.get_vec_normalize_env() or False
        options = options.model_copy(update={"normalizer": normalizer})
    return sb3.load(file.getvalue(), options)


def _digest(agent: Agent) -> bytes:
    digest = hashlib.sha256()
    for module in (agent.policy, agent.value):
        for tensor in () if module is None else (*module.parameters(), *module.buffers()):
            digest.update(
                tensor.detach().flatten().contiguous().view(torch.uint8).cpu().numpy().data
            )
    return digest.digest()
