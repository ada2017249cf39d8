"""The entry points: `analyze`, `prepare`, `check` and `train`."""
