"""What every built-in environment promises."""

import copy
from pkgutil import resolve_name

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gradsweep.tasks import environments
from gradsweep.tasks.environments import Heaviside, Pushing, action_size, observation_size
from gradsweep.tasks.spec.catalog import ENVIRONMENTS, OPTIMIZERS, POLICIES

CLASSES = [getattr(environments, name) for name in environments.__all__ if name[0].isupper()]
CONTINUOUS = [kind for kind in CLASSES if getattr(kind, "differentiable", True)]


@pytest.fixture(params=[*CONTINUOUS, lambda: Heaviside(width=1)], ids=lambda make: make.__name__)
def env(request):
    return request.param()


def sample(env, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    state = env.init(5, generator)
    state = state + 0.1 * torch.randn(state.shape, generator=generator)
    return state.to(dtype), torch.randn(5, env.action_size, generator=generator).to(dtype) / 2


def test_every_catalog_entry_resolves():
    factories = [
        resolve_name(t) for group in (ENVIRONMENTS, POLICIES, OPTIMIZERS) for t in group.values()
    ]
    assert all(map(callable, factories))
    assert set(CLASSES) <= set(factories)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_step_keeps_dtype_and_device(env, dtype, device):
    state, action = (x.to(device) for x in sample(env, dtype))
    after, reward, done = env.transition(state, action)
    observation = env.observe(after)
    assert (after.shape, reward.shape, done.shape) == (state.shape, (5,), (5,))
    assert observation.shape == (5, observation_size(env))
    assert {after.dtype, reward.dtype, observation.dtype} == {dtype}
    assert done.dtype == torch.bool
    assert {x.device.type for x in (after, reward, done, observation)} == {device}


def test_settings_may_be_tensors_that_are_never_read(env):
    state, action = sample(env, torch.float32)
    swapped, hollow = copy.copy(env), copy.copy(env)
    for name, value in vars(env).items():
        if isinstance(value, float):
            setattr(swapped, name, torch.tensor(value))
            setattr(hollow, name, torch.empty((), device="meta"))
    torch.testing.assert_close(swapped.transition(state, action), env.transition(state, action))
    assert hollow.transition(state.to("meta"), action.to("meta"))[1].is_meta


def test_nothing_is_written_in_place(env):
    class NoWrites(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            assert not operation._schema.is_mutable, operation
            return operation(*args, **kwargs or {})

    state, action = sample(env)
    with NoWrites():
        env.observe(env.transition(state, action)[0])


def test_first_and_second_derivatives_match_differences(env):
    inputs = [x.requires_grad_() for x in sample(env)]

    def step(state, action):
        after, reward, _ = env.transition(state, action)
        return torch.cat([env.observe(after), reward[:, None]], -1)

    assert torch.autograd.gradcheck(step, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(step, inputs, fast_mode=True)


def test_whole_numbers_become_floats():
    assert type(Pushing(stiffness=10).stiffness) is float


@pytest.mark.parametrize(
    "arguments",
    [
        {"stiffness": -1},
        {"damping": 1.5},
        {"stiffness": True},
        {"timestep": float("nan")},
        {"k": 1},
    ],
)
def test_a_bad_setting_is_named(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        Pushing(**arguments)


def test_sizes_of_a_stateful_environment_are_measured_without_drawing_numbers():
    class Simulator:
        num_envs, num_actions, num_obs = 4, 2, 99

        def reset(self):
            return {"joints": torch.randn(4, 3), "image": torch.zeros(4, 2, 5)}, {}

    before = torch.get_rng_state()
    assert observation_size(Simulator()) == {"joints": 3, "image": 10}
    assert action_size(Simulator()) == 2
    assert torch.equal(before, torch.get_rng_state())
    with pytest.raises(TypeError, match="num_actions"):
        action_size(object())
