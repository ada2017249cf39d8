"""An optax optimizer as a torch one, so that `Window`'s update can drive it."""

from typing import Any

import jax
import torch

from ...adapters.jax.runtime import Jitted, configured, needs_x64, to_jax
from ...adapters.jax_policy import JaxPolicy


def _stepped(optimizer: Any, state: Any, params: Any, grads: Any) -> tuple[Any, Any]:
    updates, state = optimizer.update(grads, state, params)
    return state, jax.tree.map(lambda x, update: x + update, params, updates)


_STEPPED = Jitted(_stepped, "the optimizer's step", static_argnums=0)


class OptaxSteps(torch.optim.Optimizer):
    def __init__(self, policy: JaxPolicy, optimizer: Any, opt_state: Any) -> None:
        if not callable(getattr(optimizer, "update", None)):
            raise TypeError(f"update needs an optax optimizer, found {type(optimizer).__name__}")
        super().__init__(policy.parameters(), {})
        self.policy, self.optimizer, self.opt_state = policy, optimizer, opt_state

    def step(self, closure: Any = None) -> Any:
        leaves, skeleton = self.policy.leaves, self.policy.network.skeleton
        named = self.policy.named_parameters()
        grads = self.policy.as_gradient({name: x.grad for name, x in named if x.grad is not None})
        with configured(x64 := needs_x64(*(x.dtype for x in leaves))):
            params = skeleton.filled([to_jax(x, x64) for x in leaves], constants=False)
            self.opt_state, params = _STEPPED(self.optimizer, self.opt_state, params, grads)
        pairs = zip(leaves, jax.tree.leaves(jax.device_get(params)), strict=True)
        for leaf, array in pairs:
            if leaf.requires_grad:  # Weight decay would move the frozen ones too.
                leaf.detach().copy_(torch.tensor(array))
