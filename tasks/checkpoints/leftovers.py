"""Refuses what a checkpoint holds beside the policy's weights, if it could change the actions."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

# Words that mark an entry as one that only training reads.
_TRAINING = re.compile(
    r"\b(optim\w*|opt|adam\w*|sched\w*|lr|grad\w*|rng|random|seed|replay|epochs?|steps?|iter\w*"
    r"|critics?|values?|vf|qf?\d*|target|ema|old|privileged|teacher|rnd|amp|discriminator"
    r"|alpha|ent|entropy|temperature|kl|loss\w*|rew|rewards?|ret|returns?|scores?|history|metrics?)\b"
)
_CONFIGURATION = re.compile(r"\b(config\w*|cfg|args|kwargs|hparams|hyper\w*|settings)\b")
_STATISTIC = r"(mean|mu|std|sigma|var|rms|scale|shift|bias|offset|clip|low|high|min|max)"
_INPUT_OR_OUTPUT = r"(obs|observations?|states?|inputs?|act|actions?)"
_NAMED_AS_STATISTIC = re.compile(
    rf"\b({_INPUT_OR_OUTPUT} (\w+ )?{_STATISTIC}|{_STATISTIC} {_INPUT_OR_OUTPUT})\b"
    r"|^(log ?|running )?(mean|std|sigma|var)$"
)
# Names that begin like this are the policy's, whatever word of training they also hold.
_OF_THE_POLICY = re.compile(
    rf"obs |observation |normali[sz]er |ema {_STATISTIC}$|{_INPUT_OR_OUTPUT} .*\b(norm\w*|rms)\b"
)
_DEEPEST = 8  # An unpickled object may refer to itself.


def without(saved: Any, ignore: Collection[str]) -> Any:
    """An ignored mapping leaves its key behind, since keys show which trainer wrote the file."""
    if not ignore or not isinstance(saved, Mapping):
        return saved
    emptied = {name: None for name in ignore if isinstance(saved.get(name), Mapping)}
    return {name: value for name, value in saved.items() if name not in ignore} | emptied


def refuse_leftovers(saved: Mapping[Any, Any], used: Collection[str]) -> None:
    """`used` names the entries that were loaded, with dots for nested ones."""
    if found := list(_leftovers(saved, (), used)):
        more = f" and {len(found) - 4} more" if len(found) > 4 else ""
        names = ", ".join(
            dict.fromkeys(str(k) for k, x in saved.items() if any(_leftovers(x, (str(k),), used)))
        )
        raise ValueError(
            f"the checkpoint also holds {', '.join(found[:4])}{more}, which looks like a "
            "normaliser or another part of the policy, and gradsweep does not know how to apply "
            f"it. If the actions do not depend on it, give `ignore: [{names}]`, in a workflow "
            "under `checkpoint`. Otherwise give your own `loader`, which can use "
            "gradsweep.Normalized; or for rsl_rl and TorchRL write `policy: saved`"
        )


def _leftovers(value: Any, path: tuple[str, ...], used: Collection[str]) -> Iterator[str]:
    name = ".".join(path)
    words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", name).lower().strip()
    is_for_training = _TRAINING.search(words) and not _OF_THE_POLICY.match(words)
    if name in used or is_for_training or len(path) > _DEEPEST:
        return
    if (numbers := _numbers(value)) is None:
        for key, item in _parts(value):
            yield from _leftovers(item, (*path, str(key)), used)
        return
    is_named = bool(_NAMED_AS_STATISTIC.search(words))
    if isinstance(value, Tensor | np.ndarray):
        matters = is_named or "float" in str(value.dtype)
    elif _CONFIGURATION.search(words):
        matters = is_named and numbers.ndim > 0
    else:
        matters = is_named or (numbers.ndim > 0 and numbers.dtype.kind == "f")
    if matters and 0 not in numbers.shape:
        yield name


def _numbers(value: Any) -> Any:
    """An array, if the value is one, a number, or a list of numbers."""
    if isinstance(value, Tensor | np.ndarray):
        return value
    items = value if isinstance(value, list | tuple) else [value]
    are_numbers = all(isinstance(x, int | float) and not isinstance(x, bool) for x in items)
    return np.array(value) if are_numbers else None


def _parts(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return enumerate(value)
    if isinstance(value, nn.Module):
        return value.state_dict().items()
    return value.items() if isinstance(value, Mapping) else getattr(value, "__dict__", {}).items()
