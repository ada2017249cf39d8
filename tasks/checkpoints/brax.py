"""The policy that Brax's PPO, SAC or APG saved, rebuilt with Brax's own networks."""

import json
import os
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from operator import getitem
from pathlib import Path
from typing import Any, Literal

from natsort import natsorted

from ..adapters.brax_envs import require
from ..adapters.jax_policy import JaxPolicy
from .pickles import read_pickle

AGENTS = ("ppo", "sac", "apg")
_CONFIG = "*_network_config.json"


def load_brax_policy(
    path: Any,
    agent: Literal["ppo", "sac", "apg"] | None = None,
    normalize_observations: bool | None = None,
    **network: Any,
) -> JaxPolicy:
    """The policy that Brax's PPO, SAC or APG trained, with its normaliser, std and tanh.

    Args:
        path: A folder that `save_checkpoint_path` wrote, a file that `brax.io.model.save_params`
            wrote, or the parameters that `train` returned. Reading a file runs no code from it.
        agent, normalize_observations: As in training. Only a folder records them.
        network: The arguments that `make_ppo_networks` or its like had in training, such as
            `activation`, `mean_clip_scale` or `policy_obs_key`. A folder records them. Parameters
            show the layers' sizes, and Brax's defaults stand for the rest.
    """
    require("brax", "brax")
    is_path = isinstance(path, str | os.PathLike)
    if is_path and (path := Path(path).expanduser()).is_dir():
        params, recorded = _read_folder(Path(path))
        given = network | {"agent": agent, "normalize_observations": normalize_observations}
        for name, value in given.items():
            # As the folder's JSON spells it.
            value = list(value) if isinstance(value, tuple) else getattr(value, "__name__", value)
            if value is not None and value != recorded.get(name, value):
                raise ValueError(f"{path} was saved with {name}={recorded[name]}; leave it out")
        return _rebuilt(params, **recorded | network)
    if agent not in AGENTS or normalize_observations is None:
        raise ValueError(
            "Brax's parameters do not record how they were trained, and a guess would give other "
            f"actions; set `agent` (one of {', '.join(AGENTS)}) and `normalize_observations`"
        )
    params = read_pickle(Path(path).read_bytes()) if is_path else path
    return _rebuilt(params, str(agent), normalize_observations, **network)


def brax_steps(folder: Path) -> list[Path]:
    """The folder if it is a checkpoint of Brax, or else those in it, in the order of training."""
    configs = list(folder.glob(_CONFIG)) or folder.glob(f"*/{_CONFIG}")
    return natsorted({config.parent for config in configs}, key=str)


def _read_folder(folder: Path) -> tuple[Any, dict[str, Any]]:
    """The parameters, and the arguments of `load_brax_policy` that the folder records."""
    from brax.training import checkpoint

    config = next(folder.glob(_CONFIG), None)
    if config is None or (agent := config.name.partition("_")[0]) not in AGENTS:
        steps = brax_steps(folder)
        hint = f"; name one of its steps, such as {steps[-1]}" if steps and not config else ""
        raise ValueError(f"{folder} holds no checkpoint of Brax's PPO or SAC{hint}")
    settings = json.loads(config.read_bytes())
    # Initialisers are saved by name, and do not matter to weights that are loaded.
    recorded = {k: x for k, x in settings["network_factory_kwargs"].items() if "_init_" not in k}
    recorded |= {"agent": agent, "normalize_observations": settings["normalize_observations"]}
    return checkpoint.load(folder.absolute()), recorded


def _rebuilt(params: Any, agent: str, normalize_observations: bool, **network: Any) -> JaxPolicy:
    import jax
    from brax.training.distribution import NormalTanhDistribution
    from brax.training.networks import ACTIVATION

    fits = isinstance(params, tuple | list) and len(params) in (2, 3)
    if not fits or not isinstance(params[1], Mapping) or "params" not in params[1]:
        raise ValueError(
            "Brax's parameters are (normaliser, policy) or (normaliser, policy, value); "
            f"found a {type(params).__name__} that is neither"
        )
    normalizer, weights = params[:2]
    observation_size, action_size, arguments = _architecture(weights["params"], agent, network)
    if isinstance(name := arguments.get("activation"), str):
        if name not in ACTIVATION:
            raise ValueError(f"activation must be one of {', '.join(ACTIVATION)}, found {name!r}")
        arguments["activation"] = ACTIVATION[name]
    module = import_module(f"brax.training.agents.{agent}.networks")
    make = getattr(module, f"make_{agent}_networks")
    networks = make(observation_size, action_size, **arguments)
    expected = jax.eval_shape(networks.policy_network.init, jax.ShapeDtypeStruct((2,), "uint32"))
    shapes = [jax.tree.map(lambda x: x.shape, tree) for tree in (expected, weights)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"the parameters do not fit the policy of {agent}: it has {shapes[0]}, "
            f"and they have {shapes[1]}"
        )
    distribution = networks.parametric_action_distribution
    key, own = arguments.get("policy_obs_key", "state"), {"policy": weights}
    if normalize_observations:
        field = getitem if isinstance(normalizer, Mapping) else getattr
        own["normalizer"] = {x: _part(field(normalizer, x), key) for x in ("mean", "std")}
    return JaxPolicy(
        partial(_apply, networks.policy_network.apply, distribution, key),
        own,
        frozen=own.keys() - {"policy"},
        tanh=isinstance(distribution, NormalTanhDistribution),
    )


def _architecture(top: Any, agent: str, given: dict[str, Any]) -> tuple[int, int, dict[str, Any]]:
    """The observation's and the action's size, and the arguments with what the weights show."""
    layers = top.get("MLP_0", top)
    count = sum(name.startswith("hidden_") for name in layers)
    if not count:
        raise ValueError(f"only Brax's perceptrons can be rebuilt, found the layers {list(layers)}")
    shapes = [layers[f"hidden_{k}"]["kernel"].shape for k in range(count)]
    widths, arguments = [shape[1] for shape in shapes], dict[str, Any]()
    if layers is top:
        actions = widths.pop() // 2
    else:
        actions = top["Dense_0"]["kernel"].shape[1]
        arguments = {"distribution_type": "normal", "state_dependent_std": "Dense_1" in top}
        if "Dense_1" in top and "noise_std_type" not in given:
            raise ValueError(
                "the std depends on the state, and Brax's parameters do not record whether the "
                "network gives the std or its log; set `noise_std_type` to scalar or log, as in "
                "training, where the default is scalar"
            )
        arguments["noise_std_type"] = "log" if "std_logparam" in top else "scalar"
    arguments["policy_" * (agent == "ppo") + "hidden_layer_sizes"] = widths
    if norm := {"apg": "layer_norm", "sac": "policy_network_layer_norm"}.get(agent):
        arguments[norm] = "LayerNorm_0" in layers
    return shapes[0][0], actions, arguments | given


def _part(observation: Any, key: str) -> Any:
    if isinstance(observation, Mapping) and key not in observation:
        raise ValueError(f"set policy_obs_key to one of {list(observation)}; it is {key!r}")
    return observation[key] if isinstance(observation, Mapping) else observation


def _apply(network: Any, distribution: Any, key: str, params: Any, observation: Any) -> Any:
    seen = _part(observation, key)
    if statistics := params.get("normalizer"):
        seen = (seen - statistics["mean"]) / statistics["std"]
    normal = distribution.create_dist(network(None, params["policy"], seen))
    return normal.loc, normal.scale
