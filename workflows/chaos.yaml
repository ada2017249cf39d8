# A frictionless double pendulum, after Suh et al. 2022: pathwise variance overtakes score
# variance as the horizon grows, though the dynamics are smooth.
name: chaos against horizon
env: double_pendulum
policy: open_loop
sigma: 0.1
trajectories: 512
block: 512
dtype: float64
sweep:
  horizon: [8, 16, 32, 64, 128, 256]
  seed: [0, 1, 2]
