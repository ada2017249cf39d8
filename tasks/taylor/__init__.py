"""Second-order forward differentiation along one direction.

A tensor carries a *jet*, its first and second derivative in the distance moved. One pass then gives
every trajectory's slope and curvature, with no graph and five matrix products a linear layer.
Nested `torch.func.jvp` does the same several times slower, since it multiplies by known zeros.
"""
