"""A workflow's checkpoints as an axis, and the policies `saved` and `brax` that they hold.

Torch is imported only by a workflow that has such a policy, or a checkpoint of our own training.
"""

import glob
import inspect
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from natsort import natsorted

from ...tasks.spec.catalog import SAVED
from ..errors import InputError, located, suggestion
from .axes import expand, is_pattern
from .files import MAX_FILE_BYTES, absolute, is_filled
from .schema import UNUSED_SIGMA, CellSpec, Checkpoint

CHECKPOINT_AXES = ("checkpoint", "checkpoint.path")
_BRAX = "brax"
_KEYS_OF_A_TRAINING = b"iteration", b"failures", b"widths"

FROM_CHECKPOINT = (SAVED, _BRAX)
"""The policies that read the checkpoint themselves, so that it is not loaded into them."""


class _Found(NamedTuple):
    text: str
    """Its value on the axis."""
    epoch: int | None = None
    keys: Mapping[str, Any] = {}
    """The workflow's keys that this checkpoint can fill."""


Keys = dict[str, Any]


def with_checkpoints(base: Keys, sweep: Keys, folder: Path) -> tuple[Keys, Keys, dict[str, int]]:
    """The keys, the axes, and the epoch of each checkpoint that records one.

    Folders and patterns become an axis, and keys that are left out come from the checkpoints.
    """
    axis_key = next((key for key in CHECKPOINT_AXES if key in sweep), None)
    given = base.get("checkpoint")
    section = given if isinstance(given, dict) else {"path": given}
    listed = sweep[axis_key] if axis_key else section.get("path")
    entries: list[Any] = listed if axis_key and isinstance(listed, list) else [listed]
    if not entries or not all(isinstance(entry, str) for entry in entries):
        return base, sweep, {}
    base, found = _found(entries, section, base, sweep, folder)
    texts = [item.text for item in found]
    is_itself = [absolute(text, folder) for text in texts] == [absolute(entries[0], folder)]
    if axis_key:
        sweep = sweep | {axis_key: texts}
    elif not is_itself or is_pattern(entries[0], folder):
        sweep = {"checkpoint": texts} | sweep
    return base, sweep, {x.text: x.epoch for x in found if x.epoch is not None}


def _found(
    entries: list[str], section: Keys, base: Keys, sweep: Keys, folder: Path
) -> tuple[Keys, list[_Found]]:
    """The keys with what the checkpoints fill in, and the checkpoints that `entries` stand for."""
    has_folder = any(os.path.isdir(absolute(entry, folder)) for entry in entries)
    policy = base.get("policy")
    policy = policy if isinstance(policy, dict) else {} if policy is None else {"name": policy}
    # The bare built-in `mineral` would guess an architecture that the run's folder records.
    policy = {} if has_folder and policy == {"name": "mineral"} else policy
    is_named = policy.get("name", SAVED) != SAVED or bool(sweep.keys() & {"policy", "policy.name"})
    may_be_brax = policy.get("name", _BRAX) == _BRAX or section.get("loader")
    if may_be_brax and any(steps := [_brax_steps(entry, folder) for entry in entries]):
        texts = [x for entry, its in zip(entries, steps, strict=True) for x in its or [entry]]
        found = [_Found(x, int(n) if (n := Path(x).name).isdecimal() else None) for x in texts]
        return base if is_named else base | {"policy": policy | {"name": _BRAX}}, found
    if has_folder and policy.get("name") == _BRAX:
        raise InputError("checkpoint: the folder holds no checkpoint of Brax's PPO or SAC")
    if has_folder and is_named and not section.get("loader"):
        raise InputError(
            "checkpoint: a run's folder brings its own policy, so leave `policy` out. To load "
            "its weights into yours, name the files with a pattern such as run/ckpt/*.pth"
        )
    if is_named or section.get("loader"):
        with located("checkpoint"):
            trained = [x for entry in entries for x in _from_training(entry, folder)]
        return _filled(base, sweep, trained), [_Found(entry) for entry in entries]

    options = {key: value for key, value in policy.items() if key != "name"}
    for key, values in sweep.items():
        if key.startswith("policy.") and isinstance(values, list) and values:
            options[key.removeprefix("policy.")] = values[0]
    options = _checked(options, folder) | {"ignore": section.get("ignore")}
    options["unpickle"] = section.get("unpickle") is True
    with located("checkpoint"):
        has_sigma = "sigma" in base or "sigma" in sweep
        found = [x for run in _runs(entries, folder) for x in _read(run, options, has_sigma)]
    return _filled(base | {"policy": policy | {"name": SAVED}}, sweep, found), found


def with_checkpoint(component: Keys, spec: CellSpec, folder: Path) -> Keys:
    """A `saved` policy or value function, with this cell's checkpoint and the files beside it."""
    if component is spec.policy and component["name"] == _BRAX:
        return _brax_policy(component, spec.checkpoint, folder)
    if component["name"] != SAVED:
        return component
    from ...tasks.checkpoints.files import companions

    if spec.checkpoint is None or spec.checkpoint.loader:
        raise InputError(f"`{SAVED}` needs a `checkpoint`, and takes no `loader`")
    text = spec.checkpoint.path
    beside = companions(absolute(text, folder)).items()
    files = {argument: _spelt_like(text, file, folder) for argument, file in beside}
    files["checkpoint"] = _as_file(text)
    shared = spec.policy if spec.policy["name"] == SAVED else {}
    reading = {"unpickle": spec.checkpoint.unpickle, "ignore": spec.checkpoint.ignore}
    return files | shared | component | reading


def _from_training(entry: str, folder: Path) -> Iterable[_Found]:
    """Each file, with the settings of the training with a critic that wrote it, if one did.

    Without its `squash` the weights would be another policy, and without its `discount` the critic
    would not fit. Any other file is left for its cell to load, or to fail on.
    """
    matches = glob.glob(os.path.expanduser(entry), root_dir=folder, recursive=True)
    for text in natsorted(matches) or [entry]:
        if not is_filled(path := absolute(text, folder)) or path.stat().st_size > MAX_FILE_BYTES:
            continue
        content = path.read_bytes()
        if all(key in content for key in _KEYS_OF_A_TRAINING):
            from ...tasks.checkpoints.trained import settings_of

            yield _Found(text, keys=settings_of(content))
        else:
            yield _Found(text)


def _brax_policy(policy: Keys, checkpoint: Checkpoint | None, folder: Path) -> Keys:
    if checkpoint and ("path" in policy or checkpoint.loader or checkpoint.ignore):
        raise InputError("`brax` reads its `checkpoint` itself; remove `path`, `loader`, `ignore`")
    if not isinstance(path := checkpoint.path if checkpoint else policy.get("path"), str):
        raise InputError("`brax` needs a `checkpoint`: the folder or the file that Brax saved")
    if not os.path.exists(absolute(path, folder)):
        raise InputError(f"there is no file or folder {absolute(path, folder)}")
    return policy | {"path": _as_file(path)}


def _brax_steps(entry: str, folder: Path) -> list[str]:
    """Brax's checkpoints, which are folders, that a path or a pattern stands for."""
    is_folder = os.path.isdir(absolute(entry, folder))
    found = [entry] if is_folder else glob.glob(os.path.expanduser(entry), root_dir=folder)
    paths = [path for text in natsorted(found) if os.path.isdir(path := absolute(text, folder))]
    if not paths:
        return []
    from ...tasks.checkpoints.brax import brax_steps

    return [_spelt_like(entry, step, folder) for path in paths for step in brax_steps(path)]


def _as_file(text: str) -> str:
    """Only a text with a dot or a slash is taken for a file."""
    return text if "." in text or "/" in text else f"./{text}"


def in_training_order(texts: Sequence[Any], epochs: Mapping[str, int]) -> list[Any]:
    """Each run's checkpoints together and by epoch. The runs keep their order."""
    runs = list(dict.fromkeys(os.path.dirname(str(text)) for text in texts))

    def place(text: Any) -> tuple[int, float]:
        return runs.index(os.path.dirname(str(text))), epochs.get(str(text), float("inf"))

    return sorted(texts, key=place)


def _checked(options: Keys, folder: Path) -> Keys:
    from ...tasks.checkpoints import load_agent

    elsewhere = {"source", "policy", *Checkpoint.model_fields}
    known = inspect.signature(load_agent).parameters.keys() - elsewhere
    for key in options.keys() - known:
        is_misplaced = key in Checkpoint.model_fields
        hint = "it belongs under `checkpoint`" if is_misplaced else suggestion(key, sorted(known))
        raise InputError(f"policy.{key}: `{SAVED}` has no such argument; {hint}")
    files = (key for key in ("config", "normalizer") if isinstance(options.get(key), str))
    return options | {key: absolute(options[key], folder) for key in files}


def _runs(entries: list[str], folder: Path) -> Iterable[dict[Path, str]]:
    """The checkpoints of each folder that has some, with their values on the axis."""
    from ...tasks.checkpoints.files import checkpoints_in

    runs: dict[Path, dict[Path, str]] = {}
    for entry in entries:
        if os.path.isdir(path := absolute(entry, folder)):
            try:
                texts = [_spelt_like(entry, file, folder) for file in checkpoints_in(path)]
            except ValueError as error:
                raise InputError(str(error)) from None
        else:
            texts = expand("checkpoint", entry, folder)
        for text in texts:
            file = absolute(text, folder)
            runs.setdefault(file.parent, {})[file] = text
    return runs.values()


def _read(run: dict[Path, str], options: Keys, has_sigma: bool) -> list[_Found]:
    """Every checkpoint is loaded here, so that one that is refused costs no cluster."""
    from ...tasks.checkpoints import Agent, load_agent
    from ...tasks.checkpoints.files import companions
    from ...tasks.checkpoints.mineral_config import read_config
    from ...tasks.checkpoints.networks import has_own_noise
    from ...tasks.checkpoints.saved import by_epoch

    keys: dict[Path, Keys] = {}

    def load(path: Path) -> Agent:
        agent = load_agent(path, **options)
        if has_sigma and has_own_noise(agent.policy):
            raise InputError(UNUSED_SIGMA.format(policy=f"the actor in {path.name}"))
        keys[path] = {**agent.settings, "value": None if agent.value is None else SAVED}
        return agent

    try:
        ordered = by_epoch(list(run), load)
        config = options.get("config") or companions(ordered[0][0]).get("config")
        env = read_config(config).simulator() if config else None
    except ValueError as error:
        raise InputError(str(error)) from None
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}") from None
    return [_Found(run[path], epoch, keys[path] | {"env": env}) for path, epoch in ordered]


def _filled(base: Keys, sweep: Keys, found: list[_Found]) -> Keys:
    base = dict(base)
    for key in dict.fromkeys(key for item in found for key in item.keys):
        given = base.get(key)
        # An `env` without a name changes arguments of the run's own simulator.
        is_partial = key == "env" and isinstance(given, dict) and "name" not in given
        if key in sweep or (key in base and not is_partial):
            continue
        first = found[0].keys.get(key)
        if other := next((item for item in found if item.keys.get(key) != first), None):
            raise InputError(
                f"{key}: {found[0].text} and {other.text} were trained with different ones; "
                f"give `{key}` in the workflow, or sweep one run at a time"
            )
        if first is not None:
            base[key] = first | given if is_partial else first
    return base


def _spelt_like(text: str, path: Path, folder: Path) -> str:
    """Relative if `text` is, so that the workflow's folder can move without a change of hashes."""
    is_absolute = os.path.isabs(os.path.expanduser(text))
    return Path(path if is_absolute else os.path.relpath(path, folder)).as_posix()
