"""mineral's SHAC, SAPO, BPTT and PPO, from a checkpoint and the run's configuration."""

import copy
import math
import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from ..actors import Normalized
from ..normalizers import MAIN_KEY, Normalizer, normalizers_by_key
from .agent import Agent
from .leftovers import refuse_leftovers
from .mineral_config import Dist, EncoderConfig, Layers, RunConfig
from .mineral_networks import Critics, MultiEncoder, perceptron
from .networks import Clamp, GaussianActor, Join, Squash, Std
from .weights import Weights

ENCODERS = ("actor_encoder", "encoder")
"""The first that was saved is the actor's. With `share_encoder: False` both are."""

_CLAMP = (-5.0, 5.0)
_EPSILONS = {"value_rms": 1e-5, "actor_target": 1e-4}  # By an entry that only PPO, or SAC, saves.

Saved = Mapping[str, Any]


def wrote(saved: Any) -> bool:
    return isinstance(saved, Mapping) and (
        saved.keys() >= {"obs_rms", "encoder", "actor"} or saved.keys() >= {"obs_rms", "value_rms"}
    )


def actors_encoder(saved: Saved) -> Saved:
    return next((saved[name] for name in ENCODERS if saved.get(name) is not None), {})


def with_constants(normalizers: dict[str, Normalizer], saved: Saved) -> dict[str, Normalizer]:
    """PPO and SAC clamp the normalised observation, which their checkpoints do not record."""
    for mark, epsilon in _EPSILONS.items():
        for normalizer in normalizers.values() if saved.keys() >= {"mini_epoch", mark} else ():
            normalizer.epsilon, normalizer.bounds = epsilon, _CLAMP
    return normalizers


def load(saved: Saved, config: RunConfig, name: str) -> Agent:
    """`name` is that of the checkpoint's file, in which BPTT alone records the epoch."""
    layout = "PPO" if "model" in saved else "SHAC" if "critic" in saved else "BPTT"
    if layout != config.algo:
        raise ValueError(
            f"the checkpoint is of a {layout} run, and the configuration of a {config.algo} run. "
            "A later run in the same folder may have overwritten the configuration"
        )
    refuse_leftovers(saved, ["model", "actor", "obs_rms", *ENCODERS])
    policy, value = (_ppo if config.algo == "PPO" else _shac_or_bptt)(saved, config)
    training = config.training
    settings = {
        "horizon": training.horizon_len,
        "discount": training.gamma,
        "reward_scale": training.reward_shaper.scale,
    }
    value = None if value is None else value.requires_grad_(False)
    return Agent(policy, value, settings, _epoch(saved, config, name))


def _shac_or_bptt(saved: Saved, config: RunConfig) -> tuple[nn.Module, nn.Module | None]:
    network, training, obs_rms = config.network, config.training, saved["obs_rms"]
    weights, kwargs = Weights(saved["actor"]), network.actor_kwargs
    bounds = [Squash()] if network.tanh_clamp or config.algo == "BPTT" else []
    actor = _actor(weights, kwargs.mlp_kwargs, kwargs.fixed_sigma, kwargs.dist_kwargs, bounds)
    weights.finish()
    encoder = _encoder(actors_encoder(saved), config, obs_rms)
    encoder.requires_grad_(not (training.actor_detach_encoder or training.actor_detach_z))
    policy = Normalized(actor, obs_rms, encoder=encoder)
    if config.algo == "BPTT":
        return policy, None

    critic = network.critic_kwargs
    if critic.n_sample not in (None, critic.n_critics):
        raise ValueError(
            "the run draws `n_sample` of its critics at random, so it has no one value"
        )
    weights = Weights(saved.get("critic_target") or saved["critic"])
    prefixes = [f"critics.{index}" for index in range(critic.n_critics)]
    layers = critic.mlp_kwargs.model_copy(update={"out_dim": 1, "plain_last": True})
    members = [
        perceptron(weights, f"{prefix}.mlp", layers)
        for prefix in (prefixes if network.critic == "EnsembleCritic" else ["critic_mlp"])
    ]
    weights.finish()
    shared = saved.get("actor_encoder") is None
    target = saved["encoder"] if shared else saved.get("encoder_target") or saved["encoder"]
    critics = Critics(members, training.actor_loss_avgcritics)
    return policy, Normalized(critics, obs_rms, encoder=_encoder(target, config, obs_rms))


def _ppo(saved: Saved, config: RunConfig) -> tuple[nn.Module, nn.Module]:
    weights, kwargs = Weights(saved["model"]), config.network.actor_critic_kwargs
    obs_rms = saved["obs_rms"]
    state = weights.take_all("encoder")  # PPO has an encoder only if there is no entry "obs".
    encoder = _encoder(state, config, obs_rms) if state else Join([MAIN_KEY])
    layers = kwargs.mlp_kwargs
    actor = _actor(weights, layers, kwargs.fixed_sigma, kwargs.actor_dist_kwargs, [Clamp()])
    if kwargs.critic_mlp_kwargs:
        layers = layers.model_copy(update=kwargs.critic_mlp_kwargs.model_dump(exclude_unset=True))
    separate = kwargs.separate_value_mlp
    body = perceptron(weights, "value_mlp.mlp", layers) if separate else copy.deepcopy(actor.body)
    scale = None
    if returns := saved["value_rms"]:
        scale = Normalizer(returns["running_mean"], returns["running_var"], bounds=_CLAMP)
    critic = Critics([nn.Sequential(body, weights.linear("value"))], scale=scale)
    weights.finish()
    clip = _CLAMP[1]
    return (
        Normalized(actor, obs_rms, encoder=encoder, clip=clip),
        Normalized(critic, obs_rms, encoder=copy.deepcopy(encoder), clip=clip),
    )


def _actor(
    weights: Weights, layers: Layers, fixed_sigma: bool, dist: Dist, bounds: list[Squash]
) -> GaussianActor:
    _refuse_dropout(layers, "actor")
    body = perceptron(weights, "actor_mlp.mlp", layers)
    mean: nn.Module = weights.linear("mu")
    std = weights.take("sigma") if fixed_sigma else weights.linear("sigma")
    if dist.dist_type == "dreamerv3_normal":
        mean = nn.Sequential(mean, nn.Tanh())
    squashes = [Squash()] if "squashed" in dist.dist_type else []
    return GaussianActor(body, mean, std, _std(dist), squashes + bounds)


def _std(dist: Dist) -> Std:
    if dist.dist_type == "normal":
        return Std()
    dreamer = dist.dist_type.startswith("dreamerv3")
    low, high = (dist.minstd, dist.maxstd) if dreamer else (0.0, math.inf)
    low = low if dist.minlogstd is None else math.exp(dist.minlogstd)
    high = high if dist.maxlogstd is None else math.exp(dist.maxlogstd)
    return Std("sigmoid_range" if dreamer else "exp", low, high)


def _encoder(state: Saved, config: RunConfig, obs_rms: Saved | None) -> nn.Module:
    weights, kwargs = Weights(state), config.network.encoder_kwargs or EncoderConfig()
    encoder: nn.Module = Join([MAIN_KEY])
    if config.network.encoder or config.algo == "PPO":
        _refuse_dropout(kwargs.mlp_kwargs, "encoder")
        encoder = MultiEncoder(weights, kwargs, list(normalizers_by_key(obs_rms)))
    weights.finish()
    return encoder


def _refuse_dropout(layers: Layers | None, part: str) -> None:
    if layers and layers.dropout:
        raise ValueError(
            f"the {part} was trained with dropout, whose noise an analysis cannot repeat. Build "
            "the policy yourself, and load the weights into it"
        )


def _epoch(saved: Saved, config: RunConfig, name: str) -> int | None:
    """The number of epochs that were finished, as in the names of mineral's files."""
    training = config.training
    if "epoch" in saved:
        # It counts from 0, and once more before it stops at `max_epochs`.
        finished = int(saved["epoch"]) + 1
        return finished - 1 if finished - 1 == training.max_epochs > 0 else finished
    if named := re.match(r"epochs=?(\d+)", name):
        return int(named[1])
    # In each epoch, BPTT's normaliser sees the first observation and those of all steps.
    counts = [x for key, x in (saved["obs_rms"] or {}).items() if key.endswith("running_count")]
    per_epoch = (training.horizon_len + 1) * training.num_actors
    return round(counts[0].item() / per_epoch) if counts else None
