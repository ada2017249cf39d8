"""Training with a critic: episodes that run on from one window to the next, as in SHAC."""
