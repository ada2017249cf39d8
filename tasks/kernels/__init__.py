"""A pure environment's step as straight-line programs, which can be replayed or compiled.

The policy's and the simulator's part of a step are each recorded as a `Program`, with every plain
number lifted out as an input. Its text is the cache key, so a changed setting reuses a kernel and
changed code never does. A `Kernel` derives the program's adjoint and its jet on demand.
"""
