"""ATen's elementwise operations, in terms of those of `operations.py`."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .calls import AtenCall, Rule, Rules
from .graph import Node, apply, literal, where
from .operations import power
from .symbolic import Symbols

Number = Symbols | float

RULES = Rules()


def _mapped(function: Callable[..., Node]) -> Rule:
    return lambda call, *operands: call.map(function, *operands)


def _with_options(function: Callable[..., Node]) -> Rule:
    """For a function of one tensor and some plain numbers."""
    return lambda call, x, *rest, **options: call.map(lambda x: function(x, *rest, **options), x)


def _in_common_type(function: Callable[..., Node]) -> Rule:
    def rule(call: AtenCall, *operands: Number) -> Symbols:
        examples: list[Any] = [
            torch.zeros([1] * x.ids.ndim, dtype=x.dtype) if isinstance(x, Symbols) else x
            for x in operands
        ]
        dtype = torch.result_type(examples[0], examples[-1])
        # A true mask is -1 in C, which would sort before false.
        dtype = torch.int32 if dtype == torch.bool else dtype
        return call.space.map(function, *(call.cast(x, dtype) for x in operands))

    return rule


def _softplus(x: Node, beta: float = 1, threshold: float = 20) -> Node:
    return apply("softplus", x * beta, threshold) / beta


def _nan_to_num(x: Node, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Node:
    if not x.dtype.is_floating_point:
        return x
    most = torch.finfo(x.dtype).max
    x = where(x.equals(x), x, nan or 0)
    x = where(x.equals(math.inf), most if posinf is None else posinf, x)
    return where(x.equals(-math.inf), -most if neginf is None else neginf, x)


def _truncated(a: Node, b: Node) -> Node:
    if a.dtype.is_floating_point:
        return apply("stepwise", apply("trunc", a / b), a, b)
    # These two divisors would stop the process.
    return where(b.equals(-1), -a, a / where(b.equals(0) | b.equals(-1), 1, b))


def _fmod(a: Node, b: Node) -> Node:
    return apply("fmod", a, b) if a.dtype.is_floating_point else a - b * _truncated(a, b)


def _wraps(rest: Node, b: Node) -> Node:
    return ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))


def _remainder(a: Node, b: Node) -> Node:
    rest = _fmod(a, b)
    return where(_wraps(rest, b), rest + b, rest)


def _floored(a: Node, b: Node) -> Node:
    rest = _fmod(a, b)
    borrowed = _wraps(rest, b).to(a.dtype)
    if not a.dtype.is_floating_point:
        return _truncated(a, b) - borrowed
    quotient = where(b.equals(0), a / b, apply("round", (a - rest) / b) - borrowed)
    return apply("stepwise", quotient, a, b)


def _negative(x: Node) -> Node:
    """True of -0.0 too."""
    return (x < 0) | (1 / x < 0)


def _log_add_exp(a: Node, b: Node) -> Node:
    gap = where(a.equals(b) & apply("abs", a).equals(math.inf), 0, smaller(a, b) - larger(a, b))
    return larger(a, b) + _softplus(gap)


def _rounded(name: str, x: Node) -> Node:
    return apply(name, x) if x.dtype.is_floating_point else x


def _either(on_masks: Callable[..., Node], on_numbers: Callable[..., Node]) -> Callable[..., Node]:
    return lambda a, b: (on_masks if a.dtype == torch.bool else on_numbers)(a, b)


larger = _either(operator.or_, partial(apply, "maximum"))
smaller = _either(operator.and_, partial(apply, "minimum"))

_SAME_NAME = (
    "abs acos asin asinh atan atan2 atanh clamp_max clamp_min cos cosh detach erf exp expm1 hypot "
    "log log1p neg relu rsqrt sigmoid sign silu sin sinh sqrt tan tanh"
)
_FORMULAS: dict[str, Callable[..., Node]] = {
    **{name: partial(apply, name) for name in _SAME_NAME.split()},
    **{name: partial(_rounded, name) for name in ("floor", "ceil", "trunc")},
    **{
        f"{kind}_{name}": partial(apply, name)
        for kind in ("bitwise", "logical")
        for name in ("and", "or", "xor", "not")
    },
    "copysign": lambda x, y: apply("abs", x) * where(_negative(y), literal(-1, x.dtype), 1),
    "heaviside": lambda x, at_zero: where(x.equals(0), at_zero, (x > 0).to(x.dtype)),
    "logaddexp": _log_add_exp,
    "maximum": larger,
    "minimum": smaller,
    "mul": _either(operator.and_, operator.mul),
    "reciprocal": lambda x: 1 / x,
    "sgn": partial(apply, "sign"),
}
_WITH_OPTIONS: dict[str, Callable[..., Node]] = {
    "nan_to_num": _nan_to_num,
    "softplus": _softplus,
}
_DIVISIONS: dict[str, Callable[..., Node]] = {
    "div": operator.truediv,
    "trunc": _truncated,
    "floor": _floored,
    "floor_divide": _floored,
    "fmod": _fmod,
    "remainder": _remainder,
}
_TESTS: dict[str, Callable[..., Node]] = {
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    "eq": Node.equals,
    "ne": lambda a, b: ~a.equals(b),
    "isnan": lambda x: ~x.equals(x),
    "isinf": lambda x: apply("abs", x.to(torch.float64)).equals(math.inf),
}
RULES.update({name: _mapped(function) for name, function in _FORMULAS.items()})
RULES.update({name: _with_options(function) for name, function in _WITH_OPTIONS.items()})
RULES.update({name: _in_common_type(function) for name, function in _TESTS.items()})


@RULES.of("add", "sub", "rsub")
def _add(call: AtenCall, a: Number, b: Number, alpha: float = 1) -> Symbols:
    if call.dtype == torch.bool:
        return call.map(operator.or_, a, b)
    combine = operator.add if call.name == "add" else operator.sub
    operands = (b, a) if call.name == "rsub" else (a, b)
    return call.map(lambda x, y: combine(x, y * alpha), *operands)


@RULES.of("div", "floor_divide", "fmod", "remainder")
def _divide(call: AtenCall, a: Number, b: Number, rounding_mode: str | None = None) -> Symbols:
    def divide(x: Node, y: Node) -> Node:
        if not y.dtype.is_floating_point and (y.op != "literal" or not y.detail):
            call.space.require(~y.equals(0))
        return _DIVISIONS[rounding_mode or call.name](x, y)

    return call.map(divide, a, b)


@RULES.of("pow")
def _power(call: AtenCall, x: Number, p: Number) -> Any:
    if call.dtype.is_floating_point:
        return call.map(power, x, p)
    return call.map(power, x, p) if not isinstance(p, Symbols) and p in (1, 2) else NotImplemented


@RULES.of("round")
def _round(call: AtenCall, x: Symbols, decimals: int = 0) -> Any:
    return NotImplemented if decimals else call.map(partial(_rounded, "round"), x)


@RULES.of("clamp")
def _clamp(
    call: AtenCall, x: Symbols, low: Number | None = None, high: Number | None = None
) -> Symbols:
    name = "clamp_max" if low is None else "clamp_min" if high is None else "clamp"
    return call.map(partial(apply, name), x, *(y for y in (low, high) if y is not None))


@RULES.of("where")
def choose(call: AtenCall, mask: Symbols, chosen: Number, other: Number) -> Symbols:
    return call.space.map(where, mask, call.cast(chosen), call.cast(other))


@RULES.of("masked_fill")
def _masked_fill(call: AtenCall, x: Symbols, mask: Symbols, value: Number) -> Symbols:
    return choose(call, mask, value, x)


@RULES.of("_to_copy")
def _converted(call: AtenCall, x: Symbols, **options: Any) -> Symbols:
    return call.cast(x).moved(torch.clone)


@RULES.of("copy", "fill", "zero")
def _overwritten(
    call: AtenCall, x: Symbols, source: Number = 0, non_blocking: bool = False
) -> Symbols:
    return call.cast(source)
