"""`JaxWindow`: `Window` for a training loop that is written in JAX. JAX loads on first use."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from ...adapters.jax_policy import JaxPolicy
from ...core.backward import PLAIN, Adjoint, BackwardRule
from ...core.trees import tree_map
from ...estimators.batch import Batch
from ...estimators.protocol import AnyEstimator
from ...estimators.stepwise import Adaptive
from ...spec.capabilities import Capabilities
from ...spec.keywords import shows_settings
from ...spec.settings import NEED_A_REPLAY, Named, Settings
from ...spec.train_settings import ANALYZE_EVERY
from .audit import Audit
from .descent import Descent
from .recording import WindowSteps
from .sampling import Draw, actor_for
from .source import ClosedWindow
from .updates import Finished, Updates, reported, require_every

if TYPE_CHECKING:
    import xarray

    from ...backends.jax.window import WindowLoops, WindowRollout


@dataclass(frozen=True)
class WindowOutput:
    """What a `JaxWindow` returns. What the call does not give is None."""

    state: Any
    trajectories: Any
    result: "xarray.Dataset"
    grads: Any = None
    params: Any = None
    opt_state: Any = None


class JaxWindow:
    """Any estimator's gradient, and the results of `analyze`, in your own JAX training loop.

        window = gradsweep.JaxWindow(step, apply, value=critic, horizon=32, discount=0.99)
        out = window.grad(params, state, key, "adaptive", value_params=critic_params)
        updates, opt_state = optimizer.update(out.grads, opt_state)
        state = out.state

    Rows, resets and the loss are those of `Window`. Call it between your jitted functions. It
    compiles once, so what `step`, `apply` and `value` read besides their arguments stays fixed.
    """

    @shows_settings
    def __init__(
        self,
        step: Callable[[Any, Any], Any],
        apply: Callable[[Any, Any], Any],
        *,
        value: Callable[[Any, Any], Any] | None = None,
        every: int | None = None,
        frozen: Iterable[str] = (),
        **settings: Any,
    ) -> None:
        """
        Args:
            step: `step(state, action)` takes a batch and resets it, as Brax's wrapped environments
                do. Its state has `obs`, `reward` and `done`.
            apply: `apply(params, obs)` takes a batch, and returns a mean or (mean, std).
            value: A critic, `value(value_params, obs)`, with one number an observation.
            every: As in `Window`.
            frozen: The paths in `params` that take no gradient, such as a normaliser's.
        """
        require_every(every)
        given = Settings.from_keywords(settings)
        if asked := [x for x in (*NEED_A_REPLAY, "curvature") if getattr(given, x)]:
            raise ValueError(f"a JaxWindow measures no {asked[0]}; gradsweep.analyze does")
        self.settings = given.model_copy(update={"curvature": ()})
        self._step, self._apply, self._value, self._every = step, apply, value, every
        self._frozen = [frozen] if isinstance(frozen, str) else list(frozen)
        self._updates = Updates(self.settings, False)
        self._shapes: Any = None
        self._loops: WindowLoops
        self._values_ahead: Tensor | None = None
        self._before = LRUCache[int, tuple[dict[str, Any], Tensor | None]](1024)
        """What earlier windows had left, at each key's first one."""

    def grad(
        self,
        params: Any,
        state: Any,
        key: Any,
        estimator: str | Named = "hybrid",
        *,
        value_params: Any = None,
    ) -> WindowOutput:
        """Take `horizon` steps from `state`, and estimate the gradient of their loss.

        Args:
            key: The actions' noise is `jax.random.normal(key, (horizon, rows, actions))`, in the
                type of `params`.
            estimator: As in `Window.backward`.

        Returns:
            `grads` in the form of `params`, the next `state`, the dataset `result`, and
            `trajectories`: `obs`, `action`, `reward`, `done`, `timed_out`, `next_obs` and
            `next_value`, each as [step, row, ...].
        """
        with torch.inference_mode(False), torch.enable_grad():
            window = self._rolled_out(params, state, key, value_params)
            gradient, result = self._updates.gradient(
                window.finished(), estimator, self._every or 1
            )
        grads = _in_jax(self._policy.as_gradient(window.actor.unflatten(gradient)))
        return window.output(reported(result, 3), grads=grads)

    def update(
        self,
        params: Any,
        state: Any,
        key: Any,
        optimizer: Any,
        opt_state: Any,
        estimator: str | Named = "adaptive",
        *,
        value_params: Any = None,
        max_norm: float | None = 1.0,
        reuse: bool = True,
    ) -> WindowOutput:
        """Take `horizon` steps from `state`, and improve the policy as `Window.update` does.

        Args:
            optimizer, opt_state: Of optax. A schedule counts each of the steps on one window.

        Returns:
            As `grad` does, with the next `params` and `opt_state` in place of `grads`.
        """
        from ...backends.jax.optax_steps import OptaxSteps

        with torch.inference_mode(False), torch.enable_grad():
            window = self._rolled_out(params, state, key, value_params)
            if window.trajectories.values is not None and self._values_ahead is not None:
                window.trajectories.values[:, 0] = self._values_ahead
            stepper = OptaxSteps(self._policy, optimizer, opt_state)
            descent, every = Descent(stepper, max_norm, reuse), self._every or ANALYZE_EVERY
            result = self._updates.update(window.finished(), estimator, every, descent)
        self._values_ahead = window.steps.values_ahead
        params = _in_jax(self._policy.params)
        return window.output(reported(result, 3), params=params, opt_state=stepper.opt_state)

    def _rolled_out(self, params: Any, state: Any, key: Any, value_params: Any) -> "_JaxClosed":
        import jax

        from ...adapters.jax.pytrees import split
        from ...backends.jax.window import WindowRollout

        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((params, state, key))):
            raise TypeError("call a JaxWindow between your jitted functions, not inside one")
        if self._value is None and value_params is not None:
            raise ValueError("value_params are for a critic; give JaxWindow that as `value`")
        (skeleton, arrays), (leaves, nest) = split(params), jax.tree.flatten(state)
        # As JAX itself reads them: NumPy's float64 counts only where 64 bits are turned on.
        types = [jax.dtypes.canonicalize_dtype(getattr(x, "dtype", "f")) for x in arrays.values()]
        dtype = torch.float64 if np.float64 in types else torch.float32
        shapes = skeleton, nest, dtype, [np.shape(x) for x in (*arrays.values(), *leaves)]
        if shapes != self._shapes or not self._loops.physics.holds(leaves):
            policy = JaxPolicy(self._apply, params, frozen=self._frozen).to(dtype)
            self._loops = self._built(policy, state)  # First, so that an error changes nothing.
            self._policy, self._shapes, self._values_ahead = policy, shapes, None
        for leaf, array in zip(self._policy.leaves, arrays.values(), strict=True):
            leaf.detach().copy_(torch.from_numpy(np.array(array)))
        rollout = WindowRollout(self._loops, state, key, value_params)
        self._rewind_if_repeated(rollout.noise)
        return _JaxClosed(rollout)

    def _rewind_if_repeated(self, noise: Tensor) -> None:
        """Windows on one key are not independent, so a repeat takes the place of the first."""
        now = self._updates.state_dict(), self._values_ahead
        pooled, self._values_ahead = self._before.setdefault(hash(noise[0].numpy().tobytes()), now)
        self._updates.load_state_dict(pooled)

    def _built(self, policy: JaxPolicy, state: Any) -> "WindowLoops":
        import jax

        from ...adapters.jax.tracing import Layout
        from ...backends.jax.window import WindowLoops, on_host

        layout = Layout(state)
        observation = jax.tree.map(on_host, layout.observe(layout.arrays))
        if (rows := np.size(state.reward)) < 2:
            raise ValueError(
                "a JaxWindow needs the state of a batch of at least 2 environments, and a step "
                "that takes it; map both over the batch with jax.vmap"
            )
        actor = actor_for(policy, observation, rows, self.settings)
        with actor.isolated():
            return WindowLoops(self._step, self._value, actor, actor.adopt(observation), layout)


def _in_jax(tree: Any) -> Any:
    import jax

    return jax.tree.map(lambda x: jax.device_put(x) if isinstance(x, np.ndarray) else x, tree)


class _JaxSteps(WindowSteps):
    """The loop ran in JAX, so it is recorded afterwards, and has no graph."""

    def __init__(self, rollout: "WindowRollout") -> None:
        loops, self.rollout = rollout.loops, rollout
        super().__init__(loops.actor, loops.policy.rows, ())
        given, kind = rollout.transitions, loops.policy.distribution
        brought = (np.array(x) for x in (given.reward, given.done, given.next_value))
        for t, (reward, done, value) in enumerate(zip(*brought, strict=True)):
            tensors = rollout.observations, rollout.dist_params, rollout.samples, rollout.noise
            seen, decided, sample, noise = tree_map(itemgetter(t), tensors)
            self.inputs.append((seen, ()))
            self.draws.append(Draw(kind, decided, (), sample, noise, None, None))
            self.record(reward, done, value if loops.value else None)
        self.may_end = loops.physics.may_fall

    @cached_property
    def lengths(self) -> Tensor:
        """The step says which ends are time-outs, so no critic has to."""
        given = self.rollout.transitions
        fell = torch.from_numpy(np.array(given.done) & ~np.array(given.timed_out))
        return torch.where(fell.any(0), fell.long().argmax(0) + 1, len(fell))

    def vjp(self, rule: BackwardRule) -> Adjoint:
        return self.rollout.vjp(rule, self.alive, self.weights, self.closes)


class _JaxClosed(ClosedWindow):
    def __init__(self, rollout: "WindowRollout") -> None:
        self.rollout, reason = rollout, rollout.loops.physics.no_reverse_mode
        reason = reason and f"score only: JAX cannot go back through the step ({reason})"
        known = Audit(Capabilities(gaussian=True, not_differentiable=reason), False, ())
        super().__init__(_JaxSteps(rollout), known)

    def finished(self) -> Finished:
        """A second backward pass would cost as much as the first, so `adaptive` has the only one
        unless the settings ask for more."""
        plain, given = Finished.of(self, None), self.actor.settings

        def source(settings: Settings, chosen: AnyEstimator) -> Any:
            more = given.estimators or given.remedies or "direction" in given.model_fields_set
            if isinstance(chosen, Adaptive) and not more:
                self.served = chosen
                settings = settings.model_copy(update={"estimators": ("score", chosen.name)})
            return plain.source(settings, chosen)

        return replace(plain, source=source)

    @cached_property
    def coupled(self) -> bool:
        """It is a property of the step's code, so one more backward pass settles it for good."""
        loops, steps = self.rollout.loops, self.steps
        if loops.coupled is None and not loops.physics.no_reverse_mode:
            weights = steps.weights * torch.linspace(1, 2, steps.rows)[:, None]
            weights[1::2] = 0
            found = self.rollout.vjp(PLAIN, steps.alive, weights, steps.closes).cotangent or ()
            loops.coupled = any(x[1::2].nan_to_num(0).any() for x in found)
        return bool(loops.coupled)

    def batch(self, settings: Settings, chosen: AnyEstimator, backward: bool) -> Batch:
        batch = super().batch(settings, chosen, backward)
        connected = not batch.pathwise or any(x.any() for x in batch.pathwise)
        return replace(batch, capabilities=replace(batch.capabilities, connected=connected))

    def output(self, result: "xarray.Dataset", **more: Any) -> WindowOutput:
        return WindowOutput(self.rollout.state, self.rollout.transitions, result, **more)
