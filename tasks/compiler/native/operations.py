"""The elementwise operations: each one's C, and its derivative in each argument.

A rule takes a cotangent or a tangent `g`, the result `y` and the arguments, and gives `g` times the
partial derivative. It is written as autograd computes it, so that kinks, ties, infinities and NaNs
come out the same. In the C, `{t}` is the result's type.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from .graph import Node, Operand, apply, is_literal, literal, where

Rule = Callable[..., Node]


class Elementwise(NamedTuple):
    code: str
    rules: tuple[Rule | None, ...] = ()
    """An argument with no rule gets no derivative."""
    steep: bool = False
    """Whether the slope can be infinite at a finite value. That must not spoil the tangent of an
    argument that stands still there, as in sqrt(relu(x))."""


def _code(code: str, *rules: Rule | None) -> Elementwise:
    return Elementwise(code, rules)


def _call(name: str, *rules: Rule | None, steep: bool = False) -> Elementwise:
    """A function of `elementary.c` and `threads.c`."""
    arguments = ", ".join(f"{{{k}}}" for k in range(len(rules)))
    return Elementwise(f"{name}_{{t}}({arguments})", rules, steep)


def _same(g: Node, *_: Node) -> Node:
    return g


def _flat(g: Node, *_: Node) -> Node:
    return literal(0, g.dtype)


def power(x: Node, p: Operand) -> Node:
    if is_literal(p, 0.5) or is_literal(p, -0.5):
        return apply("sqrt" if is_literal(p, 0.5) else "rsqrt", x)
    return x if is_literal(p, 1) else x * x if is_literal(p, 2) else apply("pow", x, p)


def _power_base(g: Node, y: Node, x: Node, p: Node) -> Node:
    if p.op == "literal":
        return g * (p * power(x, p.detail - 1)) if p.detail else _flat(g)
    return where(p.equals(0), 0, g * (p * power(x, p - 1)))


def _power_exponent(g: Node, y: Node, x: Node, p: Node) -> Node:
    return g * where(x.equals(0) & (p >= 0), 0, y * apply("log", x))


def _tied(g: Node, a: Node, b: Node, loses: Node) -> Node:
    return where(loses, 0, where(a.equals(b), g * 0.5, g))


def _over_squares(top: Node, a: Node, b: Node) -> Node:
    squares = a * a + b * b
    return top * where(squares.equals(0), 0, 1 / squares)


def _softplus(g: Node, y: Node, x: Node, threshold: Node) -> Node:
    return where(x > threshold, g, g * apply("sigmoid", x))


def _silu(g: Node, y: Node, x: Node) -> Node:
    gate = apply("sigmoid", x)
    return g * gate * (1 + x * (1 - gate))


OPERATIONS = {
    "add": _code("{0} + {1}", _same, _same),
    # Only where torch's own rounding cannot be followed anyway: in derivatives and in long sums.
    "sum": _code("{0} + {1}", _same, _same),
    "fma": _code("FMA_{t}({0}, {1}, {2})"),
    "fnma": _code("FNMA_{t}({0}, {1}, {2})"),
    "sub": _code("{0} - {1}", _same, lambda g, *_: -g),
    "mul": _code("{0} * {1}", lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "div": _code("{0} / {1}", lambda g, y, a, b: g / b, lambda g, y, a, b: -g * (y / b)),
    "neg": _code("-{0}", lambda g, *_: -g),
    "cast": _code("CAST({0}, {t})", lambda g, y, x: g.to(x.dtype)),
    "narrow": _code("NARROW({0})"),
    "detach": _code("{0}"),
    "copy": _code("{0}", _same),
    # A cotangent that counts only under a mask. Elsewhere it is 0 already, unless it is not finite.
    "counted": _code("WHERE({t}, {0}, {1}, SPLAT({t}, 0))"),
    "displacement": _code("SPLAT({t}, 0)", _same),
    "lt": _code("MASK({0} < {1})"),
    "le": _code("MASK({0} <= {1})"),
    "eq": _code("MASK({0} == {1})"),
    "and": _code("{0} & {1}"),
    "or": _code("{0} | {1}"),
    "xor": _code("{0} ^ {1}"),
    "not": _code("~{0}"),
    "where": _code(
        "WHERE({t}, {0}, {1}, {2})",
        None,
        lambda g, y, mask, *_: where(mask, g, 0),
        lambda g, y, mask, *_: where(mask, 0, g),
    ),
    # Kinks.
    "abs": _code("ABS({t}, {0})", lambda g, y, x: g * apply("sign", x)),
    "sign": _code("CAST(MASK({0} < 0) - MASK({0} > 0), {t})", _flat),
    "relu": _code(
        "WHERE({t}, MASK({0} < 0), SPLAT({t}, 0), {0})", lambda g, y, x: where(y <= 0, 0, g)
    ),
    "maximum": _code(
        "MAXIMUM({t}, {0}, {1})",
        lambda g, y, a, b: _tied(g, a, b, a < b),
        lambda g, y, a, b: _tied(g, a, b, a > b),
    ),
    "minimum": _code(
        "MINIMUM({t}, {0}, {1})",
        lambda g, y, a, b: _tied(g, a, b, a > b),
        lambda g, y, a, b: _tied(g, a, b, a < b),
    ),
    "clamp_min": _code(
        "MAXIMUM({t}, {0}, {1})",
        lambda g, y, x, low: where(x >= low, g, 0),
        lambda g, y, x, low: where(x < low, g, 0),
    ),
    "clamp_max": _code(
        "MINIMUM({t}, {0}, {1})",
        lambda g, y, x, high: where(x <= high, g, 0),
        lambda g, y, x, high: where(x > high, g, 0),
    ),
    "clamp": _code(
        "MINIMUM({t}, MAXIMUM({t}, {0}, {1}), {2})",
        lambda g, y, x, low, high: where((x >= low) & (x <= high), g, 0),
        lambda g, y, x, low, high: where((x < low) & (low < high), g, 0),
        lambda g, y, x, low, high: where((x > high) | (high < low), g, 0),
    ),
    # Jumps.
    **{name: _call(name, _flat) for name in ("floor", "ceil", "round", "trunc")},
    "stepwise": _code("{0}", None, _flat, _flat),
    "fmod": _call("fmod", _same, lambda g, y, a, b: -g * apply("trunc", a / b)),
    # Smooth functions.
    "sqrt": _call("ROOT", lambda g, y, x: g / (2 * y), steep=True),
    "rsqrt": _code("1 / ROOT_{t}({0})", lambda g, y, x: -0.5 * g * (y * y * y)),
    # The root in a norm, to which autograd gives no slope at 0.
    "norm": _call("ROOT", lambda g, y, x: where(y.equals(0), 0, g / (2 * y))),
    "pow": _call("pow", _power_base, _power_exponent, steep=True),
    "exp": _call("exp", lambda g, y, x: g * y),
    "expm1": _call("expm1", lambda g, y, x: g * (y + 1)),
    "log": _call("log", lambda g, y, x: g / x),
    "log1p": _call("log1p", lambda g, y, x: g / (x + 1)),
    "sin": _call("sin", lambda g, y, x: g * apply("cos", x)),
    "cos": _call("cos", lambda g, y, x: g * -apply("sin", x)),
    "tan": _call("tan", lambda g, y, x: g * (1 + y * y)),
    "asin": _call("asin", lambda g, y, x: g / apply("sqrt", 1 - x * x), steep=True),
    "acos": _call("acos", lambda g, y, x: -g / apply("sqrt", 1 - x * x), steep=True),
    "atan": _call("atan", lambda g, y, x: g / (1 + x * x)),
    "atan2": _call(
        "atan2",
        lambda g, y, a, b: _over_squares(g * b, a, b),
        lambda g, y, a, b: _over_squares(g * -a, a, b),
    ),
    "hypot": _call("hypot", lambda g, y, a, b: g * (a / y), lambda g, y, a, b: g * (b / y)),
    "sinh": _call("sinh", lambda g, y, x: g * apply("cosh", x)),
    "cosh": _call("cosh", lambda g, y, x: g * apply("sinh", x)),
    "tanh": _call("tanh", lambda g, y, x: g * (1 - y * y)),
    "asinh": _call("asinh", lambda g, y, x: g / apply("sqrt", x * x + 1)),
    "atanh": _call("atanh", lambda g, y, x: g / (1 - x * x)),
    "erf": _call("erf", lambda g, y, x: 2 / math.sqrt(math.pi) * apply("exp", -(x * x)) * g),
    "sigmoid": _call("sigmoid", lambda g, y, x: g * (1 - y) * y),
    "softplus": _call("softplus", _softplus, None),
    "silu": _code("{0} * sigmoid_{t}({0})", _silu),
}
