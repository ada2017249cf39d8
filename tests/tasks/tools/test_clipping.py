import dataclasses
import math
import pickle
from collections import UserDict, namedtuple

import pytest
import torch

from gradsweep import clip_gradients


def leaf(*values, dtype=torch.float64):
    return torch.tensor(values, dtype=dtype, requires_grad=True)


def gradient(fn, x):
    return torch.autograd.grad(fn(x), x)[0]


def test_the_value_is_unchanged_and_the_norm_is_global():
    def fn(a, *, rest):
        return (3 * a + 4 * rest["deep"][0] + 12 * rest["deep"][1][0]).sum()

    a, b, c = leaf(1.0), leaf(2.0), leaf(3.0)
    value = clip_gradients(fn, 1.3)(a, rest={"deep": [b, (c,)], "name": "kept"})
    value.backward()
    assert value.item() == 47
    assert [t.grad.item() for t in (a, b, c)] == pytest.approx([0.3, 0.4, 1.2])


@pytest.mark.parametrize("scale", [0.0, 1e-30, 0.1])
def test_a_gradient_below_the_limit_keeps_its_bits(scale):
    x = leaf(1.0, 3.0, dtype=torch.float32)

    def fn(x):
        return (scale * x.sin()).sum()

    assert torch.equal(gradient(clip_gradients(fn, 1), x), gradient(fn, x))


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(torch.float32, 1e30), (torch.float32, 8e37), (torch.float64, 4e307), (torch.float16, 1e4)],
)
def test_a_norm_that_overflows_gives_the_right_direction_at_the_limit(dtype, scale):
    slopes = torch.tensor([3 * scale, -4 * scale], dtype=dtype)
    clipped = clip_gradients(lambda x: (slopes * x).sum(), 5)
    assert gradient(clipped, leaf(0.0, 0.0, dtype=dtype)).tolist() == pytest.approx([3, -4], 1e-3)
    assert clipped.nonfinite_count == 0


@pytest.mark.parametrize("limit", [-1, math.nan])
def test_a_negative_limit_is_refused(limit):
    with pytest.raises(ValueError, match="max_norm must be at least 0"):
        clip_gradients(torch.sum, limit)


@pytest.mark.parametrize(("limit", "kept"), [(0, 0), (0.1, 0.1), (math.inf, 0.25)])
def test_nonfinite_entries_are_zeroed_and_counted(limit, kept):
    clipped = clip_gradients(lambda x: x.sqrt().sum(), limit)
    assert gradient(clipped, leaf(0.0, -1.0, 4.0)).tolist() == pytest.approx([0, 0, kept])
    assert clipped.nonfinite_count == 2


def test_nonfinite_entries_raise_on_request():
    clipped = clip_gradients(lambda x: x.sqrt().sum(), 1, nonfinite="raise")
    assert gradient(clipped, leaf(4.0)).item() == 0.25
    with pytest.raises(FloatingPointError, match="1 gradient entries"):
        gradient(clipped, leaf(0.0, 4.0))
    with pytest.raises(ValueError, match="'zero' or 'raise', found 'drop'"):
        clip_gradients(torch.sum, 1, nonfinite="drop")


def test_a_tensor_passed_twice_is_one_input():
    x = leaf(1.0)
    clip_gradients(lambda a, b: (5 * a + 5 * b).sum(), 2)(x, b=x).backward()
    assert x.grad.item() == pytest.approx(2)


def test_constants_and_unused_inputs_take_no_share_of_the_norm():
    x, unused, log = leaf(100.0), leaf(1.0), []

    def fn(x, constant, unused, index, log):
        log.append("called")
        return (x * constant)[index]

    clip_gradients(fn, 2)(x, torch.tensor([3.0]), unused, torch.tensor(0), log).backward()
    assert (x.grad.item(), unused.grad, log) == (pytest.approx(2), None, ["called"])


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: torch.Tensor


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (Frozen, lambda held: held.x),
        (namedtuple("Named", "x"), lambda held: held.x),
        (lambda x: UserDict(x=x), lambda held: held["x"]),
    ],
)
def test_every_common_container_is_reached_and_left_unchanged(pack, unpack):
    x = leaf(1.0)
    held = pack(x)
    clip_gradients(lambda held: 9 * unpack(held).sum(), 2)(held).backward()
    assert x.grad.item() == pytest.approx(2)
    assert unpack(held) is x


def test_it_clips_each_sample_under_vmap():
    clipped = clip_gradients(lambda x: x.sqrt().sum(), 1)
    x = torch.tensor([[0.01], [4.0], [0.0]])
    inside = torch.func.vmap(torch.func.grad(clipped))(x)
    outside = torch.func.grad(lambda x: torch.func.vmap(clipped)(x).sum())(x)
    assert inside.flatten().tolist() == outside.flatten().tolist() == pytest.approx([1, 0.25, 0])
    assert clipped.nonfinite_count == 2


def test_it_wraps_methods_and_survives_pickling():
    class Model:
        @lambda fn: clip_gradients(fn, 2)
        def loss(self, x):
            return 9 * x.sum()

    assert gradient(Model().loss, leaf(1.0)).item() == pytest.approx(2)
    copy = pickle.loads(pickle.dumps(clip_gradients(torch.sum, 0.5)))
    assert gradient(copy, leaf(1.0)).item() == pytest.approx(0.5)


def quartic(params):
    return (params["x"] ** 4 / 4).sum()


def hmc_samples(potential, count):
    pyro = pytest.importorskip("pyro")
    kernel = pyro.infer.HMC(
        potential_fn=potential,
        step_size=0.3,
        num_steps=5,
        adapt_step_size=False,
        adapt_mass_matrix=False,
    )
    start = {"x": torch.tensor([10.0], dtype=torch.float64)}
    chain = pyro.infer.MCMC(kernel, count, 0, initial_params=start, disable_progbar=True)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        chain.run()
    return chain.get_samples()["x"]


def test_clipping_frees_hmc_from_a_steep_start():
    assert (hmc_samples(quartic, 100) == 10).all()
    squares = hmc_samples(clip_gradients(quartic, 3), 2100)[100:] ** 2
    exact = 2 * math.gamma(3 / 4) / math.gamma(1 / 4)
    assert exact == pytest.approx(0.676, abs=5e-4)
    error = squares.reshape(20, -1).mean(1).std() / math.sqrt(20)
    assert error < 0.04
    assert abs(squares.mean() - exact) < 3 * error
