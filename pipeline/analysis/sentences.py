"""The questions that a sweep answers, each in a few sentences computed from its results.

A sentence claims no more than was measured. Low variance is not low error, a test that finds
nothing proves nothing, and a value that is missing is counted and explained, never skipped.
"""

from collections.abc import Iterator
from functools import partial
from itertools import chain

import numpy as np
import xarray as xr

from ...tasks.spec.results import METHOD_VERSION
from ...tasks.stats.verdict import INCONCLUSIVE
from .advice import certainty, change, choice, reason, remedy, scope
from .axes import ITERATION, at_end, has_status, in_memory, measured
from .bias import LEVEL
from .causes import failed_checks, root_causes
from .findings import findings
from .pooling import pooled
from .regions import among, at, extreme, span
from .seeds import median
from .step import measured_step, step
from .training import RETURN, training
from .winner import winner
from .wording import counted, number, percent


def headline(history: xr.Dataset, found: xr.Dataset) -> list[str]:
    """What to do and how sure that is, in a few short paragraphs."""
    if not found["seeds"].any():
        return []
    final, recommended = at_end(history), found["recommended"]
    paragraphs = [
        failed_checks(final),
        chain(training(history), tours(final)),
        # The returns say what to train on. One window's verdict would seem to contradict them.
        () if RETURN in history else chain(_use(final, found), certainty(final, found)),
        reason(final) if RETURN not in history and (recommended == INCONCLUSIVE).all() else (),
        _needed(found) if ITERATION in history.dims and RETURN not in history else (),
        root_causes(final),
        measured_step(found),
        remedy(final, found),
        _outdated(history),
    ]
    return [text for sentences in paragraphs if (text := " ".join(sentences))]


def _use(final: xr.Dataset, found: xr.Dataset) -> Iterator[str]:
    return chain(choice(found), change(final), scope(final))


def _outdated(history: xr.Dataset) -> Iterator[str]:
    earlier = measured(history, "method_version") < METHOD_VERSION
    if count := int((earlier.any(ITERATION) if ITERATION in earlier.dims else earlier).sum()):
        yield (
            f"An earlier gradsweep computed {counted(count, 'cell')}, with other methods. "
            "`gradsweep run --recompute` renews them."
        )


def answers(dataset: xr.Dataset) -> dict[str, list[str]]:
    """Sentences by question. A question that the results do not touch is left out."""
    history = pooled(in_memory(dataset))
    if not has_status(history, "done").any():
        return {}
    final = at_end(history)
    found = findings(final)
    sentences = {
        "How did training go?": training(history),
        "How good are the tours?": tours(final),
        "Which estimator should I use?": chain(_use(final, found), reason(final)),
        "How far can I step?": step(final, found),
        "Where does pathwise win?": winner(final, found),
        "Is pathwise biased?": bias(found),
        "How many trajectories do I need?": batch(found),
    }
    return {question: said for question, lazy in sentences.items() if (said := list(lazy))}


def progress(dataset: xr.Dataset) -> str:
    counts = {s: int(has_status(dataset, s).sum()) for s in ("done", "failed", "pending")}
    total = sum(counts.values())
    if counts["done"] == total:
        return f"{counted(total, 'cell')}, all done." if total > 1 else "One cell."
    parts = ", ".join(f"{count:,} {status}" for status, count in counts.items() if count)
    return f"{counted(total, 'cell')}: {parts}."


def bias(found: xr.Dataset) -> Iterator[str]:
    tested, biased = found["bias_pvalue"].notnull(), found["biased"]
    if biased.any():
        size = found["bias"].where(biased)
        resolved = bool((((size > found["bias_detectable"]) & (size < np.inf)) == biased).all())
        by = f", by about {span(size, percent)} of the gradient's length" if resolved else ""
        yield f"The test finds pathwise biased{among(biased, tested)}{by}."
    unseen = tested & ~biased
    if not unseen.any():
        return
    yield f"Pathwise passes the bias test{among(unseen, tested)}, which does not prove it unbiased."
    if suspects := int((unseen & (found["bias_pvalue"] < LEVEL)).sum()):
        yield (
            f"Tested alone, {suspects:,} of these would fail at the {percent(LEVEL)} level, "
            f"as 1 in {1 / LEVEL:.0f} does by chance."
        )
    limit = found["bias_unseen"].where(unseen)
    if (sharp := limit < 1).any():
        yield (
            f"A bias below {span(limit.where(sharp), percent)} of the gradient's length could "
            f"have gone unseen{among(sharp, tested) if (limit >= 1).any() else ''}."
        )
    if (blunt := limit >= 1).any():
        yield f"Even a bias as large as the gradient could have gone unseen{among(blunt, tested)}."


def batch(found: xr.Dataset) -> Iterator[str]:
    scale, least = found["noise_scale"], found["noise_scale_low"]
    yield from _needed(found)
    if (scale < np.inf).any():
        yield "For noise of a tenth of the gradient, take up to 100 times as many."
    if (lost := scale == np.inf).any():
        least = least.where(lost)
        more = f"at least {span(_whole(least))}" if (least > 1).any() else "more than were run"
        yield (
            f"The gradient cannot be told from zero{among(lost, scale.notnull())}. If it is not "
            f"zero, it takes {more}."
        )


def _needed(found: xr.Dataset) -> Iterator[str]:
    resolved, undecided = found["noise_scale"] < np.inf, found["recommended"] == INCONCLUSIVE
    if (decided := resolved & ~undecided).any():
        yield f"With the recommended estimator, {_noise_falls(found, decided)}."
    if (safe := resolved & undecided).any():
        yield (
            "Where the choice is inconclusive and you take an unbiased estimator, "
            f"{_noise_falls(found, safe)}."
        )


def _noise_falls(found: xr.Dataset, mask: xr.DataArray) -> str:
    scale, low, high = (_whole(found[f"noise_scale{x}"].where(mask)) for x in ("", "_low", "_high"))
    noun = "trajectories" if float(scale.max()) > 1 else "trajectory"
    text = f"the noise falls to the size of the gradient at {span(scale)} {noun}"
    if float(scale.max()) > 2 * float(scale.min()):
        return f"{text} (the most{at(scale, extreme(scale, np.nanargmax))})"
    if int(scale.count()) > 1 or not high.count() or float(high.max()) == 1:
        return text
    if float(high.max()) == np.inf:
        least = f"at least {span(low)}, and " if float(low.max()) > 1 else ""
        return f"{text} ({least}more if pathwise has a bias that no test found)"
    return f"{text} (95% interval {span(low)} to {span(high)})"


def _whole(trajectories: xr.DataArray) -> xr.DataArray:
    return trajectories.copy(data=np.ceil(trajectories.values)).clip(min=1)


def tours(dataset: xr.Dataset) -> Iterator[str]:
    valid = median(measured(dataset, "valid_fraction"))
    if valid.count():
        yield f"Of the sampled tours, {span(valid, percent)} are valid."
        length = median(measured(dataset, "greedy_length"))
        if length.count():
            lengths = span(length, partial(number, digits=4))
            yield f"Valid greedy tours have a mean length of {lengths}."
        greedy = median(measured(dataset, "greedy_valid_fraction"))
        if (greedy < 1).any():
            yield f"Greedy decoding finds a valid tour in {span(greedy, percent)} of the instances."
