"""The search for `wrong_derivative` and `cut`."""

import math

from ..adjoints import Adjoints
from ..experiment import Experiment
from ..faults import Cause, Fault, listed
from .by_step import StepTest
from .by_window import WindowTest
from .mismatch import DerivativeSearch, Mismatch, WrongEntry
from .suspects import blame

_SCORE = "Until then, trust only `estimators: [score]`."
_REMEDIES = {
    "cut": "Keep the value in the graph: remove the detach, no_grad or NumPy round trip, and give "
    f"each step buffers of its own. {_SCORE}",
    "wrong_derivative": "Correct the hand-written derivative, or remove what clips or scales it. "
    f"Damp gradients by `state_clip` or `decay` instead, whose bias is measured. {_SCORE}",
}


def search_derivatives(experiment: Experiment, adjoints: Adjoints) -> DerivativeSearch:
    by_step = StepTest(experiment, adjoints).search()
    if experiment.open_state or by_step.explain:
        return by_step
    return WindowTest(experiment, adjoints).search()


def derivative_fault(experiment: Experiment, mismatch: Mismatch) -> Fault:
    found, entries = blame(experiment, mismatch), mismatch.entries
    cut = mismatch.lacks_path or found.severs
    worst = max(
        entries, key=lambda x: (round(x.weight, 2), abs(x.predicted - x.measured)), default=None
    )
    first, last = mismatch.first, mismatch.last
    if worst is None:
        whose = "the policy's derivative in its inputs" if mismatch.in_policy else "the derivative"
        sentences = [f"By autograd, {whose} {_against(mismatch.ratio)}."]
    elif experiment.open_state:
        sentences = [
            f"The derivative of {_next(worst.output)} in {worst.input} is "
            f"{worst.predicted + 0:.3g} by autograd, and {worst.measured + 0:.3g} by finite "
            f"differences{_ratio(worst)}."
        ]
    else:
        ratio = worst.predicted / worst.measured if worst.measured else math.inf
        sentences = [
            f"By autograd, the derivative of {worst.output} after step {last} in {worst.input} "
            f"{_against(ratio)}."
        ]
    if others := [x for x in entries if x is not worst]:
        names = [f"{x.output} in {x.input}" if experiment.open_state else x.output for x in others]
        sentences.append(f"Also wrong: {listed(names)}.")
    if last > first + 1:
        sentences.append(f"The state is hidden, and the fault lies in steps {first} to {last}.")
    cause: Cause = "cut" if cut else "wrong_derivative"
    return Fault(
        cause,
        " ".join(filter(None, [*sentences, f"{mismatch.extent}.", found.what])),
        _REMEDIES[cause],
        (first + last + 1) // 2 if last <= first + 2 else None,
        experiment.trajectory(mismatch.row),
        _entry(worst, entries, cut) if worst else None,
        found.source,
    )


def _entry(worst: WrongEntry, entries: list[WrongEntry], cut: bool) -> int | None:
    """The one input that all errors share, if that says more than an output does."""
    one_input = len({x.input for x in entries}) == 1 and worst.input_entry is not None
    if one_input and (cut or entries[1:] or worst.output_entry is None):
        return worst.input_entry
    return worst.output_entry


def _next(output: str) -> str:
    return "the reward" if output == "reward" else f"the next {output}"


def _ratio(entry: WrongEntry) -> str:
    both = entry.predicted and entry.measured
    return f" (a ratio of {entry.predicted / entry.measured:.3g})" if both else ""


def _against(ratio: float) -> str:
    if not math.isfinite(ratio):
        return "is not 0, though finite differences give 0"
    if ratio == 0:
        return "is 0, though finite differences show a slope"
    return f"is {ratio:.3g} times that by finite differences"
