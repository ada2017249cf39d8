"""One module per command. Each imports what is heavy inside its function, so `--help` is quick."""
