# A ramp that narrows to a step, after Suh et al. 2022. Pathwise variance grows until no sample
# lands on the ramp. Then it is 0, and so is the estimate, where the true gradient is 1.995.
name: a ramp that narrows to a step
env: heaviside
policy: open_loop
horizon: 1
sigma: 0.2
trajectories: 1024
sweep:
  env.width: [0, 0.0001, 0.001, 0.01, 0.1, 1]
  seed: [0, 1, 2]
