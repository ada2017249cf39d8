# AutoAdam swings a pendulum up with no learning rate, on each of three gradients.
name: training a pendulum swing-up
env: pendulum
policy: {name: mlp, hidden: [32, 32]}
trajectories: 64
estimators: [score, pathwise, hybrid]
train:
  iterations: 60
sweep:
  train.estimator: [score, pathwise, hybrid]
  seed: [0, 1, 2]
