"""Reading what `torch.save` wrote, and finding the files that belong to a checkpoint."""

import io
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from natsort import natsorted
from torch import Tensor

WEIGHT_KEYS = (
    "actor",
    "policy",
    "model",
    "state_dict",
    "actor_state_dict",
    "policy_state_dict",
    "model_state_dict",
)
MINERAL_CONFIG = "resolved_config.yaml"

_WRAPPER_PREFIXES = re.compile(r"^module\.|(?<![^.])_orig_mod\.")  # DataParallel, torch.compile
_SB3_CALLBACK = re.compile(r"_(\d+_steps)\.zip$")


def read_torch(content: bytes, unpickle: bool) -> Any:
    try:
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=not unpickle)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"the checkpoint's classes cannot be imported here: {error}") from error
    except Exception as error:  # A damaged file fails in many ways, from KeyError to OSError.
        needed = re.search(r"GLOBAL (\S+)", str(error))
        if needed and isinstance(error, pickle.UnpicklingError):
            raise ValueError(
                f"the checkpoint holds a pickled {needed[1]}, and loading that can run any code. "
                "If you trust the file, set `unpickle: true`"
            ) from None
        raise ValueError(
            f"the checkpoint ({len(content)} bytes) is cut short or was not written by torch.save"
        ) from error


def is_state_dict(saved: Any) -> bool:
    return (
        isinstance(saved, Mapping)
        and len(saved) > 0
        and all(isinstance(v, Tensor) or str(k).endswith("_extra_state") for k, v in saved.items())
    )


def unwrapped(weights: Mapping[str, Any]) -> dict[str, Any]:
    return {_WRAPPER_PREFIXES.sub("", name): value for name, value in weights.items()}


def checkpoints_in(run: Path) -> list[Path]:
    """The checkpoints in a run's folder. mineral keeps them in `ckpt`."""
    folder = run / "ckpt" if (run / "ckpt").is_dir() else run
    found = [p for p in folder.iterdir() if p.suffix in (".pt", ".pth", ".zip") and p.is_file()]
    if not found:
        raise ValueError(f"{folder} holds no checkpoint: no file ends in .pt, .pth or .zip")
    return natsorted(found, key=str)


def companions(path: Path) -> dict[str, Path]:
    """The files that a trainer saved for this checkpoint, by the argument of `load_agent`."""
    candidates = (
        {"config": path.parent.parent / MINERAL_CONFIG} if path.parent.name == "ckpt" else {}
    )
    if _SB3_CALLBACK.search(path.name):
        name = _SB3_CALLBACK.sub(r"_vecnormalize_\1.pkl", path.name)
        candidates = {"normalizer": path.with_name(name)}
    return {argument: file for argument, file in candidates.items() if file.is_file()}
