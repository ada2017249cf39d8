"""One module per command. Each imports what is heavy inside its function, so `--help` is quick."""

# An editable install's script imports this name, and `git pull` does not rewrite that script.
from .app import main

__all__ = ["main"]
