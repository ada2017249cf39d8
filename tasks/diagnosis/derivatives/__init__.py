"""The search for `wrong_derivative` and `cut`."""

import math

from ..adjoints import Adjoints
from ..experiment import Experiment
from ..faults import Cause, Fault, listed
from .by_step import StepTest
from .by_window import WindowTest
from .mismatch import DerivativeSearch, Mismatch, WrongEntry, wrong_entries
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
    if experiment.open_state or by_step.wrong.any():
        return by_step
    return WindowTest(experiment, adjoints).search()


def derivative_fault(experiment: Experiment, mismatch: Mismatch) -> Fault:
    found, entries = blame(experiment, mismatch), wrong_entries(experiment, mismatch)
    first, last, is_open = mismatch.first, mismatch.last, experiment.open_state
    # Other paths, through a hidden state's other entries, leave a little of a derivative.
    share, telling = (1e-5, entries) if is_open else (0.03, entries[:1])
    lacks_path = any(abs(x.predicted) < share * abs(x.measured) for x in telling)
    cut = found.severs or lacks_path or not mismatch.ratio
    if not entries:
        whose = "policy's derivative in its inputs" if mismatch.move is None else "derivative"
        sentences = [f"By autograd, the {whose} {_against(mismatch.ratio, 1)}."]
    elif is_open:
        output, source, predicted, measured, _ = entries[0]
        ratio = f" (a ratio of {predicted / measured:.3g})" if predicted and measured else ""
        sentences = [
            f"The derivative of {'the next ' * (output.number is not None)}{output.name} in "
            f"{source.name} is {predicted + 0:.3g} by autograd, and {measured + 0:.3g} by finite "
            f"differences{ratio}."
        ]
    else:
        output, source, predicted, measured, _ = entries[0]
        sentences = [
            f"By autograd, the derivative of {output.name} after step {last} in {source.name} "
            f"{_against(predicted, measured)}."
        ]
    if names := [x.output.name + f" in {x.input.name}" * is_open for x in entries[1:]]:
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
        _entry(entries, cut) if entries else None,
        found.source,
    )


def _entry(entries: list[WrongEntry], cut: bool) -> int | None:
    """The one input that all errors share, if that says more than the worst output does."""
    output, source = entries[0].output.number, entries[0].input.number
    one_input = len({x.input for x in entries}) == 1 and source is not None
    return source if one_input and (cut or entries[1:] or output is None) else output


def _against(predicted: float, measured: float) -> str:
    if not measured or math.isinf(predicted):
        return "is not 0, though finite differences give 0"
    if not predicted:
        return "is 0, though finite differences show a slope"
    return f"is {predicted / measured:.3g} times that by finite differences"
