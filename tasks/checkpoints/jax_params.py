"""Put a saved pytree into a `JaxPolicy`: Flax's msgpack, or a pickle of dictionaries of arrays."""

from collections.abc import Mapping
from typing import Any

from ..adapters.brax_envs import require
from ..adapters.jax_policy import JaxPolicy
from .pickles import read_pickle

_TORCH_SAVE, _PICKLE = b"PK", b"\x80"


def holds_pytree(content: bytes) -> bool:
    return not content.startswith(_TORCH_SAVE)


def saved_weights(policy: JaxPolicy, content: bytes) -> Mapping[str, Any]:
    """As a state dict, by the names that a `JaxPolicy` gives them."""
    if content.startswith(_PICKLE):
        params = read_pickle(content)
    else:
        require("flax", "flax")
        from flax.serialization import msgpack_restore

        params = msgpack_restore(content)
    # Flax's users save a module's variables, or their "params" alone.
    if isinstance(params, Mapping) and "params" in policy.params and "params" not in params:
        params = {"params": params}
    return JaxPolicy(policy.network.apply, params).state_dict()
