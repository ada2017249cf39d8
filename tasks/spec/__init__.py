"""Settings, result variables, the catalog and errors. Nothing here imports torch."""
