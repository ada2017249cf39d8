import copy
import pickle

import numpy as np
import pytest
import torch

import gradsweep
from gradsweep.tasks.checkpoints import load_checkpoint

jax = pytest.importorskip("jax")
import jax.numpy as jnp  # noqa: E402
from jax_twins import (  # noqa: E402
    Point,
    TorchPolicy,
    TorchTwin,
    assert_same,
    jax_policy,
    network,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning")

SMALL = {"horizon": 8, "trajectories": 24, "check": False, "step_search": False}


def test_it_trains_on_a_torch_simulator_as_its_twin_does():
    ours, theirs = jax_policy(), TorchPolicy()
    histories = [gradsweep.train(TorchTwin(), x, iterations=2, **SMALL) for x in (ours, theirs)]
    assert_same(*histories)
    for name, x in theirs.named_parameters():
        np.testing.assert_allclose(ours.params[name], x.detach(), 1e-8)
        assert not np.allclose(ours.params[name], weights()[name])


def test_parameters_are_in_pytree_order_and_frozen_ones_are_left_out():
    params = {"z": [np.ones(2), 3.0], "a": {"type": np.zeros(1)}, "n": np.int32(2), "s": np.ones(1)}
    policy = gradsweep.JaxPolicy(print, params, frozen=["s"])
    assert [name for name, _ in policy.named_parameters()] == ["a/type", "z/0", "z/1"]
    for twin in (copy.deepcopy(policy), pickle.loads(pickle.dumps(policy))):
        jax.tree.map(np.testing.assert_array_equal, twin.params, params)
    with pytest.raises(ValueError, match="frozen names 'b'"):
        gradsweep.JaxPolicy(print, params, frozen=["b"])


def test_a_recurrent_policy_with_tanh_has_the_gradient_of_jax_grad():
    def apply(params, obs, memory):
        memory = params["keep"] * memory + obs
        return (params["gain"] * memory, 1e-4), memory

    def loss(params):
        x, memory, total = 1.0, 0.0, 0.0
        for _ in range(3):
            (mean, _), memory = apply(params, x, memory)
            x += jnp.tanh(mean)
            total += x**2
        return total

    params = {"gain": np.float32(-0.3), "keep": np.float32(0.5)}
    policy = gradsweep.JaxPolicy(
        apply, params, initial_state=lambda n: jnp.zeros((n, 1)), tanh=True
    )
    env = Point(lambda x, action: (x + action, -((x + action) ** 2)))
    found = gradsweep.analyze(env, policy, **SMALL | {"horizon": 3, "curvature": []})
    assert found.backend == "jax"
    expected = jax.tree.leaves(jax.jit(jax.grad(loss))(params))
    np.testing.assert_allclose(found.gradient.sel(estimator="pathwise"), expected, 1e-3)


def test_a_pickled_pytree_loads_whole_or_not_at_all():
    saved = jax.tree.map(jnp.asarray, weights(seed=1))
    loaded = load_checkpoint(jax_policy(), pickle.dumps(saved))
    torch.testing.assert_close(loaded.state_dict(), TorchPolicy(1).state_dict(), rtol=1e-6, atol=0)
    del saved["b"]
    with pytest.raises(ValueError, match="it lacks b"):
        load_checkpoint(jax_policy(), pickle.dumps(saved))


def test_training_with_a_critic_leaves_all_of_the_policy_in_its_params():
    policy, shape = jax_policy(), {"horizon": 2, "trajectories": 8, "discount": 0.9}
    gradsweep.train(TorchTwin(), policy, critic={"hidden": [2]}, iterations=2, check=False, **shape)
    seen = TorchTwin().observe(TorchTwin().init(1, None))
    in_jax = network(np, policy.params, {name: x.numpy() for name, x in seen.items()})
    np.testing.assert_allclose(policy(seen)[0].detach(), in_jax[0], 1e-12)


def test_a_hook_is_not_skipped():
    policy = gradsweep.JaxPolicy(lambda gain, obs: obs @ gain, np.ones((1, 1), "f"))
    policy.register_forward_pre_hook(lambda _, arguments: 3 * arguments[0])
    env = Point(lambda x, action: (x, -action))
    found = gradsweep.analyze(env, policy, **SMALL | {"horizon": 1, "sigma": 1e-6, "curvature": []})
    assert found.loss.item() == pytest.approx(3)
