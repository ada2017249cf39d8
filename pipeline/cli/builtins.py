import inspect
import json
import textwrap
from collections.abc import Collection
from pathlib import Path
from pkgutil import resolve_name

from ...tasks.spec.catalog import ENVIRONMENTS, OPTIMIZERS, POLICIES

_NAME_WIDTH = 18


def list_builtins() -> None:
    """Show the built-in environments, policies, optimizers and workflows, with their arguments."""
    from ..workflow.load import shipped
    from ..workflow.signatures import OFFERED

    groups = {
        "Environments (env)": (ENVIRONMENTS, OFFERED["env"]),
        "Policies (policy)": (POLICIES, OFFERED["policy"]),
        "Optimizers (train.optimizer; also any class of torch.optim)": (OPTIMIZERS, ("params",)),
    }
    for title, (targets, supplied) in groups.items():
        print(title)
        for name, target in targets.items():
            factory = resolve_name(target)
            summary = (inspect.getdoc(factory) or "").partition("\n")[0]
            _entry(name, summary, _arguments(inspect.signature(factory), supplied))
        print()
    print("Workflows (gradsweep run NAME)")
    for name, path in shipped().items():
        _entry(name, _opening_comment(path))


def _arguments(signature: inspect.Signature, supplied: Collection[str]) -> str:
    shown = []
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            shown.append("...")
        elif name not in supplied:
            required = parameter.default is parameter.empty
            shown.append(name if required else f"{name}={_as_yaml(parameter.default)}")
    return "  ".join(shown)


def _as_yaml(default: object) -> str:
    if isinstance(default, float):
        return f"{default:.4g}"
    return json.dumps(default, separators=(",", ":"), default=str).strip('"')


def _opening_comment(path: Path) -> str:
    lines = []
    for line in path.read_text(encoding="utf-8").splitlines():
        if not line.startswith("#"):
            break
        lines.append(line.lstrip("# "))
    return " ".join(lines)


def _entry(name: str, *texts: str) -> None:
    lines = [line for text in texts for line in textwrap.wrap(text, 98 - _NAME_WIDTH)]
    print(f"  {name:<{_NAME_WIDTH}}" + f"\n  {'':<{_NAME_WIDTH}}".join(lines))
