# Pathwise wins on soft ground, and loses on stiff ground once there are a few bounces.
name: a hopper on soft and stiff ground
env: hopper
policy: {name: mlp, hidden: [8]}
trajectories: 512
block: 512
estimators: [score, pathwise, hybrid]
sweep:
  env.stiffness: [30, 300, 3000, 30000]
  horizon: [24, 48]
  seed: [0, 1, 2]
