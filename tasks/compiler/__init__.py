"""A pure environment's step as straight-line programs, which can be replayed or compiled.

`step` records the policy's and the simulator's part of a step, each as a `Program` with every plain
number lifted out as an input. Its text is the cache key, so a changed setting reuses a kernel and
changed code never does. `step_functions` joins the two into a whole step's values, adjoint and jet.
Each becomes a `Kernel`, which `loops` calls over the horizon. `scan` is the way in.
"""
