"""From a recorded program to C, with one SIMD lane for each row of the batch.

`lowering` turns a `Program` into a `graph` of what it does to one row. `derivatives` extends that
graph by the rules in `operations`, `emitter` writes it as C, `toolchain` compiles and caches the C,
and `kernel` runs it in a loop over steps.
"""
