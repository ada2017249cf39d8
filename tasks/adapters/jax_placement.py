"""JAX has builds for CPUs only, and `gradsweep[jax]` installs one."""

import sys
from typing import Any

import torch

from ..core.env_adapters import Wrapped
from . import adapt
from .jax_policy import JaxPolicy


def jax_off_the_gpu(device: torch.device, env: Any, *modules: Any) -> tuple[str, ...]:
    """A warning, if torch computes on a GPU and the simulator or one of `modules` does not."""
    if device.type != "cuda" or (jax := sys.modules.get("jax")) is None:
        return ()
    in_jax = any(isinstance(x, JaxPolicy) for x in modules) or isinstance(adapt(env), Wrapped)
    if not in_jax or jax.default_backend() != "cpu":
        return ()
    major = (torch.version.cuda or "12").partition(".")[0]
    return (
        "torch is on a GPU, but JAX sees none, so all that is written in JAX runs on the CPU. "
        f'Install JAX for your GPU with `pip install "jax[cuda{major}]"`',
    )
