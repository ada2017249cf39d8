# MuJoCo Playground's cart-pole on MJX, as its horizon grows. It needs `pip install playground`.
name: Playground cart-pole
env: {name: playground, id: CartpoleSwingup}
policy: {name: mlp, hidden: [32, 32]}
squash: 1
trajectories: 256
sweep:
  horizon: [16, 64]
