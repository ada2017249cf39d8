"""What a worker computes. Nothing here knows of Dask or Zarr."""
