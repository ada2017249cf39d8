"""Moved."""

from ..core.unfused import ASYMMETRIC, asymmetric, unfused

__all__ = ["ASYMMETRIC", "asymmetric", "unfused"]
