"""What a recorded window allows, and the loops that no estimator could follow."""

from dataclasses import dataclass

from ...core.autograd import has_custom_backward
from ...core.trees import floats
from ...spec.capabilities import Capabilities
from ...spec.errors import UnsupportedError
from .paths import CUSTOM_DIRECT, DIRECT, EARLIER, SAMPLE, WEIGHT, Paths
from .recording import WindowSteps


class DeclinedError(UnsupportedError, ValueError):
    """The gradient would be wrong for the window as it was recorded. The text says why."""


CARRIED_OVER = (
    "the simulator's graph reaches back into an earlier window. The gradient stops at the start of "
    "this one, but time and memory grow until you detach the simulator's state between windows"
)
SHARED_CRITIC = (
    "next_value depends on the policy's weights. They are held fixed in it, as in analyze, so the "
    "gradient differs from that of loss.backward()"
)
DETACHED = (
    "the observations change but carry no gradient, so pathwise misses the policy's feedback if "
    "actions move them"
)


@dataclass(frozen=True)
class Audit:
    capabilities: Capabilities
    direct: bool
    """Whether the loss uses `Window.distribution`, as an entropy bonus does."""
    warnings: tuple[str, ...]


def audit(recording: WindowSteps) -> Audit:
    if changed := recording.changed():
        raise DeclinedError(
            f"the policy's {', '.join(changed[:3])} changed between the first sample() and "
            "backward(). Step the optimizer after backward(). Update a normaliser after it too, or "
            "keep it outside the policy and pass normalised observations to sample(). "
            "For `train`, which standardises observations itself, call policy.eval() first"
        )
    paths = Paths(recording.token, recording.actor.weights.values())
    observed = paths(floats(recording.observed))
    rewarded, valued = paths(recording.rewards), paths(recording.closing_values.values())
    _refuse_unseen_paths(paths, observed, rewarded, valued)

    loss, kind = rewarded | valued, recording.draws[0].kind
    broken = "" if kind.base.no_pathwise else _broken_graph(recording, paths, observed, rewarded)
    reason = kind.base.no_pathwise or broken
    capabilities = Capabilities(
        gaussian=kind.gaussian,
        hides_state=True,
        not_differentiable=reason and f"score only: {reason}",
        connected=bool(loss & SAMPLE),
        custom_backward=has_custom_backward([recording.costs]),
    )
    blind = not (capabilities.no_pathwise or observed & SAMPLE) and _observations_vary(recording)
    found = {
        CARRIED_OVER: (observed | loss) & EARLIER,
        SHARED_CRITIC: valued & WEIGHT,
        DETACHED: blind,
        # A loop that pays for the simulator's graph does not mean to do without it.
        f"only the score estimators apply: {broken}": broken and rewarded & SAMPLE,
    }
    warnings = tuple(text for text, applies in found.items() if applies)
    return Audit(capabilities, bool(loss & DIRECT), warnings)


def _refuse_unseen_paths(paths: Paths, observed: int, rewarded: int, valued: int) -> None:
    if observed & WEIGHT:
        raise DeclinedError(
            "an observation depends on the policy's weights by a way other than sample(). Call any "
            "encoder inside the policy's forward, and detach the simulator's state after steps "
            "that the policy took outside a window"
        )
    if rewarded & WEIGHT:
        raise DeclinedError(
            "a reward depends on the policy's weights by a way other than sample(). Compute a "
            "bonus from window.distribution or window.log_prob (only the latter for discrete "
            "actions), and give a penalty on the weights a backward() of its own"
        )
    # A learned simulator's parameters move the rewards too.
    if outside := paths.foreign(observed & ~rewarded):
        raise DeclinedError(
            f"the observations depend on a parameter of shape {list(outside[0].shape)} that is not "
            "the policy's, and would get no gradient. Put the encoder inside the policy, as in "
            "torch.nn.Sequential(encoder, actor), or freeze it with requires_grad_(False)"
        )
    if observed & DIRECT or (rewarded | valued) & CUSTOM_DIRECT:
        raise DeclinedError(
            "window.distribution reaches the simulator. It is for bonuses: the simulator must get "
            "only the action that sample() returned"
        )


def _broken_graph(recording: WindowSteps, paths: Paths, observed: int, rewarded: int) -> str:
    """Why backpropagation would find only a part of the gradient, or ""."""
    if not all(any(x.requires_grad for x in draw.to_sample) for draw in recording.draws):
        return (
            "sample() was called with gradients turned off; if those steps were an evaluation, "
            "call clear() after it"
        )
    if rewarded & SAMPLE and observed & SAMPLE:
        for step, value in recording.closing_values.items():
            counted = recording.closes[:, step] & (value != 0)
            if not value.requires_grad and len(value[counted].unique()) > 1:
                return (
                    f"next_value has no gradient at step {step}, so pathwise would miss the "
                    "critic's slope; call the critic outside torch.no_grad()"
                )
    if not rewarded & SAMPLE and paths(recording.closing_values.values()) & SAMPLE:
        rewards = [reward for reward in recording.rewards if not reward.requires_grad]
        if any((reward != reward[0]).any() for reward in rewards):
            return "the rewards have no gradient, so pathwise would see only the critic"
    return ""


def _observations_vary(recording: WindowSteps) -> bool:
    """Between rows and over time. A clock or a fixed goal needs no gradient."""
    first, last = (floats(recording.inputs[t][0]) for t in (0, -1))
    return any(((y - x) != (y - x)[:1]).any() for x, y in zip(first, last, strict=True))
