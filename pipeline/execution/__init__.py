"""Running a workflow: the Dask graph, its scheduling, workers and clusters."""
