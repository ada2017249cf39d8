"""Hand the caller's modules back as they were, whatever their `forward` did to them."""

import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from .torch_private import MODULE_TABLES, outside_dispatch_modes

# Most of a module's attributes are these, and asking whether one is a tensor takes longer.
_CONTAINERS = {dict, OrderedDict, set}


class Snapshots(ExitStack):
    """On exit, undoes assignments to modules' attributes and writes into their tensors."""

    def __init__(self) -> None:
        super().__init__()
        self._taken: set[nn.Module] = set()

    def take(self, root: nn.Module) -> None:
        for module in root.modules():
            if module not in self._taken:
                self._taken.add(module)
                self.callback(self._taken.remove, module)
                self._take_table(vars(module), *(getattr(module, name) for name in MODULE_TABLES))

    @contextmanager
    def watching(self, function: Callable[..., Any] | None = None) -> Iterator[None]:
        """Take every module that is called inside, such as a critic inside a lambda."""
        thread = threading.get_ident()

        def before_call(module: nn.Module, *_: Any) -> None:
            if threading.get_ident() == thread and module not in self._taken:
                with outside_dispatch_modes():  # A recording must not see the copies.
                    self.take(module)

        if isinstance(owner := getattr(function, "__self__", None), nn.Module):
            before_call(owner)
        with register_module_forward_pre_hook(before_call), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global")
            yield

    def _take_table(self, *tables: Any) -> None:
        copies = [dict(table.items()) for table in tables]
        self.callback(_refill, tables, copies)
        for x in (x for entries in copies for x in entries.values() if type(x) not in _CONTAINERS):
            if isinstance(x, Tensor) and x.layout is torch.strided and not x.is_meta:
                self.callback(_rewrite, x, data := x.data, data.clone())
            elif isinstance(x, np.ndarray) and x.flags.writeable:
                self.callback(np.copyto, x, x.copy())


def _refill(tables: Sequence[Any], copies: Sequence[dict[str, Any]]) -> None:
    for table, entries in zip(tables, copies, strict=True):
        if isinstance(table, dict):  # TorchScript's tables are fixed.
            for name in table.keys() - entries.keys():
                del table[name]
            table.update(entries)


def _rewrite(tensor: Tensor, storage: Tensor, values: Tensor) -> None:
    """Through `.data`, which leaves the caller's own autograd graphs valid."""
    if not tensor.is_set_to(storage):
        tensor.data = storage
    # Comparing would wait for a GPU. On a CPU the memory may be a file's, and read-only.
    writable = not storage.is_cpu and storage.is_contiguous() and not storage.is_inference()
    if writable or not (storage.equal(values) or storage.isclose(values, 0, 0, True).all()):
        storage.copy_(values)
