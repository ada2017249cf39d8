"""Three simulators with contact, written as a user would write them."""

import torch


class Hopper:
    """A mass on a leg of commanded length, over stiff ground. The state has 3 entries."""

    action_size = 1

    def init(self, n, generator):
        spread = torch.tensor([0.1, 1.0, 0.0]) * torch.rand(n, 3, generator=generator)
        return torch.tensor([0.05, -0.5, 0.0]) + spread

    def observe(self, state):
        return state * torch.tensor([10.0, 1.0, 10.0])

    def transition(self, state, action):
        height, velocity, leg = state.unbind(1)
        command = 0.1 * action[:, 0].tanh()
        for _ in range(4):
            rate = 20 * (command - leg)
            ground = 1000 * (leg - height).relu() * (1 + 0.1 * (rate - velocity)).relu()
            velocity = velocity + 0.005 * (ground - 9.81)
            height, leg = height + 0.005 * velocity, leg + 0.005 * rate
        cost = (height - 0.3) ** 2 + 0.001 * action[:, 0] ** 2
        return torch.stack([height, velocity, leg], 1), -cost, height > 2


class Pusher:
    """A disc pushes another across a table with friction. The state has 8 entries."""

    action_size = 2

    def init(self, n, generator):
        rest = torch.tensor([-0.22, 0, 0, 0, 0, 0, 0, 0])
        return rest + 0.02 * torch.randn(n, 8, generator=generator)

    def observe(self, state):
        return state

    def transition(self, state, action):
        hand, puck, hand_velocity, puck_velocity = state.split(2, 1)
        for _ in range(2):
            offset = puck - hand
            distance = offset.norm(dim=1, keepdim=True)
            contact = 500 * (0.2 - distance).clamp(min=0) * offset / distance
            friction = 0.5 * torch.tanh(puck_velocity / 0.05)
            hand_velocity = hand_velocity + 0.01 * (3 * action - contact - hand_velocity)
            puck_velocity = puck_velocity + 0.01 * (contact - friction)
            hand, puck = hand + 0.01 * hand_velocity, puck + 0.01 * puck_velocity
        cost = (puck - torch.tensor([0.5, 0.2])).square().sum(1) + 0.01 * action.square().sum(1)
        state = torch.cat([hand, puck, hand_velocity, puck_velocity], 1)
        return state, -cost, puck.abs().amax(1) > 2


class Crawler:
    """Six masses and nine springs, three of them muscles, on the ground. The state has 24."""

    action_size = 3

    def __init__(self):
        self.shape = torch.tensor([[x, y] for y in (0.0, 0.2) for x in (0.0, 0.2, 0.4)])
        self.first = torch.tensor([0, 1, 1, 3, 4, 0, 1, 2, 1])
        self.second = torch.tensor([1, 2, 3, 4, 5, 3, 4, 5, 5])
        self.lengths = (self.shape[self.first] - self.shape[self.second]).norm(dim=1)

    def init(self, n, generator):
        position = self.shape + 0.01 * torch.rand(n, 6, 2, generator=generator)
        return {"position": position, "velocity": torch.zeros(n, 6, 2)}

    def observe(self, state):
        position = state["position"] - state["position"].mean(1, keepdim=True)
        return torch.cat([5 * position.flatten(1), state["velocity"].flatten(1)], 1)

    def transition(self, state, action):
        position, velocity = state["position"], state["velocity"]
        rest = self.lengths * (1 + 0.2 * torch.nn.functional.pad(action.tanh(), (0, 6)))
        for _ in range(4):
            span = position[:, self.second] - position[:, self.first]
            length = span.norm(dim=2)
            pull = (300 * (length - rest) / length)[..., None] * span
            force = torch.zeros_like(position).index_add(1, self.first, pull)
            force = force.index_add(1, self.second, -pull) - velocity
            normal = 2000 * (-position[..., 1]).relu()
            friction = -0.6 * normal * torch.tanh(velocity[..., 0] / 0.1)
            velocity = velocity + 0.005 * (force + torch.stack([friction, normal - 9.81], 2))
            position = position + 0.005 * velocity
        reward = velocity[..., 0].mean(1) - 0.01 * action.square().sum(1)
        return {"position": position, "velocity": velocity}, reward, position[:, 4, 1] < 0.02


SIMULATORS = {"hopper": Hopper, "pusher": Pusher, "crawler": Crawler}


def perceptron(env, width=16):
    torch.manual_seed(0)
    seen = env.observe(env.init(1, torch.Generator())).shape[1]
    return torch.nn.Sequential(
        torch.nn.Linear(seen, width),
        torch.nn.Tanh(),
        torch.nn.Linear(width, width),
        torch.nn.Tanh(),
        torch.nn.Linear(width, env.action_size),
    )
