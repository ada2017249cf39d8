"""Find where a simulator's code jumps, since a batch cannot bound a jump that it never met.

`steps` gives each step of a rollout as a program. `search` finds the switches in them that
trajectories come near, and `boundary` tests whether a step's results jump across one.
"""
