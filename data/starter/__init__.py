"""The files that `gradsweep init` writes."""
