"""Reads a pickle as plain data. It imports no class that the pickle names, and calls none."""

import io
import pickle
from typing import Any

import numpy as np


class SavedObject:
    """Stands in for an object. Its attributes are those that were saved."""

    class_name: str
    arguments: tuple[Any, ...]
    entries: dict[Any, Any]
    state: Any = None

    def __new__(cls, *arguments: Any, **keywords: Any) -> "SavedObject":
        saved = super().__new__(cls)
        saved.arguments, saved.entries = arguments, {}
        return saved

    def __call__(self, *arguments: Any) -> "SavedObject":
        return type(self)(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def extend(self, items: Any) -> None:
        """Nothing that is read here is kept in a subclass of list."""

    def __getattr__(self, name: str) -> Any:
        if not isinstance(self.state, dict) or name not in self.state:
            raise AttributeError(f"the saved {self.class_name} has no {name}")
        return _plain(self.state[name])


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[SavedObject]:
        return type("SavedObject", (SavedObject,), {"class_name": f"{module}.{name}"})


def read_pickle(content: bytes) -> Any:
    """Objects become `SavedObject`s, and classes become subclasses of it with a `class_name`."""
    try:
        return _plain(_Reader(io.BytesIO(content)).load())
    except Exception as error:  # A damaged pickle fails in many ways.
        raise ValueError(f"a pickle of {len(content)} bytes is cut short or damaged") from error


def _plain(value: Any) -> Any:
    """NumPy's arrays and numbers, and ordered dicts, as themselves."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map(_plain, value))
    if not isinstance(value, SavedObject):
        return value
    module, _, name = value.class_name.rpartition(".")
    if name == "OrderedDict":
        return _plain(value.entries)
    if module.startswith("jax") and name == "_reconstruct_array":
        rebuild, arguments, state, _ = value.arguments
        array = rebuild(*arguments)
        array.state = state
        return _plain(array)
    if module.startswith("numpy"):
        if name == "_reconstruct":
            _, shape, dtype, fortran, content = value.state
            return _array(content, dtype, shape, "F" if fortran else "C")
        if name == "_frombuffer":
            return _array(*value.arguments[:4])
        if name == "scalar":
            return _array(value.arguments[1], value.arguments[0], (), "C").item()
    return value


def _array(content: bytes, dtype: SavedObject, shape: tuple[int, ...], order: Any) -> np.ndarray:
    kind = np.dtype(str(dtype.arguments[0])).newbyteorder(dtype.state[1])
    array = np.frombuffer(content, kind)  # It refuses a dtype that holds objects.
    return array.reshape(shape, order=order).astype(kind.newbyteorder("="))
