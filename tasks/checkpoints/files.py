"""Reading what `torch.save` wrote, and finding the files that belong to a checkpoint."""

import io
import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from natsort import natsorted
from torch import Tensor, nn

from ..actors import Normalized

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

_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod)\.")  # DataParallel, torch.compile
_DIFFRL_OBS_RMS = {2: 1, 5: 3}  # Its place in the lists that BPTT and SHAC save, by their length.
_SB3_CALLBACK = re.compile(r"_(\d+_steps)\.zip$")


def zipped_names(content: bytes) -> list[str]:
    """Empty if the content is no whole zip file."""
    if not zipfile.is_zipfile(io.BytesIO(content)):
        return []
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return archive.namelist()


def read_torch(content: bytes, unpickle: bool) -> Any:
    is_script = any(name.endswith("/constants.pkl") for name in zipped_names(content))
    if is_script and not unpickle:
        raise ValueError(
            "the checkpoint is a TorchScript module, and running one can run any code. If you "
            "trust the file, set `unpickle: true`"
        )
    try:
        if is_script:
            return torch.jit.load(io.BytesIO(content), "cpu")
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
        if is_script:
            raise ValueError(f"the TorchScript module cannot be loaded here: {error}") from error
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
    """Without what wrappers add to the names, in the same order, unless two would be equal."""
    plain = {_WRAPPERS.sub("", str(name)): value for name, value in weights.items()}
    return plain if len(plain) == len(weights) else dict(weights)


def whole_policy(saved: Any) -> nn.Module | None:
    """A pickled or scripted module, or the actor in DiffRL's list of objects with its obs_rms."""
    if isinstance(saved, list | tuple) and len(saved) in _DIFFRL_OBS_RMS:
        statistics = saved[_DIFFRL_OBS_RMS[len(saved)]]
        if isinstance(saved[0], nn.Module) and (statistics is None or hasattr(statistics, "var")):
            return Normalized(saved[0], statistics)
    return saved if isinstance(saved, nn.Module) else None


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
