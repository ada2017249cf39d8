# SHAC is `pathwise` without reuse, and the default is `adaptive` with it. This takes about an hour.
name: training robots, against SHAC
policy: {name: mineral, hidden: [64, 64]}
horizon: 16
trajectories: 64
discount: 0.99
squash: 1
check: false
train:
  iterations: 400
  schedule: 400
  critic: {hidden: [64, 64]}
  episode_length: 1000
  analyze_every: 200
sweep:
  env:
    - cheetah
    - {name: cheetah, stiffness: 1e6}
    - planar_hopper
    - {name: planar_hopper, stiffness: 1e6}
    - ant
    - {name: ant, stiffness: 4e5}
  train.estimator: [pathwise, adaptive]
  train.reuse: [false, true]
  seed: [0, 1, 2, 3, 4, 5]
