"""Finding what is wrong with a simulator or a policy."""
