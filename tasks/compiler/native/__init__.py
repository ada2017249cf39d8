"""From a recorded program to C or CUDA, with one SIMD lane or thread for each row.

`repeats` finds a `Program`'s loops, and `lowering` turns it into a `graph` of what it does to one
row. `derivatives` extends that graph by the rules in `operations`, and `scalars` gives it a faster
form. `schedule` orders its nodes, `emitter` writes them as C, `toolchain` compiles and caches the
C, and `kernel` runs it in a loop over steps. For a GPU, `cuda` compiles and launches the same C.
"""
