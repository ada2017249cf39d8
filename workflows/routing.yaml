# Tours of sparse graphs: `valid_fraction` rises from a few percent, then `tour_length` falls.
name: routing on graphs with missing edges
env: {name: routing, cities: 20, instances: 4}
policy: edge_scores
trajectories: 128
train:
  iterations: 150
  optimizer: {name: adam, lr: 0.2}
sweep:
  env.degree: [3, 4, 6]
  seed: [0, 1, 2]
