"""From merged moments to each estimator's gradient, variance and error, and to a verdict."""
