"""The Zarr store. Workers write each cell under `cells/`, and the root is built from that."""
