"""Moved."""

from ..compiler.precision_watch import PrecisionWatch, floats_in

__all__ = ["PrecisionWatch", "floats_in"]
