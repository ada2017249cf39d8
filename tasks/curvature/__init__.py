"""The second derivative of the loss along a direction, by three methods that check each other."""
