"""The Zarr store. `cells/` holds the truth, one writer a chunk; the root is built from it."""
