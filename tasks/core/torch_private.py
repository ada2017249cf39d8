"""Every private torch name that gradsweep uses. After a torch upgrade, look here first."""

import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.utils import _python_dispatch, _pytree, checkpoint

BatchNorm, Dropout = _BatchNorm, _DropoutNd
outside_dispatch_modes = _python_dispatch._disable_current_modes
outside_function_modes = torch._C.DisableTorchFunction

MODULE_TABLES = ("_parameters", "_buffers", "_modules")
"""Where `nn.Module` files the attributes that it manages."""

TO_COPY, UNSAFE_VIEW = torch.ops.aten._to_copy, torch.ops.aten._unsafe_view
FUSED_WEIGHT_NORM = torch._weight_norm


class DispatchMode(_python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # torch's own shield would import Dynamo, which takes seconds.
        return False


def version(x: Tensor) -> int:
    """How often the tensor has been written in place."""
    return x._version


def next_sequence_number() -> int:
    """The number that autograd will give to its next node."""
    return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]


def sequence_number(node: Any) -> int:
    """Each thread numbers its nodes in the order in which it makes them."""
    return node._sequence_nr()  # type: ignore[no-any-return]


def running_node() -> int | None:
    """The number of the node whose backward pass is running, if one is."""
    node = torch._C._current_autograd_node()
    return None if node is None else sequence_number(node)


def pytree_paths(tree: Any) -> list[tuple[str, Any]]:
    """Each leaf, with the indices and attributes that lead to it."""
    found = []
    for keys, leaf in _pytree.tree_leaves_with_path(tree):
        path, parts = _pytree.keystr(keys), _fields(leaf)
        for name, part in parts.items():
            found += [(f"{path}.{name}{rest}", x) for rest, x in pytree_paths(part)]
        found += [] if parts else [(path, leaf)]
    return found


def pytree_leaves(tree: Any) -> list[Any]:
    found = []
    for leaf in _pytree.tree_leaves(tree):
        found += pytree_leaves(parts) if (parts := _fields(leaf)) else [leaf]
    return found


def pytree_map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    def mapped(leaf: Any, *rest: Any) -> Any:
        if not (parts := _fields(leaf)):
            return function(leaf, *rest)
        twin = copy.copy(leaf)
        for name, part in pytree_map(function, parts, *map(_fields, rest)).items():
            object.__setattr__(twin, name, part)  # It may be frozen.
        return twin

    return _pytree.tree_map(mapped, tree, *others)


def _fields(leaf: Any) -> dict[str, Any]:
    """torch takes a dataclass for a leaf, and registering the user's would change it for them."""
    if isinstance(leaf, Tensor | type) or not is_dataclass(leaf):
        return {}
    # With whatever `__post_init__` has added, which would otherwise go stale in a copy.
    return {x.name: getattr(leaf, x.name) for x in fields(leaf)} | getattr(leaf, "__dict__", {})


def hooks_of(x: Tensor) -> dict[int, Any]:
    """What `register_hook` has added. Autograd reads this very dict."""
    return x._backward_hooks or {}


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether it is the wrapper that `torch.compile` puts round a module."""
    return "_orig_mod" in module._modules


def is_view(x: Tensor) -> bool:
    return x._is_view()


def is_under_vmap(x: Tensor) -> bool:
    return torch._C._functorch.is_batchedtensor(x)


def inside_custom_function() -> bool:
    """Unlike `no_grad`, the forward of an `autograd.Function` also turns forward mode off."""
    return not torch._C._is_fwd_grad_enabled()


def writes_in_place(operation: Any) -> bool:
    return bool(operation._schema.is_mutable)


def overload_name(operation: Any) -> str:
    return str(operation._overloadname)


def has_batch_shape(distribution: Distribution) -> bool:
    """False for a subclass that never called torch's constructor."""
    return "_batch_shape" in vars(distribution)


def distributions_validate() -> bool:
    return Distribution._validate_args


def set_mkldnn_precision(precision: str) -> None:
    """Assigning to `mkldnn.fp32_precision` would set the root switch instead."""
    torch.backends.mkldnn.set_flags(_fp32_precision=precision)


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


def inductor_compile(function: Any, arguments: Sequence[Tensor], options: dict[str, Any]) -> Any:
    import torch._inductor
    from torch.fx.experimental.proxy_tensor import make_fx

    # Unlike `torch._inductor.compile`, this also finds the generated code on disk.
    return torch._inductor.standalone_compile(
        make_fx(function)(*arguments),
        list(arguments),
        dynamic_shapes="from_example_inputs",
        options={"config_patches": options},
    )


DYNAMO_MODULE = "torch._dynamo"


def without_dynamo() -> AbstractContextManager[Any]:
    """Run a user's `torch.compile` functions as they were written."""
    imported = DYNAMO_MODULE in sys.modules
    return torch.compiler.set_stance("force_eager") if imported else nullcontext()


@contextmanager
def as_written() -> Iterator[None]:
    """Run a policy or a critic without the wrappers that only save time or memory.

    Compiled code hides its use of the weights, and has no second derivative. A checkpoint would
    run its code again during the backward pass, where nothing stands in for the weights.
    """
    module: Any = checkpoint
    original = module._checkpoint_without_reentrant_generator
    module._checkpoint_without_reentrant_generator = _no_checkpoint
    try:
        with without_dynamo():
            yield
    finally:
        module._checkpoint_without_reentrant_generator = original


def _no_checkpoint(*_: Any, **__: Any) -> Iterator[None]:
    yield
