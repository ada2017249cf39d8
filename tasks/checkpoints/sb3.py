"""Stable-Baselines3's zip files, read without that library and without running their pickles."""

import base64
import io
import json
import math
import os
import warnings
import zipfile
from pathlib import Path
from typing import Any

from torch import nn

from ..actors import Normalized
from ..spec.errors import GradsweepWarning
from .agent import Agent, Options
from .files import read_torch, zipped_names
from .networks import CategoricalActor, Clamp, GaussianActor, Join, Squash, Std
from .pickles import read_pickle
from .weights import MakeLayer, Weights, activation_named

_SAC_STD = Std("exp", math.exp(-20), math.exp(2))
_POLICIES = {
    "stable_baselines3.common.policies": "PPO",
    "stable_baselines3.sac.policies": "SAC",
    "sb3_contrib.tqc.policies": "SAC",
    "stable_baselines3.td3.policies": "TD3",
}
_ENTRIES = ("policy_class", "policy_kwargs", "action_space", "observation_space")
_EXTRACTORS = ("FlattenExtractor", "CombinedExtractor")
_GIVE_NORMALIZER = (
    "Give `normalizer`, the file that VecNormalize.save wrote, or `normalizer: false`"
)
_BUILD = "Build the policy yourself, and load the weights into it"


def wrote(content: bytes) -> bool:
    return {"data", "policy.pth"} <= set(zipped_names(content))


def load(content: bytes, options: Options) -> Agent:
    options.allow("a checkpoint of Stable-Baselines3", "normalizer")
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            data = json.loads(archive.read("data"))
            weights = Weights(read_torch(archive.read("policy.pth"), unpickle=False))
    except zipfile.BadZipFile as error:
        raise ValueError(f"the checkpoint is damaged: {error}") from None
    if not isinstance(data, dict) or not data.keys() >= set(_ENTRIES):
        raise ValueError(
            f"its `data` lacks one of {', '.join(_ENTRIES)}; save it without `exclude`"
        )
    kind, arguments = _kind(data), _entry(data, "policy_kwargs") or {}
    if data.get("use_sde") or arguments.get("use_sde"):
        raise ValueError(
            "the policy was trained with use_sde, whose noise lasts over several steps; the "
            "estimators need fresh noise at each step"
        )
    extractor = arguments.get("features_extractor_class")
    if extractor and extractor.class_name not in [
        f"stable_baselines3.common.torch_layers.{name}" for name in _EXTRACTORS
    ]:
        raise ValueError(f"the policy has the features extractor {extractor.class_name}. {_BUILD}")
    actor = _actor(kind, weights, _activation(kind, arguments), _entry(data, "action_space"))
    join = _join(_entry(data, "observation_space"))
    policy = Normalized(actor, _normalizer(kind, data, options.normalizer), encoder=join)
    return Agent(policy, epoch=data.get("num_timesteps"))


def _entry(data: dict[str, Any], name: str) -> Any:
    entry = data.get(name)
    if isinstance(entry, dict) and ":serialized:" in entry:
        return read_pickle(base64.b64decode(entry[":serialized:"]))
    return entry


def _kind(data: dict[str, Any]) -> str:
    name = _entry(data, "policy_class").class_name
    if (module := name.rpartition(".")[0]) not in _POLICIES:
        found = data["policy_class"].get("__module__", module)
        raise ValueError(
            f"the policy's class is from {found}, and gradsweep rebuilds the policies of PPO, A2C, "
            f"SAC, TD3 and DDPG. {_BUILD}"
        )
    return _POLICIES[module]


def _activation(kind: str, arguments: dict[str, Any]) -> MakeLayer:
    if "activation_fn" not in arguments:
        return nn.Tanh if kind == "PPO" else nn.ReLU
    module, _, name = arguments["activation_fn"].class_name.rpartition(".")
    if not module.startswith("torch.nn."):
        raise ValueError(f"the policy's activation_fn is not a class of torch.nn. {_BUILD}")
    return activation_named(name)


def _actor(kind: str, weights: Weights, activation: MakeLayer, space: Any) -> nn.Module:
    actor: nn.Module
    start = getattr(space, "start", 0)
    if _name(space) not in ("Box", "Discrete") or start:
        raise ValueError(
            f"the actions are {_name(space)}, not a Box or a Discrete from 0. {_BUILD}"
        )
    if kind == "PPO":
        body = weights.perceptron("mlp_extractor.policy_net", activation, plain_last=False)
        head = weights.linear("action_net")
        if _name(space) == "Discrete":
            actor = CategoricalActor(body, head)
        else:
            bounds = [Clamp(space.low, space.high)]
            actor = GaussianActor(body, head, weights.take("log_std"), Std(), bounds)
    elif kind == "SAC":
        body = weights.perceptron("actor.latent_pi", activation, plain_last=False)
        mean, std = weights.linear("actor.mu"), weights.linear("actor.log_std")
        actor = GaussianActor(body, mean, std, _SAC_STD, [Squash(space.low, space.high)])
    else:
        body = weights.perceptron("actor.mu", activation, plain_last=True)
        actor = nn.Sequential(body, Squash(space.low, space.high).to(next(body.parameters())))
    weights.finish(
        "mlp_extractor.value_net", "value_net", "critic", "critic_target", "actor_target"
    )
    return actor


def _join(space: Any) -> Join:
    parts = space.spaces if _name(space) == "Dict" else {"": space}
    for part in parts.values():
        # Gymnasium's adapter makes a Discrete one-hot, as Stable-Baselines3 does.
        if _name(part) not in ("Box", "Discrete"):
            raise ValueError(f"the observation holds a {_name(part)}. {_BUILD}")
        if _name(part) == "Box" and part.low.ndim == 3 and part.low.dtype == "uint8":
            raise ValueError(f"the observation holds an image. {_BUILD}")
    return Join(list(parts) if _name(space) == "Dict" else None)


def _normalizer(kind: str, data: dict[str, Any], given: Any) -> Any:
    # The on-policy algorithms keep this entry only behind VecNormalize, and the others always.
    if given is None and data.get("_last_original_obs") is not None:
        if kind == "PPO":
            raise ValueError(
                "the policy was trained behind VecNormalize, whose statistics are not in the zip "
                f"file. {_GIVE_NORMALIZER} if it normalised only rewards"
            )
        warnings.warn(
            "an off-policy checkpoint does not show whether it was trained behind VecNormalize, "
            f"so it was loaded without one. {_GIVE_NORMALIZER} if there was none",
            GradsweepWarning,
            stacklevel=6,
        )
    if not isinstance(given, str | os.PathLike):
        return given or None
    saved = read_pickle(Path(given).read_bytes())
    if not hasattr(saved, "norm_obs"):
        raise ValueError(f"{given} was not written by VecNormalize.save")
    return saved


def _name(space: Any) -> str:
    return str(space.class_name).rpartition(".")[2]
