"""A `sigma` that somebody gave is used or refused."""

import pytest
import torch
from numerics import Springs, analyze
from odd_policies import POLICIES, two_layers

import gradsweep
from gradsweep.pipeline.execution.worker.build import build
from gradsweep.pipeline.workflow.load import load_workflow
from gradsweep.tasks.api.analysis import plan_analysis

SHAPE = {"horizon": 2, "trajectories": 4, "check": False}
ENTRY_POINTS = {
    "analyze": lambda policy, **x: analyze(Springs(), policy, **SHAPE, **x),
    "diagnose": lambda policy, **x: gradsweep.diagnose(Springs(), policy, **SHAPE, **x),
    "train": lambda policy, **x: gradsweep.train(Springs(), policy, iterations=1, **SHAPE, **x),
    "Window": lambda policy, **x: gradsweep.Window(policy, **x).sample(torch.ones(4, 3)),
}


@pytest.mark.parametrize("entry", ENTRY_POINTS)
@pytest.mark.parametrize(("name", "sigma"), [("free std", 0.1), ("distribution", 0.3)])
def test_it_is_refused_beside_the_policys_own_noise(entry, name, sigma):
    with pytest.raises(ValueError, match=f"sigma={sigma} would have no effect.*its own"):
        ENTRY_POINTS[entry](POLICIES[name](), sigma=sigma)


def test_it_is_refused_for_discrete_actions():
    policy = two_layers(lambda m, x: torch.distributions.Categorical(logits=m.b(x)))
    with pytest.raises(ValueError, match="its own distribution"):
        ENTRY_POINTS["Window"](policy, sigma=0.2)


def test_a_workflow_counts_it_as_given_only_if_it_names_it():
    # A built-in's name would be refused when the workflow loads.
    policy = {"name": "gradsweep.policies:MLP", "hidden": [2], "std": "free"}
    study = {"env": "pendulum", "policy": policy, **SHAPE}

    def first_block(keys):
        env, policy, _, settings = build(load_workflow(study | keys).cell_at({}))
        return plan_analysis(env, policy, settings).rollout(range(1))

    assert first_block({}).count == 4
    for keys in ({"sigma": 0.3}, {"sweep": {"sigma": [0.1, 0.3]}}):
        with pytest.raises(ValueError, match="would have no effect, since the policy returns"):
            first_block(keys)
