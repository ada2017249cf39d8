"""A stand-in `cuda:0` with real values, for a build of torch without CUDA.

Its tensors are plain tensors with `is_cuda`, so torch takes its CUDA branches: a backward pass runs
in autograd's device thread, `.numpy()` raises, and so does mixing devices or generators. It does
not model timing, streams, rounding, atomics, memory limits, cuDNN, Triton, CUDA graphs or DLPack.

Import `second_device.install` before torch, as `pytest -p second_device.install` does.
"""
