"""Statistics of per-trajectory gradients: moments, bias, mixing and the verdict. NumPy only."""
