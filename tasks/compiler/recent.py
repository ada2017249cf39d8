"""A cache for values that are made from more than their key."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Recent(Generic[Value]):
    """Keeps the `size` values that were used last."""

    def __init__(self, size: int) -> None:
        self.size, self.values = size, OrderedDict[Hashable, Value]()

    def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        value = self.values[key] = self.values.pop(key) if key in self.values else make()
        if len(self.values) > self.size:
            self.values.popitem(last=False)
        return value

    def clear(self) -> None:
        self.values.clear()
