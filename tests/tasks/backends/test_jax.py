"""The same physics in JAX and in torch must give the same numbers, by every route."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import gradsweep
from gradsweep.tasks.adapters import adapt
from gradsweep.tasks.backends.choice import choose_backends
from gradsweep.tasks.backends.recording.recorder import RecordingCache
from gradsweep.tasks.backends.recording.step import Recording
from gradsweep.tasks.core.problem import Problem
from gradsweep.tasks.core.randomness import Purpose
from gradsweep.tasks.core.trees import tensors, tree_map
from gradsweep.tasks.spec.settings import Settings

jax = pytest.importorskip("jax")
from jax_twins import (  # noqa: E402
    TRACES,
    JaxTwin,
    TorchPolicy,
    TorchTwin,
    assert_same,
    critic,
    jax_policy,
)

from gradsweep.tasks.backends.jax.translation import Translation  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning")

# The second block is short. Some episodes fall and then turn NaN, and the others time out.
SETTINGS = {"horizon": 8, "trajectories": 40, "block": 24, "discount": 0.9, "reward_scale": 0.7}
SETTINGS |= {"squash": 1.5, "keep_gradients": True, "check": False, "step_search": False}
LIMIT = 7


def analyze(env, policy, **changes):
    return gradsweep.analyze(env(limit=LIMIT), policy, value=critic, **SETTINGS | changes)


@pytest.fixture(scope="module")
def reference():
    return analyze(TorchTwin, TorchPolicy(), backend="eager")


@pytest.mark.parametrize("policy", [TorchPolicy, jax_policy])
def test_every_number_equals_the_torch_twins(policy, reference):
    found = analyze(JaxTwin, policy())
    assert (found.backend, found.backend_note) == ("jax", "")
    assert np.isfinite(found.pathwise_gradients).all()
    assert np.isfinite(found.curvature_by_method).all()
    assert_same(found, reference)
    assert not jax.config.jax_enable_x64
    assert jax.config.jax_compilation_cache_dir is None


def test_other_weights_seeds_and_horizons_compile_nothing(caplog):
    analyze(JaxTwin, TorchPolicy())
    changes, traces = {"seed": 5, "horizon": 11, "discount": 0.8, "squash": 2.0}, len(TRACES)
    with jax.log_compiles():
        found = analyze(JaxTwin, TorchPolicy(seed=1), **changes)
    assert (caplog.text, len(TRACES)) == ("", traces)
    assert_same(found, analyze(TorchTwin, TorchPolicy(seed=1), **changes))


def test_the_bridge_gives_true_second_derivatives_after_a_warm_up():
    changes = {"backend": "eager", "warmup": 3, "action_hessian": True, "trajectories": 24}
    # Episodes that end at different steps would leave the Hessian unresolved.
    found, wanted = (
        analyze(partial(twin, bound=9.0), TorchPolicy(), **changes) for twin in (JaxTwin, TorchTwin)
    )
    assert np.isfinite(found.action_hessian).all()
    assert_same(found, wanted)


def test_remedies_equal_the_torch_twins():
    names = ["score", "decay(0.7)", "truncate(3)", "detach_observation", "gae(0.9)"]
    changes = {"estimators": names, "direction": "score", "curvature": []}
    found = analyze(JaxTwin, TorchPolicy(), **changes)
    assert found.backend_note == ""
    assert_same(found, analyze(TorchTwin, TorchPolicy(), **changes))


@pytest.mark.parametrize(
    "fields",
    [
        {"record_norms": True, "decay": 0.9, "state_clip": 0.5},
        {"record_norms": True, "truncate": 3, "detach_observation": True, "closing": True},
        {"mix": True, "decay": 0.5},
    ],
)
def test_backward_rules_equal_autograds(fields):
    problem = Problem(adapt(JaxTwin(limit=LIMIT)), TorchPolicy(), Settings(**SETTINGS), critic)
    fast, eager = choose_backends(problem, RecordingCache())
    with problem.actor.isolated():
        start = problem.start(problem.key(0, Purpose.GRADIENT))
        batch = fast.rollout(start, None).trajectories()
        given = {"closing": tree_map(torch.cos, batch.observations), "mix": batch[:9].score}
        rule = gradsweep.BackwardRule(**fields | {x: given[x] for x in given if x in fields})
        found, expected = (x.rollout(start, rule).vjp(rule) for x in (fast, eager))
    assert 0 < batch.alive[:, LIMIT - 1].sum() < len(batch)
    torch.testing.assert_close(
        *((batch.masked(x.cotangent), x.alphas, x.states) for x in (found, expected)),
        rtol=1e-9,
        atol=1e-11,
    )


class Recurrent(nn.Module):
    def __init__(self, activation=torch.tanh):
        super().__init__()
        self.cell, self.head, self.activation = nn.GRUCell(2, 3), nn.Linear(3, 2), activation
        self.first = nn.Parameter(torch.ones(3))

    def initial_state(self, n):
        return self.first.expand(n, 3)

    def forward(self, observation, memory):
        memory = self.cell(observation["speeds"], memory)
        return self.head(self.activation(memory)), memory


@pytest.mark.parametrize(
    ("activation", "backend", "note"),
    [(torch.tanh, "jax", ""), (torch.atan, "eager", "no JAX rule for the policy's `torch.atan`")],
)
def test_a_recurrent_module_is_translated_or_bridged(activation, backend, note):
    torch.manual_seed(0)
    policy = Recurrent(activation).double()
    found = analyze(JaxTwin, policy, curvature=[])
    assert found.backend == backend
    assert note in found.backend_note.item()
    assert_same(found, analyze(TorchTwin, policy, curvature=[], backend="eager"))


def test_a_translation_that_differs_from_its_module_is_declined():
    policy = TorchPolicy()
    policy.register_forward_pre_hook(lambda _, args: _steepen(args[0]))
    found = analyze(JaxTwin, policy, curvature=[])
    assert found.backend == "eager"
    assert "other values or derivatives than its module" in found.backend_note.item()


def _steepen(observation):
    """A hook on a node, which no recording can see."""
    speeds = observation["speeds"].view_as(observation["speeds"])
    if speeds.grad_fn:
        speeds.grad_fn.register_prehook(lambda cotangents: (2 * cotangents[0],))
    return observation | {"speeds": speeds}


def test_translated_operations_have_torchs_values_and_derivatives():
    functional = nn.functional
    norm, table = nn.LayerNorm(6).double(), torch.randn(4, 6, dtype=torch.float64)

    def everything(x):
        left, right = x.chunk(2, 1)
        return (
            *(f(x) for f in (functional.relu, functional.elu, functional.silu, functional.gelu)),
            *(f(x) for f in (functional.softplus, functional.leaky_relu, torch.abs, norm)),
            x.clamp(0, 1) * x.detach() / (1 - x.sigmoid()) + x.softmax(1).pow(2),
            torch.stack([left, right.exp().rsqrt()], 2).permute(0, 2, 1).flatten(1)[:, 1::2],
            torch.where(x > 0.5, x.mean(1, keepdim=True), x[:, -1:]).relu_().sum(0),
            functional.embedding(torch.tensor([3, 1]), table) @ x.T,
        )

    x = torch.linspace(-2, 3, 36, dtype=torch.float64).view(6, 6).round(decimals=0) / 2
    recording = Recording(everything, (x,), [])
    translation, constants = (
        Translation(recording.program),
        [c.numpy() for c in recording.constants],
    )
    expected = torch.func.vjp(everything, x)
    with jax.enable_x64():

        def both(x):
            found, back = jax.vjp(lambda x: translation(x, *constants), x)
            return *found, *back(found)

        found = jax.jit(both)(x.numpy())
    for a, b in zip(found, tensors((expected[0], expected[1](expected[0]))), strict=True):
        np.testing.assert_allclose(a, b.detach(), 1e-10, 1e-12)


def test_a_write_through_a_view_is_declined():
    def overwrite(x):
        y = x.clone()
        y[:, 0].clamp_(min=5)
        return y

    with pytest.raises(gradsweep.UnsupportedError, match="through a view"):
        Translation(Recording(overwrite, (torch.ones(2, 2),), []).program)
