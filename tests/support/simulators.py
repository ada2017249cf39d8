"""A stateful simulator with every bad habit of the real ones, and a plain loop to compare with."""

import threading

import torch


def swing(position, velocity, force):
    """Pendulums, one a column."""
    velocity = velocity + 0.2 * (force - 2 * position.sin())
    return position + 0.2 * velocity, velocity


def reward_of(position, velocity, force):
    return -(position.square() + 0.1 * velocity.square() + 0.01 * force.square()).sum(-1)


class Taped(torch.autograd.Function):
    """`swing` on a tape that one backward pass frees, and that a second derivative leaves out."""

    @staticmethod
    def forward(ctx, *inputs):
        with torch.enable_grad():
            ctx.leaves = [x.detach().clone().requires_grad_() for x in inputs]
            ctx.outputs = swing(*ctx.leaves)
        return tuple(x.detach().clone() for x in ctx.outputs)

    @staticmethod
    def backward(ctx, *cotangents):
        return torch.autograd.grad(ctx.outputs, ctx.leaves, [x.detach() for x in cotangents])


class Swings:
    """Resets inside `step`, reuses buffers, uses the global generator and cannot be pickled."""

    num_actions, num_obs = 2, 99

    def __init__(
        self, num_envs=8, physics=swing, limit=1e9, length=1000, as_dict=False, dtype=torch.float64
    ):
        self.num_envs, self.physics, self.limit, self.length = num_envs, physics, limit, length
        self.as_dict, self.dtype = as_dict, dtype
        self.seed = 7
        self.lock = threading.Lock()
        self.done = torch.zeros(num_envs, dtype=torch.int64)
        self.info = {}
        self.episodes = []

    def reset(self, env_ids=None):
        if env_ids is None:
            self.state = self.draw(self.num_envs)
            self.progress = torch.zeros(self.num_envs, dtype=torch.int64)
        else:
            self.state = self.state.clone()
            self.state[env_ids] = self.draw(len(env_ids))
            self.progress[env_ids] = 0
        return self.observe(self.state)

    def draw(self, n):
        return torch.rand(n, 4, dtype=self.dtype) - 0.5

    def observe(self, state):
        return {"obs": state[:, :2], "speed": state[:, 2:]} if self.as_dict else state

    def clear_grad(self):
        self.state = self.state.detach().clone()

    def initialize_trajectory(self):
        self.clear_grad()
        self.episodes.append((self.state.clone(), self.progress.clone(), []))
        return self.observe(self.state)

    def step(self, actions):
        if self.episodes:
            self.episodes[-1][2].append(actions.detach().clone())
        actions *= 3
        position, velocity = self.physics(*self.state.chunk(2, -1), actions)
        self.state = torch.cat([position, velocity], -1)
        self.progress += 1
        fell, timed_out = position[:, 0].abs() > self.limit, self.progress >= self.length
        self.done[:] = fell | timed_out
        self.info.update(truncation=timed_out & ~fell, obs_before_reset=None)
        if self.done.any():
            self.info["obs_before_reset"] = self.observe(self.state.clone())
            self.reset(self.done.nonzero()[:, 0])
        return (
            self.observe(self.state),
            reward_of(position, velocity, actions),
            self.done,
            self.info,
        )

    def transition_of(self, progress):
        """The same physics for one trajectory, as `plain_loop` wants it."""

        def transition(state, action, t):
            position, velocity = swing(*state.chunk(2, -1), 3 * action)
            fell = bool(position[0, 0].abs() > self.limit)
            reward = reward_of(position, velocity, 3 * action)[0]
            timed_out = not fell and progress + t + 1 >= self.length
            return torch.cat([position, velocity], -1), reward, fell, timed_out

        return transition


def plain_loop(
    policy, state, actions, observe, transition, *, sigma=0.3, discount=1.0, squash=None,
    reward_scale=1.0, value=None,
):  # fmt: skip
    """One trajectory's loss, score gradient (whole return, no baseline) and pathwise gradient.

    The noise is recovered from the actions that the simulator was seen to get.
    """
    weights = [p for p in policy.parameters() if p.requires_grad]

    def decide(state, memory):
        if memory is None:
            output = policy(observe(state))
        else:
            output, memory = policy(observe(state), memory)
        mean, std = output[:2] if isinstance(output, tuple) else (output, sigma)
        return torch.distributions.Normal(mean, std), memory

    memory = held = policy.initial_state(1) if hasattr(policy, "initial_state") else None
    loss = log_prob = 0
    for t, seen in enumerate(actions):
        raw = (seen / squash).atanh() if squash else seen
        fixed, held = decide(state.detach(), held)
        log_prob = log_prob + fixed.log_prob(raw).sum()
        normal, memory = decide(state, memory)
        sample = normal.loc + normal.scale * ((raw - normal.loc) / normal.scale).detach()
        action = squash * sample.tanh() if squash else sample
        state, reward, terminated, timed_out = transition(state, action, t)
        loss = loss - discount**t * reward_scale * reward
        if value and not terminated and (timed_out or t + 1 == len(actions)):
            loss = loss - discount ** (t + 1) * value(observe(state)).sum()
        if terminated or timed_out:
            break

    def gradient(output):
        parts = torch.autograd.grad(output, weights, retain_graph=True, materialize_grads=True)
        return torch.cat([part.flatten() for part in parts])

    return loss.detach(), loss.detach() * gradient(log_prob), gradient(loss)


RAW = {"keep_gradients": True, "baseline": "none", "reward_to_go": False}


def assert_matches_loops(result, loops, tolerance=1e-9):
    names = ("trajectory_loss", "score_gradients", "pathwise_gradients")
    for name, expected in zip(names, map(torch.stack, zip(*loops, strict=True)), strict=True):
        found = torch.tensor(result[name].values, dtype=expected.dtype)
        scale = expected.abs().max().item()
        torch.testing.assert_close(
            found, expected, rtol=0, atol=tolerance * scale, msg=lambda m, n=name: f"{n}: {m}"
        )
