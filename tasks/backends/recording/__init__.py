"""One step of the user's code as programs, verified against that code. Fast backends share it."""
