"""Moved."""

from ..jumps.switches import WRAPPING, Switch, can_switch, switch_of

__all__ = ["WRAPPING", "Switch", "can_switch", "switch_of"]
