"""The speed benchmark's job, once for each contender.

The job: every trajectory's score and pathwise gradient, and the pathwise curvature along the mean
pathwise gradient on fresh noise. All contenders get the same cart-pole, weights and noise.
"""

import copy
import os
import warnings
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import nn

import gradsweep
from gradsweep.tasks.core.randomness import BatchKey, Purpose, Stream

SIGMA, BLOCK = 0.3, 256


@dataclass(frozen=True)
class Case:
    trajectories: int
    horizon: int
    width: int
    device: str = "cpu"

    def policy(self):
        torch.manual_seed(0)
        w = self.width
        return nn.Sequential(
            nn.Linear(5, w), nn.Tanh(), nn.Linear(w, w), nn.Tanh(), nn.Linear(w, 1)
        ).to(self.device)

    def draws(self):
        """The starts [n, 4] and noise [step, n, 1] that `analyze` draws: gradient, curvature."""
        for purpose in (Purpose.GRADIENT, Purpose.CURVATURE):
            states, noises = [], []
            for block in range(self.trajectories // BLOCK):
                draw = BatchKey(0, block, purpose, BLOCK)
                generator = torch.Generator().manual_seed(draw.integer(Stream.START))
                noises.append(draw.normal(Stream.ACTIONS, self.horizon, 1).float())
                states.append(CartPole().init(BLOCK, generator))
            yield torch.cat(states).to(self.device), torch.cat(noises, 1).to(self.device)


def observe(xp, state):
    x, angle, velocity, spin = (state[..., k] for k in range(4))
    return xp.stack([x, xp.cos(angle), xp.sin(angle), velocity, spin], -1)


def advance(xp, state, action):
    """A damped cart-pole near hanging down, so that float32 contenders stay comparable."""
    x, angle, velocity, spin = (state[..., k] for k in range(4))
    push, sin, cos = action[..., 0], xp.sin(angle), xp.cos(angle)
    drive = (push + 0.05 * spin * spin * sin) / 1.1
    angular = (-9.81 * sin - cos * drive) / (0.6667 - 0.04545 * cos * cos) - 0.1 * spin
    velocity = velocity + 0.02 * (drive - 0.04545 * angular * cos)
    spin = spin + 0.02 * angular
    x, angle = x + 0.02 * velocity, angle + 0.02 * spin
    cost = angle * angle + 0.1 * x * x + 0.01 * push * push
    return xp.stack([x, angle, velocity, spin], -1), cost


class CartPole:
    """A user's own environment, of which gradsweep knows nothing."""

    action_size = 1

    def init(self, n, generator):
        return torch.rand(n, 4, generator=generator) - 0.5

    def observe(self, state):
        return observe(torch, state)

    def transition(self, state, action):
        state, cost = advance(torch, state, action)
        return state, -cost, torch.zeros_like(cost, dtype=torch.bool)


def with_gradsweep(case, prepared=True, everything=False, backend="auto"):
    env, policy = CartPole(), case.policy()
    settings = {"horizon": case.horizon, "trajectories": case.trajectories, "backend": backend}
    if not everything:
        settings |= {
            "estimators": ["score", "pathwise"],
            "curvature": ["pathwise"],
            "direction": "pathwise",
            "step_search": False,
            "keep_gradients": True,
            "check": False,
        }
    analyze = partial(gradsweep.analyze, env, policy, sigma=SIGMA, **settings)
    if prepared:
        analyze = gradsweep.prepare(env, policy, sigma=SIGMA, **settings)

    def run():
        result = analyze().variables
        if note := result["backend_note"].values.item():
            raise RuntimeError(note)
        if not everything:
            return [
                result[x].values for x in ("score_gradients", "pathwise_gradients", "curvature")
            ]
        return None

    return run


def roll(policy, state, noise):
    """Costs [..., step] and observations [..., step, 5]."""
    costs, observations = [], []
    for step_noise in noise:
        observations.append(observe(torch, state))
        state, cost = advance(torch, state, policy(observations[-1]) + SIGMA * step_noise)
        costs.append(cost)
    return torch.stack(costs, -1), torch.stack(observations, -2)


def score_cotangent(xp, costs, noise):
    """Reward-to-go less its block's leave-one-out mean, times the score of the action's mean."""
    to_go = costs.sum(1)[:, None] - xp.cumsum(costs, 1) + costs
    blocks = to_go.reshape(-1, BLOCK, to_go.shape[1])
    advantage = (blocks - blocks.mean(1)[:, None]).reshape(to_go.shape) * BLOCK / (BLOCK - 1)
    return advantage[..., None] * noise.swapaxes(0, 1) / SIGMA


def double_backward(policy, pathwise, state, noise):
    """One double backward of the mean loss, which beats nested `torch.func.jvp` here."""
    direction = nn.functional.normalize(pathwise.mean(0), dim=0)
    weights = list(policy.parameters())

    def along(x, **options):
        gradients = torch.autograd.grad(x, weights, **options)
        return torch.cat([gradient.flatten() for gradient in gradients]) @ direction

    return along(along(roll(policy, state, noise)[0].sum(1).mean(), create_graph=True))


def with_opacus(case):
    from opacus import GradSampleModule

    warnings.filterwarnings("ignore", "Full backward hook")
    policy = case.policy()
    hooked = GradSampleModule(copy.deepcopy(policy), loss_reduction="sum")
    (state, noise), fresh = case.draws()

    def per_sample(total):
        total.backward()
        gradients = torch.cat([p.grad_sample.flatten(1) for p in hooked.parameters()], 1)
        hooked.zero_grad(set_to_none=True)
        return gradients

    def run():
        costs, observations = roll(hooked, state, noise)
        pathwise = per_sample(costs.sum())
        cotangent = score_cotangent(torch, costs.detach(), noise)
        score = per_sample((hooked(observations.detach()) * cotangent).sum())
        return [x.cpu() for x in (score, pathwise, double_backward(policy, pathwise, *fresh))]

    return run


def with_torch_func(case):
    from torch.func import functional_call, grad, vmap

    policy = case.policy()
    weights = {name: p.detach() for name, p in policy.named_parameters()}
    (state, noise), fresh = case.draws()

    def loss(weights, state, noise):
        costs, observations = roll(partial(functional_call, policy, weights), state, noise)
        return costs.sum(), (costs, observations)

    def surrogate(weights, observations, cotangent):
        return (functional_call(policy, weights, observations) * cotangent).sum()

    def flat(gradients):
        return torch.cat([gradient.flatten(1) for gradient in gradients.values()], 1)

    def run():
        pathwise, (costs, seen) = vmap(grad(loss, has_aux=True), (None, 0, 1))(
            weights, state, noise
        )
        cotangent = score_cotangent(torch, costs, noise)
        score = vmap(grad(surrogate), (None, 0, 0))(weights, seen, cotangent)
        pathwise = flat(pathwise)
        return [x.cpu() for x in (flat(score), pathwise, double_backward(policy, pathwise, *fresh))]

    return run


def with_jax(case, contract=False):
    """With `contract`, the pathwise gradient is also one product over time, as gradsweep's is."""
    # Other contenders share the GPU, so JAX must not take most of its memory at once.
    os.environ.update(JAX_PLATFORMS=case.device, XLA_PYTHON_CLIENT_PREALLOCATE="false")
    import jax
    import jax.numpy as jnp
    from jax.flatten_util import ravel_pytree

    weights = [jnp.asarray(p.detach().cpu().numpy()) for p in case.policy().parameters()]
    draws = [[jnp.asarray(x.cpu().numpy()) for x in draw] for draw in case.draws()]
    unravel = ravel_pytree(weights)[1]

    def policy(w, x):
        return jnp.tanh(jnp.tanh(x @ w[0].T + w[1]) @ w[2].T + w[3]) @ w[4].T + w[5]

    def loss(w, state, noise):
        def step(state, step_noise):
            seen = observe(jnp, state)
            state, cost = advance(jnp, state, policy(w, seen) + SIGMA * step_noise)
            return state, (cost, seen)

        _, (costs, seen) = jax.lax.scan(step, state, noise)
        return costs.sum(), (costs, seen)

    def surrogate(w, seen, cotangent):
        return (policy(w, seen) * cotangent).sum()

    def flat(gradients):
        return jnp.concatenate([g.reshape(len(g), -1) for g in gradients], 1)

    @jax.jit
    def job(w, draws):
        (state, noise), fresh = draws
        pull_back = jax.vmap(jax.grad(surrogate), (None, 0, 0))
        gradient = jax.grad(loss, argnums=2 if contract else 0, has_aux=True)
        pathwise, (costs, seen) = jax.vmap(gradient, (None, 0, 1))(w, state, noise)
        if contract:
            pathwise = pull_back(w, seen, pathwise / SIGMA)
        score = pull_back(w, seen, score_cotangent(jnp, costs, noise))
        pathwise = flat(pathwise)
        mean = pathwise.mean(0)
        direction = unravel(mean / jnp.linalg.norm(mean))

        def slope(w):
            return jax.jvp(lambda w: loss(w, *fresh)[0] / len(state), (w,), (direction,))[1]

        return flat(score), pathwise, jax.jvp(slope, (w,), (direction,))[1]

    return lambda: [np.asarray(x) for x in job(weights, draws)]


CONTENDERS = {
    "prepare": with_gradsweep,
    "analyze": partial(with_gradsweep, prepared=False),
    "JAX": with_jax,
    "JAX, contracted": partial(with_jax, contract=True),
    "recorded": partial(with_gradsweep, backend="recorded"),
    "inductor": partial(with_gradsweep, backend="inductor"),
    "Opacus": with_opacus,
    "torch.func": with_torch_func,
    "default analysis": partial(with_gradsweep, everything=True),
}
