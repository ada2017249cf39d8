"""Each backward rule as its definition, in a plain float64 loop over one trajectory."""

import torch
from simulators import Taped, swing
from torch import nn


class Nested:
    """Pendulums with a nested state that holds a constant and a counter. They fall or time out."""

    action_size = 2

    def __init__(self, physics=swing):
        self.physics = physics

    def init(self, n, generator):
        x = torch.rand(n, 6, generator=generator, dtype=torch.float64) - 0.5
        age = torch.randint(8, (n,), generator=generator)
        return {"body": (x[:, :2], x[:, 2:4]), "goal": x[:, 4], "age": age}

    def observe(self, state):
        position, velocity = state["body"]
        return torch.cat([position.sin(), velocity * state["goal"][:, None].cos()], 1)

    def transition(self, state, action):
        position, velocity = self.physics(*state["body"], 3 * action)
        reward = -(position - state["goal"][:, None]).square().sum(1) - action[:, 0].cos()
        state = {"body": (position, velocity), "goal": state["goal"], "age": state["age"] + 1}
        return state, reward, position[:, 0].abs() > 0.8, state["age"] >= 10


class Hiding:
    """`Nested` behind `reset` and `step`. With `once`, a backward pass frees its tape."""

    num_actions = 2

    def __init__(self, num_envs, once=True):
        self.num_envs, self.resets = num_envs, 0
        self.inner = Nested(Taped.apply if once else swing)

    def reset(self, seed):
        self.resets += 1
        self.state = self.inner.init(self.num_envs, torch.Generator().manual_seed(seed))
        return self.inner.observe(self.state)

    def step(self, action):
        self.state, *outcome = self.inner.transition(self.state, action)
        seen = self.inner.observe(self.state)
        return seen, *outcome, {"obs_before_reset": seen}


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRUCell(4, 3), nn.Linear(3, 4)

    def initial_state(self, n):
        return torch.zeros(n, 3)

    def forward(self, observation, memory):
        memory = self.cell(observation, memory)
        mean, log_std = self.head(memory).chunk(2, 1)
        return (mean, 0.3 * log_std.exp()), memory


def critic(observation):
    return observation.cos().sum(1) - observation[:, 0]


def loop(
    policy, state, noise, *, value=None, discount=1.0,
    decay=1.0, truncate=None, state_clip=None, detach_observation=False,
):  # fmt: skip
    """For one trajectory of `Nested`: the loss, the policy's outputs and each step's state."""
    env, loss, outputs, states = Nested(), 0, [], []
    memory = policy.initial_state(1).double() if hasattr(policy, "initial_state") else None
    for t, e in enumerate(noise):
        flat = torch.cat([*state["body"], state["goal"][:, None]], 1)
        if truncate and t % truncate == 0:
            if value and t:
                loss = loss - discount**t * value(env.observe(state)).sum()
            flat = flat.detach()
        flat = flat if flat.requires_grad else flat.requires_grad_()
        if state_clip:
            flat.register_hook(lambda c: c * min(1, state_clip / c.norm()))
        states.append(flat := decay * flat + (1 - decay) * flat.detach())
        state = {"body": (flat[:, :2], flat[:, 2:4]), "goal": flat[:, 4], "age": state["age"]}
        seen = env.observe(state).detach() if detach_observation else env.observe(state)
        output, memory = (policy(seen), None) if memory is None else policy(seen, memory)
        outputs.append(output if isinstance(output, tuple) else (output,))
        mean, std = (*outputs[-1], 0.3)[:2]
        state, reward, fell, timed_out = env.transition(state, mean + std * e)
        loss = loss - discount**t * reward.sum()
        if value and not fell and (timed_out or t + 1 == len(noise)):
            loss = loss - discount ** (t + 1) * value(env.observe(state)).sum()
        if fell or timed_out:
            break
    return loss, outputs, states
