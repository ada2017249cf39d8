import io
import math

import pytest
import torch

from gradsweep import CurvatureSGD, hvp


def step_on(optimizer, x, gradient, **guidance):
    before = x.detach().clone()
    x.grad = torch.tensor(gradient, dtype=x.dtype)
    optimizer.step(**guidance)
    return (x.detach() - before).tolist()


def fresh(dtype=torch.float64, **arguments):
    x = torch.zeros(2, dtype=dtype, requires_grad=True)
    return CurvatureSGD([x], **arguments), x


def test_the_step_is_slope_over_curvature_and_noise_shortens_it():
    assert step_on(*fresh(), [3, 4], curvature=50) == pytest.approx([-0.06, -0.08])
    assert step_on(*fresh(), [3, 4], curvature=50, noise=25) == pytest.approx([-0.03, -0.04])


@pytest.mark.parametrize("curvature", [0, -5, math.nan, math.inf, None, 1e-300])
def test_the_radius_covers_zero_negative_and_unresolved_curvature(curvature):
    assert step_on(*fresh(radius=0.5), [3, 4], curvature=curvature) == pytest.approx([-0.3, -0.4])


def test_a_gradient_whose_norm_overflows_steps_to_the_radius():
    moved = step_on(*fresh(torch.float32, radius=0.5), [2.4e38, 3.2e38], curvature=1)
    assert moved == pytest.approx([-0.3, -0.4])


def test_the_last_curvature_and_the_last_step_carry_over_through_a_checkpoint():
    optimizer, x = fresh(momentum=0.5)
    step_on(optimizer, x, [1, 0], curvature=10)
    buffer = io.BytesIO()
    torch.save(optimizer.state_dict(), buffer)
    optimizer = CurvatureSGD([x])
    optimizer.load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
    assert step_on(optimizer, x, [0, 2]) == pytest.approx([-0.05, -0.2])


def test_the_radius_shrinks_after_an_overshoot_and_grows_back_to_its_limit():
    optimizer, x = fresh(radius=1, momentum=0)
    moves = [step_on(optimizer, x, [sign, 0])[0] for sign in (1, -1, 1, 1, 1, 1, 1)]
    assert moves == pytest.approx([-1, 0.5, -0.25, -0.375, -0.5625, -0.84375, -1])


@pytest.mark.parametrize(("loss", "taken_back"), [(1.5, False), (1.6, True), (math.nan, True)])
def test_a_step_that_clearly_raised_the_loss_is_taken_back(loss, taken_back):
    optimizer, x = fresh(radius=1)
    step_on(optimizer, x, [1, 0], loss=1, loss_se=0.1)
    step_on(optimizer, x, [0, 0], loss=loss, loss_se=0.1)
    assert x.tolist() == [0 if taken_back else -1, 0]
    assert step_on(optimizer, x, [1, 0], loss=9)[0] == pytest.approx(-0.5 if taken_back else -1)


def test_a_zero_or_nonfinite_gradient_moves_nothing():
    optimizer, x = fresh()
    assert step_on(optimizer, x, [0, 0]) == [0, 0]
    with pytest.raises(FloatingPointError, match="no step was taken"):
        step_on(optimizer, x, [math.nan, 1])
    assert x.tolist() == [0, 0]


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
@pytest.mark.parametrize("loss", [lambda x: (x - 2).abs().sum(), lambda x: (x - 2).pow(4).sum()])
def test_a_closure_is_minimised_whatever_its_scale_and_across_a_kink(scale, loss):
    optimizer, x = fresh()

    def closure():
        optimizer.zero_grad()
        (scale * loss(x)).backward()

    for _ in range(100):
        optimizer.step(closure)
    assert x.tolist() == pytest.approx([2, 2], abs=0.02)


def test_a_closure_measures_the_curvature_that_hvp_gives_on_the_same_dropout_masks():
    def fit(model):
        return model(torch.ones(8, 3, dtype=torch.float64)).square().mean()

    def closure():
        model.zero_grad()
        fit(model).backward()

    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(3, 1, False)).double()
        weight, state = model[1].weight, torch.get_rng_state()
        gradient = torch.autograd.grad(fit(model), weight)[0][0]
        torch.set_rng_state(state)
        curvature = gradient @ hvp(fit, model, gradient) / (gradient @ gradient)
        expected = weight.detach() - gradient / curvature
        torch.set_rng_state(state)
        CurvatureSGD(model.parameters(), radius=10).step(closure)
    torch.testing.assert_close(weight.detach(), expected)
    torch.testing.assert_close(weight.grad[0], gradient)


def test_bad_settings_are_named():
    with pytest.raises(ValueError, match="radius must be"):
        fresh(radius=0)
    with pytest.raises(ValueError, match="momentum must be"):
        fresh(momentum=1)
    with pytest.raises(ValueError, match="groups share the settings"):
        CurvatureSGD([{"params": [torch.zeros(1)], "radius": 2}])
