"""A recorded step, looped over the horizon by torch operations or by Inductor's kernels."""
