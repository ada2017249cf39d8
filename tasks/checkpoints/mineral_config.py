"""What decides actions and values in mineral's `resolved_config.yaml`, with its defaults."""

import re
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

_ALGORITHMS = ("SHAC", "BPTT", "PPO")


class _Whole(BaseModel):
    """A section in which an unknown key could change the network."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class Layers(_Whole):
    units: list[int] = [512, 256, 128]
    dropout: float | None = None
    dropout_kwargs: dict[str, Any] = {}
    where_dropout: Literal["every", "first", "last"] = "every"
    norm_type: Literal["LayerNorm", "RMSNorm", "Identity"] | None = None
    norm_kwargs: dict[str, Any] = {}
    act_type: str | None = "ReLU"
    act_kwargs: dict[str, Any] = {}
    bias: bool = True
    plain_last: bool = False
    out_dim: int | None = None


_NORMED = Layers(norm_type="LayerNorm", act_type="ELU")


class Dist(_Whole):
    dist_type: Literal[
        "normal", "squashed_normal", "dreamerv3_normal", "dreamerv3_squashed_normal"
    ] = "normal"
    minstd: float = 1.0
    maxstd: float = 1.0
    minlogstd: float | None = None
    maxlogstd: float | None = None
    validate_args: bool | None = None


class ActorConfig(BaseModel):
    fixed_sigma: bool = True
    mlp_kwargs: Layers = _NORMED
    dist_kwargs: Dist = Dist()


class CriticConfig(BaseModel):
    mlp_kwargs: Layers = _NORMED
    n_critics: int = 1
    n_sample: int | None = None
    with_vmap: Literal[False] = False


class ActorCriticConfig(BaseModel):
    fixed_sigma: bool = True
    mlp_kwargs: Layers = Layers(act_type="ELU")
    critic_mlp_kwargs: Layers | None = None
    separate_value_mlp: bool = True
    actor_dist_kwargs: Dist = Dist()


class Points(_Whole):
    node_feature_dim: int = 0
    global_feature_dim: int = 64
    local_feature_dim: None = None
    block_channels: list[int] = [64, 128, 256]
    pool: Literal["max", "avg"] = "max"
    norm_type: Literal["LayerNorm", "RMSNorm", "Identity"] | None = "LayerNorm"
    act_type: str | None = "ReLU"
    plain_last: bool = False
    remove_last_act: bool = True


class PointInputs(_Whole):
    x_keys: str | None = None
    pos_keys: str | None = None
    pyg_data: Literal[False] = False


class EncoderConfig(BaseModel):
    mlp_keys: str = "^obs$"
    pcd_keys: str = "$^"
    concat_keys: str = "^cnn$|^pcd$|^mlp$"
    mlp_kwargs: Layers | None = None
    pcd: Literal["DP3PointNet"] | None = None
    pcd_kwargs: Points = Points()
    pcd_inputs_kwargs: PointInputs = PointInputs()


class NetworkConfig(BaseModel):
    encoder: Literal["MultiEncoder"] | None = None
    encoder_kwargs: EncoderConfig | None = None
    actor: Literal["Actor"] = "Actor"
    actor_kwargs: ActorConfig = ActorConfig()
    critic: Literal["Critic", "EnsembleCritic"] = "Critic"
    critic_kwargs: CriticConfig = CriticConfig()
    actor_critic: Literal["ActorCritic"] = "ActorCritic"
    actor_critic_kwargs: ActorCriticConfig = ActorCriticConfig()
    tanh_clamp: bool = False


class RewardShaper(_Whole):
    fn: Literal["scale"] = "scale"
    scale: float = 1.0


class TrainingConfig(BaseModel):
    horizon_len: int = Field(ge=1)
    gamma: float = 0.99
    reward_shaper: RewardShaper = RewardShaper()
    num_actors: int = Field(ge=1)
    max_epochs: int = 0
    actor_loss_avgcritics: bool = False
    actor_detach_encoder: bool = False
    actor_detach_z: bool = False


class RunConfig(BaseModel):
    algo: str
    network: NetworkConfig
    training: TrainingConfig
    task: dict[str, Any]

    def simulator(self) -> dict[str, Any] | None:
        """A workflow's `env` for the rewarped environment of this run. None for another suite."""
        arguments = dict(self.task.get("env") or {})
        suite, name = (str(arguments.pop(key, None) or "") for key in ("env_suite", "env_name"))
        if self.task.get("suite") != "rewarped" or not (
            suite.isidentifier() and name.isidentifier()
        ):
            return None
        arguments.pop("numEnvs", None)
        module = re.sub(r"(?<=[a-z\d])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])", "_", name).lower()
        target = f"rewarped.envs.{suite}.{module}:{name}"
        return arguments | {"name": target, "no_grad": False, "render": False}


def read_config(path: Path) -> RunConfig:
    yaml = YAML(typ="safe", pure=True)
    yaml.version = (1, 1)  # OmegaConf's, in which `no` is false.
    try:
        data = yaml.load(path.read_bytes())
    except YAMLError as error:
        raise ValueError(f"{path} is not plain YAML: {' '.join(str(error).split())}") from None
    return parse_config(data, str(path))


def parse_config(data: Any, origin: str) -> RunConfig:
    agent = data.get("agent") if isinstance(data, dict) else None
    if not isinstance(agent, dict) or "algo" not in agent:
        raise ValueError(f"{origin} is not mineral's resolved configuration: it has no agent.algo")
    if (algo := agent["algo"]) not in _ALGORITHMS:
        raise ValueError(
            f"{origin} is of a {algo} run, and gradsweep rebuilds mineral's SHAC, SAPO, BPTT and "
            "PPO. Build the policy yourself, and load the weights into it"
        )
    parts = {"network": agent.get("network"), "training": agent.get(algo.lower())}
    try:
        return RunConfig.model_validate(parts | {"algo": algo, "task": data.get("task") or {}})
    except ValidationError as error:
        first = error.errors()[0]
        key = re.sub("^training", algo.lower(), ".".join(map(str, first["loc"])))
        found = "is missing" if first["type"] == "missing" else f"is {first['input']!r}"
        raise ValueError(
            f"in {origin}, agent.{key} {found}, so gradsweep cannot rebuild this agent "
            f"({first['msg'].lower()}). Build the policy yourself, and load the weights into it"
        ) from None
