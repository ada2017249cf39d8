import shutil

import numpy as np
import pytest
from sweeps import run, save

pytest.importorskip("jax")
import jax_twins


def test_a_sweep_in_jax_equals_one_in_torch(tmp_path, two_workers):
    shutil.copy(jax_twins.__file__, tmp_path / "twins.py")
    workflow = {
        **{"horizon": 8, "trajectories": 24, "keep_gradients": True, "check": False},
        "curvature": ["pathwise"],
        "sweep": {
            "env.name": ["twins.py:TorchTwin", "twins.py:JaxTwin"],
            "policy.name": ["twins.py:TorchPolicy", "twins.py:jax_policy"],
        },
    }
    results = run(save(tmp_path, workflow), tmp_path / "store", two_workers)
    assert set(results.status.values.flat) == {"done"}
    assert (results.backend.sel(env_name="twins.py:JaxTwin") == "jax").all()
    for name in ("pathwise_gradients", "score_gradients", "curvature_by_method"):
        cells = results[name].values.reshape(4, -1)
        assert np.isfinite(cells).all()
        np.testing.assert_allclose(cells, cells[[0, 0, 0, 0]], 1e-8, 1e-10)
