"""The shortcuts of torch's backends that an analysis cannot afford."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from .randomness import TURN
from .torch_private import set_mkldnn_precision

_BACKENDS: Any = torch.backends
_AUTOCAST_DEVICES = ("cpu", "cuda")


class _Changes(ExitStack):
    def set(self, owner: Any, name: str, value: Any) -> Any:
        """Set a flag until the exit, and give the value that it had."""
        before = getattr(owner, name)
        self.callback(setattr, owner, name, before)
        setattr(owner, name, value)
        return before


@contextmanager
def exact_arithmetic(policy: nn.Module | None = None) -> Iterator[None]:
    """Turn off reduced precision, and the fused kernels that have no second derivative."""
    with full_float32(), _Changes() as undo:
        # Not `torch.autocast(enabled=False)`: an autocast inside that would never clear its cache.
        for device in _AUTOCAST_DEVICES:
            undo.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            torch.set_autocast_enabled(device, False)
        # The cache would keep a weight's cast after the weight has been shifted.
        undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)

        undo.enter_context(sdpa_kernel(SDPBackend.MATH))
        undo.callback(_BACKENDS.mha.set_fastpath_enabled, _BACKENDS.mha.get_fastpath_enabled())
        _BACKENDS.mha.set_fastpath_enabled(False)
        # cuDNN's recurrent layers also have no backward in eval mode and no `vmap`.
        if policy is not None and any(isinstance(layer, nn.RNNBase) for layer in policy.modules()):
            undo.set(_BACKENDS.cudnn, "enabled", False)
        yield


@contextmanager
def full_float32() -> Iterator[None]:
    """Finite differences count on float32's 24 bits, of which TF32 keeps 11 and bfloat16 8."""
    mkldnn = _BACKENDS.mkldnn
    with TURN, _Changes() as undo:
        # A switch left at "none" shows its parent's value, so parents are cleared to read it.
        parents = {undo.set(x, "fp32_precision", "none") for x in (_BACKENDS, _BACKENDS.cudnn)}
        undo.callback(set_mkldnn_precision, mkldnn.fp32_precision)
        set_mkldnn_precision("none")
        for switch in (_BACKENDS.cuda.matmul, mkldnn.matmul, mkldnn.conv, mkldnn.rnn):
            undo.set(switch, "fp32_precision", "ieee")
        # torch also has older switches, and raises when one is read that contradicts the new ones.
        matmul = torch.get_float32_matmul_precision()
        undo.callback(torch.set_float32_matmul_precision, matmul)
        torch.set_float32_matmul_precision("highest")
        _without_cudnn_tf32(undo, parents != {"none"}, matmul != "highest")
        yield


def _without_cudnn_tf32(undo: _Changes, parent_set: bool, old_style: bool) -> None:
    """cuDNN's switches start at "tf32 unless a parent is set", which cannot be assigned back.

    So they are overruled through their parent if the user set one, and else left as they are
    unless the user chose TF32 or a GPU is in use.
    """
    cudnn, old_switch = _BACKENDS.cudnn, _old_cudnn_switch_is_on()
    cudnn.fp32_precision = "ieee"
    chosen = [switch for switch in (cudnn.conv, cudnn.rnn) if switch.fp32_precision == "tf32"]
    if old_switch and not chosen and not parent_set:
        cudnn.fp32_precision = "none"
        if old_style or torch.cuda.is_initialized():
            undo.set(cudnn, "allow_tf32", False)
    elif old_switch and len(chosen) == 2:
        undo.set(cudnn, "allow_tf32", False)
    else:
        for switch in chosen:
            undo.set(switch, "fp32_precision", "ieee")


def _old_cudnn_switch_is_on() -> bool:
    try:
        return bool(_BACKENDS.cudnn.allow_tf32)
    except RuntimeError:  # torch's only way to say that the new switches contradict it.
        return False
