"""Whatever wraps a part of a policy or a critic, the gradient is a plain loop's, or is refused."""

import copy
import random

import numpy as np
import pytest
import torch
from numerics import Bandit, Springs, analyze, assert_equals_loop, loop, perceptron
from odd_policies import Built, Recurrent
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

import gradsweep
from gradsweep.tasks.backends.native.policy import NativePolicy
from gradsweep.tasks.per_sample.audit import RouteAudit
from gradsweep.tasks.per_sample.layers import Sums
from gradsweep.tasks.per_sample.replay import Replay

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*torch.jit", "ignore:None of the inputs", "ignore::gradsweep.GradsweepWarning"
)
SHAPE = {"horizon": 3, "trajectories": 6}


def checkpointed(module, reentrant=False):
    return Built(lambda m, x: checkpoint(m.inner, x, use_reentrant=reentrant), inner=module)


def compiled_in_place(module):
    module.compile()
    return module


def compiled_forward(module):
    module.forward = torch.compile(module.forward)
    return module


WRAPPERS = {
    "compile": torch.compile,
    "compile in place": compiled_in_place,
    "compiled forward": compiled_forward,
    "script": torch.jit.script,
    "DataParallel": lambda module: nn.DataParallel(module, [0]),
    "checkpoint": checkpointed,
    "reentrant": lambda module: checkpointed(module, True),
}
PARAMETRIZATIONS = [
    parametrizations.weight_norm,
    parametrizations.orthogonal,
    lambda layer: parametrizations.spectral_norm(layer).eval(),
    lambda layer: parametrize.register_parametrization(layer, "weight", nn.Tanh()),
]


def random_network(outputs, rng, used):
    """A perceptron with wrappers round random parts, and a plain twin with the same weights."""

    def wrapped(module, plain, scriptable):
        if rng.random() < 0.65:
            return module, plain, scriptable
        used.append(name := rng.choice([x for x in WRAPPERS if scriptable or x != "script"]))
        return WRAPPERS[name](module), plain, False

    def block(inputs, outputs):
        layer, special = nn.Linear(inputs, outputs).double(), rng.random() < 0.3
        layer = rng.choice(PARAMETRIZATIONS)(layer) if special else layer
        activation = rng.choice([nn.Tanh, nn.ELU, nn.Softsign])
        return joined(
            [wrapped(layer, copy.deepcopy(layer), not special), (activation(), activation(), True)]
        )

    def joined(parts):
        modules, plain, scriptable = zip(*parts, strict=True)
        return wrapped(nn.Sequential(*modules), nn.Sequential(*plain), all(scriptable))

    return joined([block(3, 4), block(4, outputs)])[:2]


def in_a_window(policy, value, finish):
    """The `.grad` that `finish` leaves, on fixed noise."""
    torch.manual_seed(0)
    env, window, loss = Springs(), gradsweep.Window(policy), 0
    state = env.init(6, None)
    for _ in range(3):
        noise = torch.randn(6, 2, dtype=torch.float64)
        action = window.sample(state, noise=noise) if finish else policy(state) + 0.3 * noise
        state, reward, done = env.transition(state, action)
        loss, last = loss - reward.mean(), value(state)[:, 0]
        if finish:
            window.record(reward, done, last)
    window.backward("pathwise") if finish else (loss - last.mean()).backward()
    return torch.cat([p.grad.flatten() for p in policy.parameters()])


@pytest.mark.parametrize("seed", range(24))
def test_random_wrappers(seed):
    torch.manual_seed(seed)
    rng, used = random.Random(seed), []
    (policy, plain), (value, plain_value) = (random_network(n, rng, used) for n in (2, 1))
    backend = "native" if seed == 1 else rng.choice(["eager", "recorded"])
    settings = SHAPE | {"keep_gradients": True, "curvature": ["pathwise"]}
    try:
        found = analyze(Springs(), policy, value=value, backend=backend, **settings)
    except (ValueError, RuntimeError) as error:
        if "reentrant" in used and "use_reentrant=False" in str(error):
            return
        raise
    expected = analyze(Springs(), plain, value=plain_value, backend="eager", **settings)
    for name in ("score_gradients", "pathwise_gradients", "curvature"):
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-8, atol=1e-10)
    np.testing.assert_allclose(
        analyze(Springs(), policy, backend="eager", **settings).pathwise_gradients,
        loop(Springs(), plain, **SHAPE)[2],
        atol=1e-10,
    )
    # The user's own call of a compiled critic would spend seconds on compiling.
    with torch.compiler.set_stance("force_eager" if "compile" in "".join(used) else "default"):
        torch.testing.assert_close(
            in_a_window(policy, value, True), in_a_window(plain, plain_value, False)
        )


def half_and_half():
    layer = nn.Linear(1, 1)
    nn.init.constant_(layer.weight, 0.5), nn.init.constant_(layer.bias, 0.5)
    return nn.Sequential(layer)


class OneTarget(Bandit):
    def init(self, n, generator):
        return torch.ones(n, 1)


@pytest.mark.parametrize("backend", ["eager", "recorded", "native"])
@pytest.mark.parametrize("wrap", [torch.compile, compiled_forward])
def test_a_compiled_policy(wrap, backend):
    env, settings = OneTarget(lambda a: (a - 3) ** 2), {"horizon": 1, "trajectories": 4}
    result = analyze(
        env, wrap(half_and_half()), sigma=1e-9, backend=backend, curvature=[], **settings
    )
    np.testing.assert_allclose(result.gradient.sel(estimator="pathwise"), [-4, -4], rtol=1e-6)


def test_a_compiled_policy_in_a_window_and_in_training():
    plain, policy, value = perceptron().double(), torch.compile(perceptron().double()), lambda x: x
    torch.testing.assert_close(in_a_window(policy, value, True), in_a_window(plain, value, False))
    found, expected = (
        gradsweep.train(Springs(), x, iterations=2, check=False, **SHAPE) for x in (policy, plain)
    )
    np.testing.assert_allclose(found.loss, expected.loss)
    torch.testing.assert_close(list(policy.parameters()), list(plain.parameters()))


@pytest.mark.parametrize("wrap", [WRAPPERS["DataParallel"], torch.compile])
def test_a_wrapped_recurrent_policy_keeps_its_memory(wrap):
    policy = Recurrent(nn.GRUCell).double()
    found = analyze(
        Springs(), wrap(nn.DataParallel(policy, [0])), keep_gradients=True, curvature=[], **SHAPE
    )
    np.testing.assert_allclose(found.pathwise_gradients, loop(Springs(), policy, **SHAPE)[2])


def test_a_traced_policy():
    traced = torch.jit.trace(perceptron().double(), torch.ones(2, 3, dtype=torch.float64))
    assert_equals_loop(Springs(), traced)


def test_a_script_that_lost_its_initial_state_is_refused():
    with pytest.raises(TypeError, match=r"torch\.jit\.export"):
        analyze(Springs(), torch.jit.script(nn.Bilinear(3, 3, 2)), **SHAPE)


def test_a_reentrant_checkpoint_is_refused_where_torch_would_give_zero():
    policy = nn.Sequential(checkpointed(nn.Linear(3, 3), True), nn.Linear(3, 2))
    with pytest.raises(ValueError, match="use_reentrant=False"):
        analyze(Springs(), policy, horizon=1, trajectories=4)


@pytest.mark.parametrize("name", ["compile", "DataParallel", "script", "checkpoint"])
def test_a_critic_that_shares_a_wrapped_trunk_is_held_fixed_or_refused(name):
    policy, head = perceptron().double(), nn.Linear(5, 1).double()

    def with_trunk(trunk):
        return analyze(
            Springs(), policy, value=nn.Sequential(trunk, head), **SHAPE
        ).curvature_by_method

    if name == "script":
        with pytest.raises(ValueError, match="cannot be held fixed"):
            with_trunk(WRAPPERS[name](policy[:2]))
    else:
        np.testing.assert_allclose(
            with_trunk(WRAPPERS[name](policy[:2])), with_trunk(copy.deepcopy(policy[:2]))
        )


def test_the_audit_catches_a_wrong_route(monkeypatch):
    monkeypatch.setattr(Sums, "add", lambda *_: None)
    assert_equals_loop(Springs(), perceptron(), backend="eager")


def test_the_audit_catches_a_wrong_native_contraction(monkeypatch):
    calls, gradients = [], NativePolicy.gradients

    def slightly_wrong(*arguments):
        calls.append(gradients(*arguments))
        arguments[-1][..., 0] *= 1.01

    monkeypatch.setattr(NativePolicy, "gradients", slightly_wrong)
    assert_equals_loop(Springs(), perceptron(), backend="native")
    assert len(calls) == 1


def test_a_hook_on_a_weight_acts_once():
    policy, plain = perceptron().double(), perceptron().double()
    for each in (policy, plain):
        each[0].weight.register_hook(lambda gradient: 0.5 * gradient)
    found = analyze(Springs(), policy, keep_gradients=True, curvature=[], **SHAPE)
    np.testing.assert_allclose(found.pathwise_gradients, loop(Springs(), plain, **SHAPE)[2])
    torch.testing.assert_close(*(in_a_window(x, torch.sin, x is policy) for x in (policy, plain)))


def test_a_backward_pass_that_mixes_trajectories_is_refused():
    policy = perceptron().double()
    policy[0].bias.register_hook(torch.sign)
    with pytest.raises(ValueError, match="do not add up"):
        analyze(Springs(), policy, **SHAPE)


def test_a_policy_is_audited_once(monkeypatch):
    calls, compare = [], RouteAudit._compare
    monkeypatch.setattr(RouteAudit, "_compare", lambda *x: calls.append(x) or compare(*x))
    analyzer = gradsweep.prepare(
        Springs(), perceptron(), block=2, curvature=[], check=False, **SHAPE
    )
    analyzer(), analyzer(seed=1)
    assert len(calls) == 2  # Score and pathwise.


@pytest.mark.parametrize("gain", [0, 1, 30, 1e3])
@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU, lambda: nn.LayerNorm(64)])
def test_float32_raises_no_false_alarm(activation, gain, monkeypatch):
    monkeypatch.delattr(Replay, "_one_by_one")
    policy = perceptron(activation, 64).append(nn.Tanh())
    policy[0].weight.data *= gain
    result = analyze(Springs(), policy, torch.float32, horizon=16, trajectories=32, curvature=[])
    assert np.isfinite(result.gradient.sel(estimator="score")).all()
