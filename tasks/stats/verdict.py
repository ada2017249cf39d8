"""Which estimator to use: the plainest whose error is nearly the least."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from .bias import DETECTABLE, LEVEL, SquaredMean
from .errors import Errors
from .evidence import Evidence
from .jumps import FEWEST_CROSSINGS
from .pool import SETTLED

INCONCLUSIVE = "inconclusive"
FEWEST_TRAJECTORIES = 32
ALARM = 0.01
"""The p-value below which pathwise is called biased. A run asks at every update."""
# A plainer estimator is named unless another's error is lower by this factor. The last update's
# answer has the wider margin, so that noise does not change it.
MARGIN, STANDING_MARGIN = 1.15, 1.25
# Any but pathwise and the safe ones must lead by this factor.
RIVALS_LEAD = 1.35
MUTE = 2e-4
# Fewer trajectories often miss a jump that 3 in 100 cross, and that jump may have any size.
ENOUGH_TO_MEET = 100
SAFE = ("score", "hybrid", "score_cv")
"""Those that no jump can lead far astray, the plainest first. Two of them take part."""


@dataclass(frozen=True)
class Contest:
    errors: Mapping[str, Errors]
    bias: SquaredMean | None
    """Of pathwise."""
    count: int
    updates: int
    jump: str
    crossings: float
    unbounded: str
    previous: str
    """The last update's answer."""
    unseen: float
    """The squared bias that a jump could cause, if every trajectory missed it."""
    outliers: bool
    """Whether a few losses stand out as they do after a jump."""

    @property
    def pathwise_is_mute(self) -> bool:
        """Whether its slopes are far too small to explain score's noise, as they are at a jump."""
        if not (own := self.errors.get("pathwise")) or not self.bias:
            return True
        noise = self.bias.detectable / DETECTABLE * self.count / math.sqrt(self.updates)
        return not own.variance.value + own.signal.squared > MUTE * noise

    @property
    def hybrid_doubts(self) -> bool:
        """Whether it gives up much of the low variance of pathwise, as it does at a rare jump."""
        hybrid, pathwise = self.errors.get("hybrid"), self.errors.get("pathwise")
        return bool(hybrid and pathwise and hybrid.variance.value > 2 * pathwise.variance.value)

    @property
    def may_have_missed_a_jump(self) -> bool:
        shown = self.bias and self.bias.pvalue < ALARM
        return self.unseen > 0 and self.count < ENOUGH_TO_MEET and not shown

    def margin(self, name: str) -> float:
        return STANDING_MARGIN if name == self.previous else MARGIN


def decide(contest: Contest, evidence: Evidence) -> tuple[str, str]:
    """The recommended estimator and the reason, which a failed check leads."""
    name, reason = _choose(contest, evidence)
    pooled = [f"pooled over {contest.updates} updates"] * (contest.updates > 1)
    return name, "; ".join([*evidence.doubts, reason, *pooled])


def _choose(contest: Contest, evidence: Evidence) -> tuple[str, str]:
    bias, n = contest.bias, contest.count
    judged = {name: x for name, x in contest.errors.items() if math.isfinite(x.mse.value)}
    if evidence.coupled:
        return INCONCLUSIVE, "no error can be measured, and only the mean of pathwise is known"
    if evidence.no_pathwise in evidence.doubts and "score" in judged:
        return "score", "that rules out pathwise, and all that is made from it"
    if evidence.no_pathwise and "score" in judged:
        return "score", f"the only estimator that applies ({evidence.no_pathwise})"
    unbiased = [name for name, x in judged.items() if x.alpha == 0]
    if unbiased and (lost := evidence.lost_by_pathwise):
        reason = f"pathwise is not finite in {lost} trajectories of this batch"
        return _plainest(contest, unbiased), f"{reason}, so only an unbiased estimator will do"
    safe = [name for name in SAFE if name in judged][:2] or unbiased
    if evidence.pathwise_declined:
        return INCONCLUSIVE, f"there is no pathwise to compare with ({evidence.pathwise_declined})"
    if len(judged) < 2 or bias is None or not safe:
        return INCONCLUSIVE, "it takes pathwise and an unbiased estimator, both finite, to compare"
    if n < FEWEST_TRAJECTORIES:
        return INCONCLUSIVE, f"{n} trajectories are too few to compare errors"

    finding, doubted = _finding(contest, evidence, bias), contest.jump or evidence.suspects_pathwise
    level = ALARM / 10 if contest.previous == "pathwise" or evidence.smooth else LEVEL
    sound = [name for name, x in judged.items() if not x.heavy and not x.nonfinite]
    plain = "pathwise" in sound and not doubted and not contest.outliers and bias.pvalue >= level
    plain = plain and (evidence.smooth or not (contest.pathwise_is_mute or contest.hybrid_doubts))
    if "hybrid" in safe and contest.updates >= SETTLED and "pathwise" in sound:
        safe = ["hybrid"]  # It knows the bias from the run, and so does at least as well as score.
    name = _plainest(contest, ["pathwise"] * plain + safe)
    # Any other must win with all the bias that it may have, which a rare jump would hide.
    hidden = contest.unbounded or evidence.suspects_pathwise
    worst = {k: _with_most_bias(judged[k]) for k in sound if not hidden or k in unbiased}
    if (rival := min(worst, key=worst.__getitem__, default=name)) != name:
        # The least of many errors is often the luckiest, so a newcomer must win with its bound.
        new = max(RIVALS_LEAD * worst[rival], judged[rival].mse.high)
        needed = worst[rival] if rival == contest.previous else new
        name = rival if needed < judged[name].mse.value else name
    least = min(x.mse.value for x in judged.values())
    could_lose = "hybrid" not in judged and judged[name].mse.value > 1.5 * least
    if could_lose or not any(x.mse.value for x in judged.values()):
        return INCONCLUSIVE, f"the errors are within each other's uncertainty; {finding}"
    return name, f"{_comparison(name, contest, bool(doubted))}; {finding}"


def _plainest(contest: Contest, names: list[str]) -> str:
    errors = {name: contest.errors[name].mse.value for name in names}
    return next(x for x in names if errors[x] <= contest.margin(x) * min(errors.values()))


def _with_most_bias(errors: Errors) -> float:
    return errors.variance.value / errors.batch_size + errors.bias.high


def _comparison(name: str, contest: Contest, doubted: bool) -> str:
    errors, own = contest.errors, contest.errors[name].mse
    if contest.unbounded:
        return f"no error can be stated, since {contest.unbounded}"
    if not math.isfinite(own.high):
        return "its error looks the least, though a few trajectories carry its variance"
    unmet = contest.jump and contest.crossings < FEWEST_CROSSINGS
    bound = "" if unmet or contest.may_have_missed_a_jump else f" (at most {_short(own.high)})"
    doubted = doubted or contest.hybrid_doubts or contest.outliers
    rivals = [
        _rival(rival, x, rival == "pathwise" and doubted)
        for rival in ("score", "pathwise")
        if rival != name and (x := errors.get(rival))
    ]
    against = f" against {' and '.join(rivals)}" if rivals else ""
    return f"mean squared error {_short(own.value)}{bound}{against}"


def _rival(name: str, errors: Errors, biased: bool) -> str:
    if biased and not errors.bias.low:
        return f"at least {_short(errors.mse.low)} for {name}, whose bias is not known"
    if errors.heavy:
        return f"at least {_short(errors.mse.low)} for {name}"
    return f"{_short(errors.mse.value)} for {name}"


def _short(number: float) -> str:
    """Two digits, and 100 as that."""
    return f"{float(f'{number:.2g}'):g}"


def _finding(contest: Contest, evidence: Evidence, bias: SquaredMean) -> str:
    p, found = f"p = {bias.pvalue:.2g}", bias.pvalue < ALARM
    if contest.jump:
        if contest.updates == 1 and evidence.jumps:
            where = evidence.describe_jumps(contest.count)
        else:
            crossed = f"{contest.crossings:.0f} of {contest.count} trajectories crossed"
            where = f"a jump at {contest.jump}, which {crossed}"
        if found:
            return f"pathwise is biased ({p}): it cannot see {where}"
        return f"pathwise cannot see {where}, though no bias shows ({p})"
    if evidence.smooth and bias.pvalue >= ALARM / 10:
        return f"no bias found in pathwise ({p}), and no jump within reach in the simulator's code"
    pathwise = contest.errors.get("pathwise")
    if found and (evidence.smooth or (pathwise and pathwise.heavy)):
        return f"pathwise misses the true mean ({p}), which rare large gradients may carry"
    if found:
        return f"pathwise is biased ({p})"
    if contest.outliers:
        return f"a few losses stand out as if after a jump, though no bias shows in pathwise ({p})"
    detectable = f"a squared bias of {_short(bias.detectable + contest.unseen)} would likely show"
    return f"no bias found in pathwise ({p}; {detectable})"
