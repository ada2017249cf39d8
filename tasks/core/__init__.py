"""The types that all later layers share.

A `Problem` joins an environment, an `Actor` and settings. The actor maps an observation to
`DistParams`, the parameters of the action's distribution. A `Backend` rolls a problem out, which
gives `Trajectories`, and goes back through that rollout by a `BackwardRule`.
"""
