"""Ways to simulate a batch and differentiate its loss, and the choice between them."""
