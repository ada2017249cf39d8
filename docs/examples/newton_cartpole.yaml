name: newton-cartpole
env: {name: "newton_cartpole.py:CartPole", model: cartpole.xml}
policy: {name: mlp, hidden: [16]}
squash: 1
trajectories: 256
block: 64
sweep:
  horizon: [8, 16]
