"""Moved."""

from ..core.contexts import Rewind, replayer, restored

__all__ = ["Rewind", "replayer", "restored"]
