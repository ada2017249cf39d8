"""On a GPU, the user's code starts from the CPU's random numbers, and stray tensors are named."""

import re
import traceback
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .torch_private import MODULE_TABLES, DispatchMode, writes_in_place
from .trees import tensors, tree_map

_DRAW = re.compile(
    r"(rand(n|int|perm|om)?|uniform|(log_)?normal|bernoulli|multinomial|exponential|cauchy"
    r"|geometric|poisson)(_|_like)?"
)
_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parent)


def draws_on_host() -> AbstractContextManager[Any]:
    """Inside, random tensors for a GPU are drawn by the CPU's generators and then moved.

    A GPU's generator makes other numbers of the same seed, and torch refuses to let a CPU's
    generator fill a tensor on a GPU, as any tensor is after `torch.set_default_device("cuda")`.
    """
    if not torch.cuda.is_available():
        return nullcontext()
    return _HostDraws()  # type: ignore[no-untyped-call]


class _HostDraws(DispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given, generator = tensors(args), kwargs.get("generator")
        own_generator = generator is not None and generator.device.type != "cpu"
        if own_generator or "out" in kwargs or not _DRAW.fullmatch(func.overloadpacket.__name__):
            return func(*args, **kwargs)
        device = kwargs.get("device") or (given[0].device if given else "cpu")
        on_host = kwargs | {"device": torch.device("cpu")} if "device" in kwargs else kwargs
        drawn = func(*tree_map(Tensor.cpu, args), **on_host)
        return args[0].copy_(drawn) if writes_in_place(func) else drawn.to(device)


@contextmanager
def stray_tensors_named(owner: Any, role: str, device: torch.device) -> Iterator[None]:
    """torch's error for mixed devices names no tensor. `owner` is the user's object that runs."""
    try:
        yield
    except RuntimeError as error:
        if "same device" not in str(error):
            raise
        raise RuntimeError(_stray_message(error, owner, role, device)) from error


def _stray_message(error: Exception, owner: Any, role: str, device: torch.device) -> str:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    own = [
        (frame, place)
        for frame, place in zip(frames, traceback.extract_tb(error.__traceback__), strict=True)
        if not any(map(Path(place.filename).is_relative_to, _LIBRARIES))
        and frame.f_globals.get("__name__") != "contextlib"
    ]
    strays, where = dict(_strays(owner, "", device)), ""
    if own:
        frame, place = own[-1]
        where = f" at {Path(place.filename).name}:{place.lineno}"
        code, known = frame.f_code, frame.f_globals | frame.f_locals
        outer = {name: known.get(name) for name in (*code.co_freevars, *code.co_names)}
        strays |= dict(_strays(outer, "", device, depth=1))
        # Those that the line mentions, or else its function. Others may never meet the state.
        for words in (re.findall(r"\w+", place.line or ""), (*outer,)):
            if used := {name: x for name, x in strays.items() if {*name.split(".")} & {*words}}:
                strays = used
                break
    lead = f"the {role} mixes devices{where}. Its inputs are on {device}, as the policy is, but"
    if not strays:
        return f"{lead} a tensor that it makes is not. Pass `device=` where you make it"
    names = ", ".join(f"`{name}` is on {place}" for name, place in list(strays.items())[:5])
    return (
        f"{lead} {names}. Move that with `.to(device)`. In a workflow, give the {role}'s factory "
        "an argument `device`, which gradsweep fills in"
    )


def _strays(
    x: Any, name: str, device: torch.device, depth: int = 4
) -> Iterator[tuple[str, torch.device]]:
    if isinstance(x, Tensor) and x.device != device:
        yield name, x.device
    if isinstance(x, Tensor | ModuleType | type) or not depth:
        return
    parts = getattr(x, "_asdict", lambda: getattr(x, "__dict__", x))()
    if isinstance(x, nn.Module):
        parts = dict([*vars(x).items(), *x.named_parameters(), *x.named_buffers()])
    if isinstance(parts, list | tuple):
        parts = dict(enumerate(parts))
    for key, part in parts.items() if isinstance(parts, Mapping) else ():
        if key not in MODULE_TABLES:
            yield from _strays(part, f"{name}.{key}".lstrip("."), device, depth - 1)
