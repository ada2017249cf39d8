"""Folders in the layout of mineral's runs, and what their agents do, written out in formulas."""

import torch
from ruamel.yaml import YAML
from torch.nn import functional

SAPO_STD = {"dist_type": "squashed_normal", "minlogstd": -5.0, "maxlogstd": 2.0}


def linear(name, inputs, outputs):
    return {
        f"{name}.weight": torch.randn(outputs, inputs) / 2,
        f"{name}.bias": torch.randn(outputs) / 2,
    }


def trunk(name, inputs, width=6):
    norm = {
        f"{name}.1.weight": 1 + torch.randn(width) / 4,
        f"{name}.1.bias": torch.randn(width) / 4,
    }
    return linear(f"{name}.0", inputs, width) | norm


def affine(weights, name, x):
    return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]


def hidden(weights, name, x, activation):
    x = affine(weights, f"{name}.0", x)
    scale, shift = weights[f"{name}.1.weight"], weights[f"{name}.1.bias"]
    return activation(functional.layer_norm(x, scale.shape, scale, shift))


def layers(activation):
    return {"units": [6], "norm_type": "LayerNorm", "act_type": activation}


def statistics(size, count=100.0):
    moments = {"running_mean": torch.randn(size), "running_var": 0.1 + torch.rand(size)}
    moments["running_count"] = torch.tensor(count)
    return {f"obs.{name}": value.double() for name, value in moments.items()}


def normalized(saved, x):
    mean, variance = (saved["obs_rms"][f"obs.running_{name}"].float() for name in ("mean", "var"))
    return (x - mean) / (variance + 1e-5).sqrt()


class Run:
    """SHAC with a target critic, or SAPO with two critics. `encoders` gives each its own."""

    def __init__(self, folder, sapo=False, encoders=False, inputs=3, actions=1):
        self.folder, self.sapo, self.encoders = folder, sapo, encoders
        self.inputs, self.actions = inputs, actions
        self.activation = functional.silu if sapo else functional.elu
        mlp = {"mlp_kwargs": layers("SiLU" if sapo else "ELU")}
        self.network = {
            "normalize_input": True,
            "encoder": "MultiEncoder" if encoders else None,
            "encoder_kwargs": mlp if encoders else None,
            "actor": "Actor",
            "actor_kwargs": mlp | ({"fixed_sigma": False, "dist_kwargs": SAPO_STD} if sapo else {}),
            "tanh_clamp": not sapo,
            "critic": "EnsembleCritic" if sapo else "Critic",
            "critic_kwargs": mlp | ({"n_critics": 2} if sapo else {}),
        }
        self.training = {"horizon_len": 3, "gamma": 0.9, "num_actors": 16, "max_epochs": 20}
        self.training |= {"reward_shaper": {"fn": "scale", "scale": 0.5}}
        self.training |= {"actor_loss_avgcritics": sapo, "share_encoder": not encoders}
        (folder / "ckpt").mkdir(parents=True)
        self.configure()

    def configure(self, algo="SHAC", task=None):
        agent = {"algo": algo, "network": self.network, algo.lower(): self.training}
        YAML(typ="safe").dump({"agent": agent, "task": task}, self.folder / "resolved_config.yaml")

    def save(self, name, epochs, saved=None):
        saved = (saved or self.fresh()) | {"epoch": epochs - 1, "mini_epoch": -1}
        torch.save(saved, self.folder / "ckpt" / name)
        return saved

    def fresh(self):
        def encoder():
            return trunk("_mlp.mlp", self.inputs) if self.encoders else {}

        def critic():
            parts = [trunk(n, width) | linear(f"{n}.3", 6, 1) for n in self.critic_names]
            return {name: value for part in parts for name, value in part.items()}

        width = 6 if self.encoders else self.inputs
        actor = trunk("actor_mlp.mlp", width) | linear("mu", 6, self.actions)
        if self.sapo:  # Large, so that the range of the log-std matters.
            actor |= {name: 8 * x for name, x in linear("sigma", 6, self.actions).items()}
        else:
            actor["sigma"] = -torch.rand(self.actions)
        return {
            "obs_rms": statistics(self.inputs),
            "actor_encoder": encoder() if self.encoders else None,
            "encoder": encoder(),
            "actor": actor,
            "critic": critic(),
            "encoder_target": None if self.sapo else encoder(),
            "critic_target": None if self.sapo else critic(),
        }

    @property
    def critic_names(self):
        return ["critics.0.mlp", "critics.1.mlp"] if self.sapo else ["critic_mlp.mlp"]

    def code(self, saved, encoder, x):
        x = normalized(saved, x)
        return hidden(saved[encoder], "_mlp.mlp", x, self.activation) if self.encoders else x

    def mean_and_std(self, saved, x):
        actor = saved["actor"]
        x = hidden(actor, "actor_mlp.mlp", self.code(saved, "actor_encoder", x), self.activation)
        log_std = affine(actor, "sigma", x).clamp(-5, 2) if self.sapo else actor["sigma"]
        return affine(actor, "mu", x), log_std.exp()

    def values(self, saved, x):
        """One column for each critic."""
        x = self.code(saved, "encoder" if self.sapo else "encoder_target", x)
        critic = saved["critic" if self.sapo else "critic_target"]
        columns = [
            affine(critic, f"{name}.3", hidden(critic, name, x, self.activation))
            for name in self.critic_names
        ]
        return torch.cat(columns, -1)
