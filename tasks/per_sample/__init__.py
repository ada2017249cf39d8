"""From trajectories and cotangents to per-trajectory gradients. Nothing here simulates.

An estimator is a cotangent on the policy's output, for each trajectory and step. A `Replay` of the
policy alone pulls all of them back to the parameters, a few trajectories at a time, and an
`Accumulator` reduces those gradients to their moments.
"""
