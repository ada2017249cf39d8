"""JAX functions and environments as torch sees them. Only this package and its backend need JAX."""
