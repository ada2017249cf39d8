name: half-cheetah
env: "half_cheetah.py:HalfCheetah"
policy: {name: mineral, hidden: [128, 64, 32]}
dtype: float64
device: cpu
compile: false
squash: 1
horizon: 4
trajectories: 64
