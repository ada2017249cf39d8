"""The estimators, one a file.

`protocol` says what an estimator is, and `block` computes each one's gradients on one block.
"""
