"""Simulating one block of trajectories.

An `Actor` turns an observation into a *head*, the parameters of the action's distribution, and a
`Family` turns a head and noise into an action. A `Simulation` joins them to an environment. What
it records for the stages that follow is a `Tape`.
"""
