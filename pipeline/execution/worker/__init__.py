"""What runs inside a Dask worker: building a cell, and its tasks with their guards."""
