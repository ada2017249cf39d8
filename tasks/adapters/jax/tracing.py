"""A user's state and step, read once: which arrays matter, and how episodes end."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from ...core.env_adapters import LAST_OBSERVATION_KEYS, TERMINATION_KEYS, TIME_OUT_KEYS
from ...core.notices import announced
from ...core.torch_private import pytree_leaves
from ...core.trees import Tree
from . import jaxprs
from .runtime import Array, configured, is_float, is_key, per_row

Shape = jax.ShapeDtypeStruct


class Layout:
    """Of a state. `names` are the paths of its arrays, such as "pipeline_state.q"."""

    def __init__(self, state: Any) -> None:
        if missing := [name for name in ("obs", "reward", "done") if not hasattr(state, name)]:
            raise TypeError(
                "a JAX environment needs a state with obs, reward and done; "
                f"its {type(state).__name__} lacks {', '.join(missing)}"
            )
        self.arrays, self.structure = _by_name(state), jax.tree.structure(state)
        self.names, self.nest = list(self.arrays), jax.tree.structure(state.obs)
        self.observation = _plain(self.filled(self.names).obs)
        """The observation's nest, with a name in place of each array."""
        self.seen = jax.tree.leaves(self.observation)
        if self.seen != list(filter(None, pytree_leaves(self.observation))):
            raise TypeError(
                "an observation must be an array, or dictionaries and tuples of arrays; "
                f"found {self.nest}"
            )

    def filled(self, arrays: Sequence[Any]) -> Any:
        return jax.tree.unflatten(self.structure, arrays)

    def observe(self, state: Mapping[str, Any]) -> Tree:
        return jax.tree.map(state.__getitem__, self.observation)

    def require_same(self, state: Any) -> None:
        both = self.arrays, _by_name(state)
        for name in sorted({*both[0], *both[1]}):
            first, then = (
                f"has shape {list(jnp.shape(x[name]))}" if name in x else "is missing" for x in both
            )
            if first != then:
                raise ValueError(
                    f"the state's {name} {first} after reset and {then} after step; "
                    "reset must give it as step does"
                )


class Brought(NamedTuple):
    """What a step brought."""

    reward: Array
    done: Array
    timed_out: Array
    reached: Sequence[Array]
    """The observation's arrays, before any reset."""


class TracedStep:
    """`whole` is a jaxpr from (*state, action) to the next state's arrays and those of `Brought`.

    `pruned` takes and gives only the `kept` ones of the state: the observation, and all that later
    steps read. Those that are merely reported, such as metrics, would cost memory, and their
    derivatives could be NaN. The step is of a batch, or with `rows` () of one trajectory.
    """

    def __init__(
        self,
        step: Callable[..., Any],
        layout: Layout,
        shapes: list[Shape],
        action: Shape,
        rows: tuple[int, ...],
        x64: bool,
    ) -> None:
        self.layout, self.shapes, self.action, self.x64 = layout, shapes, action, x64
        with configured(x64), announced("tracing the simulator's step"):
            self.whole = self._trace(step, rows)
        results = [True] * (len(self.whole.out_avals) - len(shapes))
        *self.kept, _ = self._ever_read([x in layout.seen for x in layout.names] + results)
        self.pruned = jaxprs.pruned(self.whole, self.kept + results, [*self.kept, True])
        self.names = list(compress(layout.names, self.kept))
        self.kept_shapes = list(compress(self.shapes, self.kept))
        self.seen = list(map(self.names.index, layout.seen))
        self.custom_backward = jaxprs.has_custom_vjp(self.pruned)
        self.on_kept = jax.jit(jaxpr_as_fun(self.pruned))

    @cached_property
    def no_reverse_mode(self) -> str:
        """JAX's own reason why the step has no backward pass, or ""."""

        def backward(*arguments: Array) -> Any:
            found, back = jax.vjp(lambda *xs: list(filter(is_float, self.on_kept(*xs))), *arguments)
            return back(found)

        try:
            with configured(self.x64), announced("tracing the simulator's backward pass"):
                jax.eval_shape(backward, *self.kept_shapes, self.action)
        except (ValueError, NotImplementedError) as error:
            return str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        return ""

    def actions_reach(self, output: int) -> bool:
        """Whether that output of `whole` depends on the action of this step or an earlier one."""
        return self._ever_read([k == output for k in range(len(self.whole.out_avals))])[-1]

    def parted(self, outputs: Sequence[Array]) -> tuple[list[Array], Brought]:
        """Those of `whole` or `pruned`, as the state's arrays and the rest."""
        edge = len(outputs) - len(self.seen)
        *state, reward, done, timed_out = outputs[:edge]
        return state, Brought(reward, done, timed_out, outputs[edge:])

    def _ever_read(self, outputs: list[bool]) -> list[bool]:
        """The inputs that these outputs depend on, over any number of steps, or that they are."""
        state, results = outputs[: len(self.shapes)], outputs[len(self.shapes) :]
        while True:
            *read, action = jaxprs.inputs_read(self.whole, state + results)
            if (more := [a or b for a, b in zip(state, read, strict=True)]) == state:
                return [*state, action]
            state = more

    def _trace(self, step: Callable[..., Any], rows: tuple[int, ...]) -> Any:
        """Widens `shapes` to types that a step keeps. A reset may give an integer for a float."""

        def flat(*arrays: Array) -> list[Array]:
            after, last = _with_last_observation(step, self.layout.filled(arrays[:-1]), arrays[-1])
            self.layout.require_same(after)
            self.hides_last = last is None
            self.may_time_out = bool(_reported(after, TIME_OUT_KEYS))
            state = list(map(_widened, jax.tree.leaves(after), self.shapes))
            return [*state, *jax.tree.leaves(_brought(after, last, rows))]

        while True:
            # A new function each time, so that JAX does not answer from its cache.
            traced = jax.make_jaxpr(lambda *arrays: flat(*arrays))(*self.shapes, self.action)
            wider = [Shape(x.shape, x.dtype) for x in traced.out_avals[: len(self.shapes)]]
            if wider == self.shapes:
                return traced
            self.shapes = wider


def _by_name(state: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in leaves}


def _plain(nest: Any) -> Any:
    """torch cannot look into a frozen dictionary. JAX sorts the keys of all but an ordered one."""
    if not isinstance(nest, Mapping):
        return nest
    kind = OrderedDict if isinstance(nest, OrderedDict) else dict
    return kind((key, _plain(x)) for key, x in nest.items())


def _widened(x: Array, like: Shape) -> Array:
    return x if is_key(like) else jnp.asarray(x, jnp.result_type(jnp.result_type(x), like.dtype))


def _reported(state: Any, keys: Sequence[str]) -> list[Any]:
    """What a state has under these names, in its `info` or as fields of its own."""
    info = given if isinstance(given := getattr(state, "info", None), Mapping) else {}
    found = (info.get(key, getattr(state, key, None)) for key in keys)
    return [x for x in found if x is not None]


def _brought(state: Any, last: Any, rows: tuple[int, ...]) -> Brought:
    def any_of(flags: list[Array]) -> Array:
        return jnp.array([jnp.zeros(rows, bool), *(jnp.reshape(x, rows) != 0 for x in flags)]).any(
            0
        )

    late, fell = (_reported(state, keys) for keys in (TIME_OUT_KEYS, TERMINATION_KEYS))
    done, reached = any_of([state.done, *late]), jax.tree.leaves(state.obs)
    if last is not None:
        pairs = zip(jax.tree.leaves(last), reached, strict=True)
        reached = [jnp.where(per_row(done, x), x, y) for x, y in pairs]
    return Brought(
        jnp.reshape(state.reward, rows) * 1.0, done, any_of(late) & ~any_of(fell), reached
    )


class _Noting:
    """An environment that notes the observation of its last step."""

    def __init__(self, env: Any) -> None:
        self.env = env

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def step(self, *arguments: Any) -> Any:
        state = self.env.step(*arguments)
        self.last = state.obs
        return state


def _with_last_observation(step: Any, state: Any, action: Array) -> tuple[Any, Any]:
    """The next state, and the observation before any reset, or None if that is hidden.

    The wrappers of Brax and Playground overwrite it, so it is taken from inside them.
    """
    method = step.__wrapped__ if isinstance(step, jax.stages.Wrapped) else step  # type: ignore[attr-defined]
    wrapper: Any = getattr(method, "__self__", None)
    if type(wrapper).__name__.endswith("AutoResetWrapper") and hasattr(wrapper, "env"):
        wrapper = copy.copy(wrapper)
        wrapper.env = _Noting(wrapper.env)
        return method.__func__(wrapper, state, action), wrapper.env.last
    after = step(state, action)
    return after, next(iter(_reported(after, LAST_OBSERVATION_KEYS)), None)
