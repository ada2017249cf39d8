# The cheetah on its published ground, and on ground up to 50 times as stiff.
name: a cheetah on soft and stiff ground
env: cheetah
policy: {name: mlp, hidden: [64, 64]}
horizon: 32
trajectories: 256
squash: 1
discount: 0.99
sweep:
  env.stiffness: [2e4, 5e4, 1e5, 3e5, 1e6]
  seed: [0, 1, 2]
