"""The `jax` backend: a JAX environment and its policy, jitted over the whole horizon."""
