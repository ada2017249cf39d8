import itertools
import math

import pytest
import torch
from scipy.stats import chisquare
from tsplib_files import shortest_tour

from gradsweep.tasks.routing import random_graphs, sinkhorn
from gradsweep.tasks.routing.tours import cycle_penalty, decode, log_probability


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def scores_for(edges):
    return torch.randn(edges.shape, dtype=torch.float64, generator=seeded()).requires_grad_()


def test_generated_graphs_are_seeded_sparse_and_have_a_tour():
    graphs = random_graphs(5, 12, 3, seeded())
    assert torch.equal(graphs.distance, random_graphs(5, 12, 3, seeded()).distance)
    assert torch.equal(graphs.distance, graphs.distance.mT)
    assert graphs.edges.sum((1, 2)).tolist() == [12 * 3] * 5
    assert all(shortest_tour(distance) < 12 * math.sqrt(2) for distance in graphs.distance.numpy())
    assert random_graphs(1, 5, 99, seeded()).edges.sum() == 5 * 4


def test_a_tour_that_repeats_a_city_has_no_length():
    graphs = random_graphs(1, 4, 3, seeded())
    assert graphs.length(torch.tensor([[0, 1, 0, 1]])) == math.inf


def test_sinkhorn_scales_rows_and_columns_to_one_even_at_huge_scores():
    edges = random_graphs(3, 8, 4, seeded()).edges
    log_p, feasible = sinkhorn(scores_for(edges) + 1e4, edges, 500)
    assert feasible.all()
    assert (log_p[~edges] == -math.inf).all()
    for axis in (1, 2):
        torch.testing.assert_close(log_p.exp().sum(axis), torch.ones(3, 8, dtype=torch.float64))


def test_sinkhorn_equals_the_closed_form_for_two_cities():
    scores = torch.tensor([[[2.0, 0.5], [-1.0, 0.3]]], dtype=torch.float64)
    log_p, _ = sinkhorn(scores, torch.ones(1, 2, 2, dtype=torch.bool), 100)
    assert log_p[0, 0, 0].exp().item() == pytest.approx(1 / (1 + math.exp(-(2.3 + 0.5) / 2)))


def test_an_edge_that_no_assignment_can_use_gets_no_probability():
    edges = torch.tensor([[[0, 1, 1], [0, 0, 1], [1, 0, 0]]], dtype=torch.bool)
    assert sinkhorn(scores_for(edges), edges, 1)[0].exp()[0, 0].tolist() == [0, 1, 0]


@pytest.mark.parametrize("fault", ["isolated city", "three cities with two neighbours"])
def test_an_infeasible_instance_leaves_the_others_unchanged(fault):
    edges = random_graphs(3, 6, 5, seeded()).edges
    scores, broken = scores_for(edges), edges.clone()
    if fault == "isolated city":
        broken[1, 2], broken[1, :, 2] = False, False
    else:
        broken[1, :3, :4] = False

    def run(edges):
        log_p, feasible = sinkhorn(scores, edges)
        return log_p, feasible, torch.autograd.grad(log_p.exp().square().sum(), scores)[0]

    (whole, _, whole_grad), (log_p, feasible, grad) = run(edges), run(broken)
    assert feasible.tolist() == [True, False, True]
    assert torch.equal(log_p[::2], whole[::2])
    assert torch.equal(grad[::2], whole_grad[::2])
    assert (log_p[1] == -math.inf).all()
    assert (grad[1] == 0).all()


def test_tours_are_drawn_with_their_stated_probabilities():
    graphs = random_graphs(1, 6, 4, seeded(1))
    log_p = sinkhorn(0.3 * scores_for(graphs.edges), graphs.edges)[0].detach()
    every = torch.tensor([(0, *rest) for rest in itertools.permutations(range(1, 6))])
    possible = every[graphs.length(every[:, None])[:, 0].isfinite()]
    chance = log_probability(log_p, possible).exp()

    tours, valid = decode(log_p.expand(20_000, 6, 6), seeded())
    assert (tours.sort(1).values == torch.arange(6)).all()
    assert torch.equal(valid, graphs.length(tours[:, None])[:, 0].isfinite())
    counts = [*(tours[:, None] == possible).all(2).sum(0).tolist(), int((~valid).sum())]
    assert counts[-1] > 1000
    assert chisquare(counts, [*(20_000 * chance), 20_000 * (1 - chance.sum())]).pvalue > 0.01


def test_greedy_decoding_takes_the_likeliest_unvisited_city():
    p = torch.tensor([[0, 1, 8, 1], [1, 0, 8, 1], [7, 1, 0, 2], [5, 1, 4, 0]]) / 10
    tour, valid = decode(p.log())
    assert (tour.tolist(), bool(valid)) == ([0, 2, 3, 1], True)


def test_the_penalty_is_zero_on_a_tour_and_sees_a_long_subtour():
    def penalty(following):
        return cycle_penalty(torch.eye(20, dtype=torch.float64)[following].log()).item()

    assert penalty([*range(1, 20), 0]) == pytest.approx(0, abs=1e-12)
    two_loops = [1, 2, 0, *range(4, 20), 3]
    assert penalty(two_loops) == pytest.approx(-math.log(1 - 0.99**17))
