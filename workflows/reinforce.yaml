# REINFORCE with two discrete actions. The loss is minus the steps that the pole stays up.
name: balancing a pole with REINFORCE and RMSProp
env: balance
policy: {name: categorical, hidden: [32]}
horizon: 200
trajectories: 32
estimators: [score]
curvature: []
train:
  iterations: 60
  optimizer: {name: rmsprop, lr: 0.01}
sweep:
  seed: [0, 1, 2]
