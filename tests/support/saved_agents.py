"""Comparing a loaded policy with the actions of the library that trained it."""

import os

import torch


def seeded(draw, *arguments, **keywords):
    """Libraries that scale one standard normal draw give the same action for the same seed."""
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        return draw(*arguments, **keywords)


def sampled(policy, observation):
    output = policy(observation)
    return output.detach() if isinstance(output, torch.Tensor) else seeded(output.sample)


def assert_same(ours, theirs, tolerance=1e-6):
    """With `pytest -s`, it prints each difference."""
    theirs = torch.as_tensor(theirs).detach()
    assert theirs.float().std() > 0
    print(f"\n{(ours - theirs).abs().max():.1e} {os.environ['PYTEST_CURRENT_TEST']}")
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


@torch.no_grad()
def shaken(module, size=0.1):
    """No weight keeps a value that a wrong loader could hit by default."""
    for parameter in module.parameters():
        parameter += size * torch.randn_like(parameter)
    return module


def drawn(mean, std):
    """The sample that `sampled` would take from this Normal."""
    return mean + std * seeded(torch.randn, mean.shape)
