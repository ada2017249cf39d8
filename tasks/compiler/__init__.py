"""Torch code as straight-line programs, which can be differentiated, rewritten and compiled.

`recorder` turns a function into a `Program`, with every plain number lifted out as an input. Its
text is the cache key, so a changed number reuses a kernel and changed code never does.
`derivatives` gives a program's adjoint and its *jet*: the first and second derivative along one
direction. A `Kernel` runs one of them, by the `interpreter` or by `inductor`.
"""
