"""Compare recorded and compiled steps with the user's own code."""

import numpy as np
from numerics import Springs, analyze

SMALL = {"horizon": 6, "trajectories": 16, "keep_gradients": True}
COMPARED = ("trajectory_loss", "score_gradients", "pathwise_gradients", "gradient", "variance")


class Wrapped(Springs):
    def __init__(self, change):
        super().__init__()
        self.change, self.steps = change, 0

    def init(self, n, generator):
        self.steps = 0
        return super().init(n, generator)

    def transition(self, state, action):
        return super().transition(state, self.change(self, action))


def assert_agree(env, policy, tolerance, failure="", **settings):
    plain = analyze(env, policy, backend="eager", **SMALL | settings)
    for compile in (False, True):
        fused = analyze(env, policy, compile=compile, **SMALL | settings)
        assert_same(fused, plain, tolerance, failure if compile else "")
        assert failure in fused.backend_note.item() or not compile
    return fused


def assert_same(fused, plain, tolerance, failure):
    extra = set(fused.warnings.item().splitlines()) - set(plain.warnings.item().splitlines())
    assert len(extra) == bool(failure), extra
    assert all(failure in line for line in extra)
    np.testing.assert_array_equal(fused.nonfinite, plain.nonfinite)
    for name in COMPARED:
        size = np.nanmax(np.abs(plain[name]))
        np.testing.assert_allclose(
            fused[name], plain[name], tolerance, tolerance * size, err_msg=name
        )
    np.testing.assert_allclose(
        fused.curvature_by_method[0], plain.curvature_by_method[0], tolerance
    )
