import pytest
import torch

from gradsweep.policies import MLP, CategoricalMLP, Linear, OpenLoop


def test_an_mlp_has_the_layers_asked_for():
    policy = MLP(3, 2, hidden=[5], activation="relu")
    w1, b1, w2, b2 = policy.parameters()
    x = torch.randn(4, 3)
    torch.testing.assert_close(policy(x), (x @ w1.T + b1).relu() @ w2.T + b2)
    assert [len(list(MLP(3, 2, hidden).parameters())) for hidden in ([], 5, [5, 5])] == [2, 4, 6]


def test_a_free_std_is_shared_and_a_state_dependent_one_is_not():
    x = torch.randn(4, 3)
    _, free = MLP(3, 2, std="free", initial_std=0.5)(x)
    mean, by_state = MLP(3, 2, std="state", initial_std=0.5)(x)
    torch.testing.assert_close(free, torch.full((4, 2), 0.5))
    assert mean.shape == by_state.shape == (4, 2)
    assert len(by_state.unique()) == 8
    assert (by_state / 0.5).log().abs().max() < 1


def test_dict_observations_are_joined_in_sorted_order():
    policy = Linear({"b": 4, "a": 1}, 2)
    parts = {"b": torch.randn(3, 2, 2), "a": torch.randn(3)}
    joined = torch.cat([parts["a"][:, None], parts["b"].flatten(1)], 1)
    torch.testing.assert_close(policy(parts), joined @ policy.weight.T + policy.bias)


def test_an_open_loop_plays_its_rows_and_holds_the_last():
    policy = OpenLoop(1, horizon=2, action=1)
    with torch.no_grad():
        policy.actions[1] = 5
    step, played = policy.initial_state(3), []
    for _ in range(3):
        mean, step = policy(torch.zeros(3, 1), step)
        played.append(mean[:, 0].tolist())
    assert played == [[1] * 3, [5] * 3, [5] * 3]


def test_masked_actions_have_no_probability_and_finite_gradients():
    policy = CategoricalMLP({"obs": 2, "mask": 3}, 3)
    mask = torch.tensor([[True, False, True]])
    choice = policy({"obs": torch.ones(1, 2), "mask": mask})
    choice.log_prob(torch.tensor([2])).backward()
    assert ((choice.probs > 0) == mask).all()
    assert all(p.grad.isfinite().all() for p in policy.parameters())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: MLP(3, 1, hidden=[0]), "hidden"),
        (lambda: MLP(3, 1, activation="swish"), "'tanh', 'relu'"),
        (lambda: MLP(3, 1, initial_std=0.5), "initial_std is for a learned std"),
        (lambda: MLP(3, 1, std="free", initial_std=0), "initial_std"),
        (lambda: OpenLoop(2, 4, action=[1, 2, 3]), "one number or 2"),
    ],
)
def test_a_bad_argument_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
