# Pushing, after Suh et al. 2022: pathwise has the lower variance at stiffness 10, score at 1000.
name: contact stiffness
env: {name: pushing, damping: 0.998}
policy: {name: open_loop, action: 0.1}
horizon: 200
sigma: 0.1
trajectories: 1000
block: 1000
baseline: zero_noise
reward_to_go: false
dtype: float64
sweep:
  env.stiffness: [10, 30, 100, 300, 1000, 3000]
  seed: [0, 1, 2]
