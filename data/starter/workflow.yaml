name: a ball in a box

# "file.py:factory" or a built-in from `gradsweep list`, then the factory's arguments.
env: {name: "simulator.py:BallInBox", target: 0.2}
policy: {name: "policy.py:make_policy", width: 16}

# Any keyword of gradsweep.analyze.
trajectories: 256
sigma: 0.3

# Every combination is a cell. Any setting or argument can be an axis.
sweep:
  env.stiffness: [30, 3000]
  horizon: [16, 64]
  seed: [0, 1]
