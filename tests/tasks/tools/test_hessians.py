import pytest
import torch
from torch import nn

from gradsweep import batch_hessian, hessian, hvp


def random(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


def coupled(x):
    return x.sum().sin() + (x**3).sum()


def coupled_hessian(x):
    flat = torch.diag(6 * x.flatten()) - x.sum().sin()
    return flat.reshape(x.shape + x.shape)


@pytest.mark.parametrize("shape", [(), (1,), (3,), (2, 3), (2, 1, 3), (70,), (0,)])
def test_hessians_of_any_rank_equal_the_closed_form(shape):
    x = random(4, *shape)
    expected = torch.stack([coupled_hessian(sample) for sample in x])
    torch.testing.assert_close(hessian(coupled, x[0]), expected[0])
    torch.testing.assert_close(batch_hessian(torch.func.vmap(coupled), x), expected)


def test_a_batch_takes_one_call_and_no_work_that_is_square_in_its_size():
    calls = []

    def fn(x):
        calls.append(x.shape)
        return x[:, 0] * x[:, 1] ** 2

    x = random(200_000, 2)  # A full Hessian would take 1.3 TB.
    blocks = batch_hessian(fn, x)
    assert len(calls) == 1
    torch.testing.assert_close(blocks[:, 1], 2 * x.flip(1))


@pytest.mark.parametrize("learned", [False, True])
def test_a_linear_function_has_zeros(learned):
    weight, x = random(3).requires_grad_(learned), random(2, 3)
    assert torch.equal(hessian(lambda x: (x @ weight).sum(), x), x.new_zeros(2, 3, 2, 3))
    assert torch.equal(batch_hessian(lambda x: x @ weight, x), x.new_zeros(2, 3, 3))


@pytest.mark.parametrize("learned", [False, True])
def test_an_input_that_is_not_used_is_an_error(learned):
    weight = random(3).requires_grad_(learned)
    with pytest.raises(ValueError, match="does not depend on x"):
        hessian(lambda x: x.detach() @ weight, random(3))
    with pytest.raises(ValueError, match="does not depend on x"):
        batch_hessian(lambda x: x.detach() @ weight, random(2, 3))


@pytest.mark.parametrize(
    "fn", [lambda x: (x - x.mean(0)).square().sum(1), lambda x: x.flip(0).square().sum(1)]
)
def test_samples_that_affect_each_other_are_refused(fn):
    with pytest.raises(ValueError, match="samples affect each other"):
        batch_hessian(fn, torch.zeros(6, 2))


class Cube(torch.autograd.Function):
    """Its backward is differentiable, but has no batching rule."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        grad.detach().numpy()
        return 3 * ctx.saved_tensors[0] ** 2 * grad


class FirstOrderCube(Cube):
    @staticmethod
    def backward(ctx, grad):
        return (3 * ctx.saved_tensors[0] ** 2 * grad).detach()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_custom_backward_is_right_or_refused(dtype):
    x = torch.tensor([2.0, 1.0], dtype=dtype)
    found = hessian(lambda x: Cube.apply(x).square().sum(), x)
    torch.testing.assert_close(found, torch.diag(30 * x**4))
    with pytest.raises(ValueError, match="not itself differentiable"):
        hessian(lambda x: FirstOrderCube.apply(x).sum(), x)
    with pytest.raises(ValueError, match="not itself differentiable"):
        batch_hessian(lambda x: FirstOrderCube.apply(x) + x**2, x)


def test_a_random_function_is_checked_on_the_same_draws():
    found = hessian(lambda x: nn.functional.dropout(Cube.apply(x)).sum(), torch.ones(30))
    assert set(found.diagonal().tolist()) == {0, 12}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_works_where_gradients_are_off_and_on_functions_that_write_in_place(mode):
    with mode():
        x = torch.tensor([2.0])
        assert hessian(lambda x: (x.add_(1) ** 3).sum(), x).item() == 18
    assert x.item() == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hessian(torch.sin, torch.ones(2)), r"one number, found .* shape \[2\]"),
        (lambda: hessian(torch.sum, torch.arange(2)), "floating-point tensor, found torch.int64"),
        (lambda: batch_hessian(torch.sum, torch.ones(2)), r"must return shape \[2\]"),
        (lambda: hvp(torch.sum, nn.Linear(1, 1), torch.ones(3)), r"shape \[2\] or \[k, 2\]"),
        (lambda: hvp(torch.sum, nn.Tanh(), torch.ones(3)), "no trainable parameters"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.tied, self.unused = nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(1, 1)
        self.norm = nn.BatchNorm1d(2)
        self.tied.weight = self.first.weight
        self.first.bias.requires_grad_(False)

    def forward(self, x):
        return Cube.apply(self.tied(self.norm(self.first(x).tanh()))).mean()


def test_hvp_equals_the_dense_hessian_and_leaves_the_module_alone():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        net, x = Net().double(), random(5, 2)
    live = {name: p for name, p in net.named_parameters() if p.requires_grad}
    buffers = {name: b.clone() for name, b in net.named_buffers()}

    def loss_at(flat):
        pieces = zip(live.items(), flat.split([p.numel() for p in live.values()]), strict=True)
        moved = {name: piece.view_as(p) for (name, p), piece in pieces}
        return torch.func.functional_call(net, moved | buffers, x)

    point = nn.utils.parameters_to_vector(live.values()).detach()
    dense = torch.autograd.functional.hessian(loss_at, point)
    before = {name: t.clone() for name, t in net.state_dict().items()}
    vectors = random(3, len(point))
    torch.testing.assert_close(hvp(lambda net: net(x), net, vectors), vectors @ dense)
    torch.testing.assert_close(hvp(lambda net: net(x), net, vectors[0].numpy()), dense @ vectors[0])
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert all(p.grad is None for p in net.parameters())
