import math
import pickle

import numpy as np
import pytest
import torch
from tsplib_files import OPTIMA, instance

import gradsweep
from gradsweep.envs import Routing
from gradsweep.policies import EdgeNetwork, EdgeScores
from gradsweep.tasks.core.randomness import BatchKey, Purpose, Stream
from gradsweep.tasks.routing import Graphs, sinkhorn
from gradsweep.tasks.routing.tours import decode
from gradsweep.tasks.spec.errors import GradsweepWarning
from gradsweep.tasks.spec.settings import Settings


def policy_for(env, network=False):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        made = EdgeNetwork(4) if network else EdgeScores(env.observation_size, env.action_size)
    return made.double()


def loop(env, policy, count, baseline):
    """Each tour's loss and gradient by plain autograd, from the formulas of the manual."""
    graphs, rows = env.graphs, []
    observation = {
        "distance": graphs.known_distance / graphs.mean_edge[:, None, None],
        "edges": graphs.edges,
        "instance": torch.arange(graphs.instances),
    }
    log_p = sinkhorn(policy(observation), graphs.edges)[0]
    seed = BatchKey(0, 0, Purpose.GRADIENT, count).integer(Stream.ACTIONS)
    tours, valid = decode(log_p.expand(count, *log_p.shape), torch.Generator().manual_seed(seed))
    losses = graphs.loss(graphs.length(tours))
    baselines = {
        "leave_one_out": (losses.sum(0) - losses) / (count - 1),
        "zero_noise": graphs.loss(graphs.length(decode(log_p)[0])).expand_as(losses),
        "none": 0 * losses,
    }
    for i, k in np.ndindex(*valid.shape):
        tour, p = tours[i, k].tolist(), log_p[k].exp()
        if valid[i, k]:
            steps = [p[tour[t - 1], tour[t]] / p[tour[t - 1], tour[t:]].sum() for t in range(1, 6)]
            surrogate = (losses - baselines[baseline])[i, k] * torch.stack(steps).log().sum()
        else:
            masked = p * (torch.arange(6) > 0)
            cycles = -torch.det(torch.eye(6) - 0.99 * masked).log()
            surrogate = env.penalty * graphs.distance[k][graphs.edges[k]].mean() * cycles
        grads = torch.autograd.grad(surrogate, list(policy.parameters()), retain_graph=True)
        rows.append(torch.cat([g.flatten() for g in grads]))
    return losses.flatten().numpy(), torch.stack(rows).numpy(), valid.flatten().numpy()


@pytest.mark.parametrize(
    ("network", "baseline"), [(False, "leave_one_out"), (True, "zero_noise"), (False, "none")]
)
def test_each_branch_equals_a_loop(network, baseline):
    env = Routing(cities=6, degree=4, instances=2, penalty=2)
    policy = policy_for(env, network)
    result = gradsweep.analyze(env, policy, trajectories=24, baseline=baseline, keep_gradients=True)
    losses, gradients, valid = loop(env, policy, 12, baseline)
    assert 2 <= valid.sum() <= 22
    np.testing.assert_allclose(result.score_gradients, gradients, atol=1e-9)
    np.testing.assert_allclose(result.gradient[0], gradients.mean(0), atol=1e-9)
    expected = {
        "loss": losses.mean(),
        "valid_fraction": valid.mean(),
        "tour_length": losses[valid].mean(),
        "variance": gradients.var(0, ddof=1).sum(),
        "valid_variance": gradients[valid].var(0, ddof=1).sum(),
        "invalid_variance": gradients[~valid].var(0, ddof=1).sum(),
    }
    assert {name: result[name].item() for name in expected} == pytest.approx(expected)
    assert all(p.grad is None for p in policy.parameters())


def test_blocks_merge_and_clip_like_one_batch():
    env = Routing(cities=7, instances=2, fresh=True)
    policy, settings = policy_for(env, True), {"trajectories": 30, "block": 10, "clip": 0.2}
    result = gradsweep.analyze(env, policy, keep_gradients=True, **settings)
    gradients = result.score_gradients.values
    norms = np.linalg.norm(gradients, axis=1, keepdims=True)
    clipped = gradients / np.maximum(norms / 0.2, 1)
    assert 0 < result.clip_fraction.item() == pytest.approx((norms > 0.2).mean())
    assert result.variance.item() == pytest.approx(gradients.var(0, ddof=1).sum())
    assert result.clipped_variance.item() == pytest.approx(clipped.var(0, ddof=1).sum())
    np.testing.assert_allclose(result.clipped_gradient[0], clipped.mean(0), atol=1e-12)
    analysis = env.analysis(policy, Settings(**settings))
    last = pickle.loads(pickle.dumps(analysis.rollout(range(2, 3))))
    assert last.spreads["instance_loss"].mean.item() == pytest.approx(
        result.trajectory_loss[20:].mean().item()
    )


def test_an_isolated_city_is_reported_and_gives_no_gradient():
    env = Routing(cities=5, instances=2)
    distance = env.graphs.distance.clone()
    distance[0, 3], distance[0, :, 3] = math.inf, math.inf
    whole = gradsweep.analyze(env, policy_for(env), trajectories=16)
    env.graphs = Graphs(distance)
    with pytest.warns(GradsweepWarning, match="50% of the instances are infeasible"):
        result = gradsweep.analyze(env, policy_for(env), trajectories=16)
    assert (result.gradient[0, :25] == 0).all()
    np.testing.assert_allclose(result.gradient[0, 25:], whole.gradient[0, 25:], atol=1e-12)
    assert result.valid_fraction == 0.5
    assert result.greedy_tour[0].isnull().all()


def test_settings_and_policies_that_do_not_fit_are_named():
    env = Routing(cities=5)
    with pytest.warns(GradsweepWarning, match="no effect on routing: sigma"):
        gradsweep.analyze(env, policy_for(env), trajectories=4, sigma=0.1)
    with pytest.raises(ValueError, match="only the `score` estimator"):
        gradsweep.analyze(env, policy_for(env), estimators="pathwise")
    with pytest.raises(ValueError, match="use edge_network"):
        gradsweep.analyze(Routing(cities=5, fresh=True), policy_for(env))
    with pytest.raises(ValueError, match=r"scores \[1, 5, 5\] edges"):
        gradsweep.analyze(Routing(cities=6), policy_for(env))
    with pytest.raises(ValueError, match="cannot score edges: use edge_scores"):
        gradsweep.analyze(env, torch.nn.Linear(25, 5))
    with pytest.raises(ValueError, match="`file` gives the instance"):
        Routing("any.tsp", cities=5)


def trained(env, iterations):
    optimizer = {"name": "adam", "lr": 0.2}
    return gradsweep.train(
        env, policy_for(env), iterations=iterations, optimizer=optimizer, trajectories=64
    )


@pytest.mark.parametrize("name", ["burma14", "ulysses16", "gr17"])
def test_training_comes_within_five_percent_of_the_optimum(name):
    env = Routing(instance(name))
    history = trained(env, 80)
    assert set(history.warnings.values) == {""}
    last = history.isel(iteration=-1)
    assert OPTIMA[name] <= last.greedy_length <= 1.05 * OPTIMA[name]
    assert last.tour_length <= 1.05 * OPTIMA[name] < history.tour_length[0]
    tour = torch.tensor(last.greedy_tour.values).long()
    assert env.graphs.length(tour).item() == last.greedy_length


def test_training_makes_tours_of_sparse_graphs_valid():
    valid = trained(Routing(cities=20, degree=4, instances=4), 120).valid_fraction
    assert valid[0] < 0.2
    assert valid[-10:].mean() > 0.9
