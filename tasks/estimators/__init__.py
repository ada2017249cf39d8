"""The estimators, one a file, and the two stages that measure them.

`protocol` says what an estimator is. `block` computes each one's gradients on one block, and
`estimate` turns the merged blocks into errors and a verdict.
"""
