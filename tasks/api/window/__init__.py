"""`Window`: gradients and their analysis inside the user's own training loop."""

from .window import Window

__all__ = ["Window"]
