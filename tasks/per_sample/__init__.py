"""Per-trajectory gradients, and their moments.

Every estimator is a cotangent on the policy's heads, one for each trajectory and step, called a
*channel*. The simulator is needed only to find those. A `Replay` of the policy alone then pulls all
channels back to the parameters, a few trajectories at a time, and `Moments` absorbs them.
"""
