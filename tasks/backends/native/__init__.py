"""A recorded step as generated C, with the whole loop over time inside one call."""
