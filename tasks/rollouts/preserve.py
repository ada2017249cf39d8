"""Hand the caller's modules back as they were, whatever their `forward` did to them."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

# Where `nn.Module` files the attributes that it manages.
_REGISTRIES = ("_parameters", "_buffers", "_modules")


@contextmanager
def preserved_modules(*modules: nn.Module) -> Iterator[None]:
    """Undo assignments to the modules' attributes, and writes into their tensors and arrays."""
    with ExitStack() as undo:
        for module in {part for root in modules for part in root.modules()}:
            _preserve(module, undo)
        yield


@contextmanager
def preserved_when_called() -> Iterator[None]:
    """The same for every module that this thread calls, such as a critic inside a lambda."""
    thread, seen = threading.get_ident(), set[nn.Module]()
    with ExitStack() as undo:

        def before_call(module: nn.Module, _: Any) -> None:
            if threading.get_ident() == thread and module not in seen:
                seen.add(module)
                _preserve(module, undo)

        undo.enter_context(register_module_forward_pre_hook(before_call))
        yield


def _preserve(module: nn.Module, undo: ExitStack) -> None:
    attributes = vars(module)
    for table in (attributes, *(attributes[name] for name in _REGISTRIES)):
        entries = dict(table.items())
        if isinstance(table, dict):  # TorchScript's tables are fixed.
            undo.callback(_refill, table, entries)
        for x in entries.values():
            if isinstance(x, Tensor) and x.layout is torch.strided and not x.is_meta:
                undo.callback(_rewrite, x, x.data, x.detach().clone())
            elif isinstance(x, np.ndarray) and x.flags.writeable:
                undo.callback(np.copyto, x, x.copy())


def _refill(table: dict[str, Any], entries: dict[str, Any]) -> None:
    for name in table.keys() - entries.keys():
        del table[name]
    table.update(entries)


def _rewrite(tensor: Tensor, storage: Tensor, values: Tensor) -> None:
    """Through `.data`, which leaves the caller's own autograd graphs valid."""
    if not tensor.is_set_to(storage):
        tensor.data = storage
    if not storage.equal(values) and not storage.isclose(values, 0, 0, equal_nan=True).all():
        storage.copy_(values)
