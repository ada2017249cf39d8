# Brax's hopper, as its horizon grows. It needs `pip install brax`.
name: Brax hopper
env: {name: brax, id: hopper, backend: positional}
policy: {name: mlp, hidden: [32, 32]}
squash: 1
trajectories: 256
curvature: [finite_difference, score]  # XLA is very slow to compile this robot's second derivative.
sweep:
  horizon: [8, 32]
