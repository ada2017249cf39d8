"""From the names and objects in the settings to the estimators that an analysis computes."""

from collections.abc import Sequence
from dataclasses import replace

from ..spec.capabilities import Capabilities
from ..spec.errors import did_you_mean
from ..spec.factories import resolved
from ..spec.remedies import EXAMPLES, Remedy, is_label, read_remedy
from ..spec.settings import ESTIMATORS, Named, Settings, is_factory
from ..stats import weights
from ..stats.recipes import Recipe
from .damped import ByRule
from .mixtures import ByFormula, Ddcg
from .pathwise import Pathwise
from .protocol import AnyEstimator, Estimator, Mixture
from .remedies import estimator_of
from .score import Score
from .score_cv import ScoreCv
from .stepwise import Adaptive, IvwH, TotalPropagation

_BUILT_IN: list[AnyEstimator] = [
    Score(),
    Pathwise(),
    ByFormula("ivw", weights.ivw),
    ByFormula("min_variance", weights.min_variance),
    ByFormula("aobg", weights.aobg),
    Ddcg("ddcg", weights.ddcg),
    TotalPropagation(),
    IvwH(),
    Adaptive(),
    ScoreCv(),
    ByFormula("hybrid", weights.hybrid, base="score_cv"),
]


class Selection:
    """The estimators to report, and the one that gives the direction."""

    def __init__(self, settings: Settings) -> None:
        self.known = {estimator.name: estimator for estimator in _BUILT_IN}
        self._made: dict[str, str] = {}
        self._wanted: dict[bool, dict[str, Estimator]] = {}
        self.remedies = settings.remedies
        self.listed = [self.name_of(choice) for choice in settings.estimators or ()]
        direction = settings.direction
        self.direction = None if isinstance(direction, tuple) else self.name_of(direction)
        if TotalPropagation.name not in (*self.listed, self.direction):
            self.known[TotalPropagation.name] = TotalPropagation(thrifty=True)

    def name_of(self, choice: str | Named) -> str:
        """The name under which an entry of the settings is reported."""
        if isinstance(choice, str) and choice not in self.known and (remedy := read_remedy(choice)):
            self.known.setdefault(remedy.label, estimator_of(remedy))
            return remedy.label
        if isinstance(choice, str) and is_factory(choice):
            if choice not in self._made:
                self._made[choice] = self.name_of(resolved(choice)())
            return self._made[choice]
        if isinstance(choice, str):
            if choice not in self.known:
                hint = did_you_mean(choice, [*self.known, *EXAMPLES])
                raise ValueError(f"{choice!r} is not an estimator{hint}")
            return choice
        if isinstance(choice, type) or not isinstance(choice, Estimator | Mixture):
            raise TypeError(
                "an estimator must be an instance of a subclass of gradsweep.Estimator or "
                f"gradsweep.Mixture, with a name; found {choice!r}"
            )
        if choice.name in ESTIMATORS or is_label(choice.name):
            raise ValueError(f"{choice.name!r} is a built-in estimator; give yours another name")
        self.known[choice.name] = choice
        return choice.name

    def reported(self, capabilities: Capabilities, computed: Sequence[str] = ()) -> list[str]:
        """By default: score, pathwise, hybrid if it is not just score, and the rest that apply.

        The ladder of remedies is known only from the names that the blocks have `computed`.
        """
        always = ("score", "pathwise", *(["hybrid"] if capabilities.no_score else []))
        applying = [
            x for x in ESTIMATORS if x in always or not self.known[x].skip_reason(capabilities)
        ]
        rungs = [self.name_of(name) for name in computed if self.remedies and is_label(name)]
        rungs = [name for name in rungs if not self.known[name].skip_reason(capabilities)]
        return list(dict.fromkeys([*(self.listed or applying), *rungs]))

    def get(self, name: str, capabilities: Capabilities) -> AnyEstimator:
        """`hybrid` always has a value, because it is the default direction."""
        if name == "hybrid" and (capabilities.no_pathwise or capabilities.no_score):
            return self.known["score" if capabilities.no_pathwise else "pathwise"]
        if name == "hybrid" and not capabilities.gaussian:
            return ByFormula("hybrid", weights.hybrid)
        return self.known[name]

    def recipe(self, name: str, capabilities: Capabilities) -> Recipe:
        estimator = self.get(self.name_of(name), capabilities)
        return replace(_recipe(estimator), skip_reason=estimator.skip_reason(capabilities))

    def needs_pathwise(self, with_direction: bool) -> bool:
        wanted = self._cotangents(with_direction).values()
        return self.remedies or any(x.needs_pathwise for x in wanted)

    def only_pass(self, with_direction: bool) -> Estimator | None:
        """A remedy, if that is all that needs a backward pass."""
        match [x for x in self._cotangents(with_direction).values() if x.needs_pathwise]:
            case [ByRule(rule=rule) as only] if not self.remedies and rule.state_clip is None:
                return only
        return None

    def cotangents(
        self,
        capabilities: Capabilities,
        with_direction: bool,
        with_pathwise: bool,
        ladder: Sequence[Remedy] = (),
    ) -> list[Estimator]:
        """Those whose gradients a block computes. Score and pathwise come first."""
        wanted = self._cotangents(with_direction) | {x.label: estimator_of(x) for x in ladder}
        # Every block must compute the same ones, whether or not a gradient flowed in it.
        capabilities = replace(capabilities, connected=True)
        if capabilities.not_differentiable:
            with_pathwise = False
        plain = ["score"] * (list(wanted) != ["pathwise"] or not with_pathwise)
        plain += ["pathwise"] * with_pathwise
        others = [
            x for x in wanted.values() if x.name not in plain and not x.skip_reason(capabilities)
        ]
        return [*map(self.estimator, plain), *others]

    def _cotangents(self, with_direction: bool) -> dict[str, Estimator]:
        if with_direction not in self._wanted:
            names = [*(self.listed or ESTIMATORS), *([self.direction] if with_direction else [])]
            chosen = [self.known[name] for name in dict.fromkeys(names) if name is not None]
            parts = (part for estimator in chosen for part in _recipe(estimator).parts)
            self._wanted[with_direction] = {name: self.estimator(name) for name in parts}
        return self._wanted[with_direction]

    def estimator(self, name: str) -> Estimator:
        estimator = self.known.get(name)
        if not isinstance(estimator, Estimator):
            raise ValueError(f"a mixture's base must name an Estimator, found {name!r}")
        return estimator


def _recipe(estimator: AnyEstimator) -> Recipe:
    # Failing a protocol's test is slow.
    if hasattr(estimator, "weight") and isinstance(estimator, Mixture):
        return Recipe(estimator.base, weight=estimator.weight, blended=estimator.name == "hybrid")
    return Recipe(estimator.name, unbiased=estimator.unbiased)
