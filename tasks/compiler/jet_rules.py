"""How each ATen operation maps jets. None stands for a derivative that is known to be zero.

A rule takes the operation, its output and its arguments. At a kink it takes autograd's side.
Elementwise functions have their derivatives from the table in `native/operations.py`.
"""

import operator
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .native.derivatives import Jets
from .native.graph import Node, ancestors, apply, literal, load
from .native.operations import power
from .native.schedule import distinct

Part = Tensor | None
Jet = tuple[Part, Part]
Rule = Callable[..., Any]

_STILL: Jet = (None, None)
RULES: dict[str, Rule] = {}
CONSTANT = frozenset(
    {"detach", "sign", "sgn", "floor", "ceil", "round", "trunc", "floor_divide"}
    | {f"{fill}_like" for fill in ("zeros", "ones", "full", "empty", "rand", "randn")}
    | {f"new_{fill}" for fill in ("zeros", "ones", "full", "empty")}
)


def jet_of(x: Any) -> Jet:
    return getattr(x, "_jet", _STILL)


def set_jet(x: Tensor, jet: Jet) -> None:
    if jet[0] is None:
        vars(x).pop("_jet", None)
    else:
        vars(x)["_jet"] = (_like(jet[0], x), None if jet[1] is None else _like(jet[1], x))


def _like(part: Tensor, x: Tensor) -> Tensor:
    part = part if part.dtype == x.dtype else part.to(x.dtype)
    return part if part.shape == x.shape else part.expand(x.shape)


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def plus(a: Part, b: Part, factor: float = 1) -> Part:
    if b is None:
        return a
    if a is None:
        return b if factor == 1 else -b if factor == -1 else factor * b
    return torch.add(a, b, alpha=factor)


def _each(function: Callable[[Tensor], Any], jet: Jet) -> Any:
    return tuple(None if part is None else function(part) for part in jet)


@rule("select", "slice", "unsqueeze", "squeeze", "expand", "t", "transpose", "permute", "alias")
@rule("clone", "_to_copy", "sum", "mean", "cumsum", "neg", "roll", "flip", "repeat", "diagonal")
@rule("index", "index_select", "gather", "tril", "triu", "diag_embed")
def _linear(func: Any, out: Tensor, x: Tensor, *rest: Any, **options: Any) -> Any:
    return _each(lambda part: func(part, *rest, **options), jet_of(x))


@rule("embedding")
def _embedding(func: Any, out: Tensor, x: Tensor, index: Tensor, *options: Any) -> Any:
    # Autograd gives a padding row no gradient, and can scale rows by their frequency.
    plain = options[:2] in ((), (-1,), (-1, False))
    return _linear(func, out, x, index) if plain else NotImplemented


@rule("view", "_unsafe_view")
def _view(func: Any, out: Tensor, x: Tensor, shape: Any) -> Any:
    return _each(lambda part: part.reshape(shape), jet_of(x))


@rule("unbind", "split", "split_with_sizes", "unsafe_split")
def _split(func: Any, out: list[Tensor], x: Tensor, *rest: Any, **options: Any) -> Any:
    first, second = _linear(func, out, x, *rest, **options)
    return list(zip(first, second or [None] * len(out), strict=True))


@rule("cat", "stack")
def _join(func: Any, out: Tensor, xs: list[Tensor], *rest: Any) -> Any:
    def order(k: int) -> Part:
        parts = [jet_of(x)[k] for x in xs]
        if all(part is None for part in parts):
            return None
        filled = [torch.zeros_like(x) if p is None else p for x, p in zip(xs, parts, strict=True)]
        return func(filled, *rest)  # type: ignore[no-any-return]

    return order(0), order(1)


@rule("add", "sub", "rsub")
def _add(func: Any, out: Tensor, a: Any, b: Any, alpha: float = 1) -> Any:
    name = func.overloadpacket.__name__
    a, b = (b, a) if name == "rsub" else (a, b)
    factor = alpha if name == "add" else -alpha
    return tuple(plus(*parts, factor) for parts in zip(jet_of(a), jet_of(b), strict=True))


@rule("remainder", "fmod")
def _remainder(func: Any, out: Tensor, x: Any, modulus: Any) -> Any:
    return jet_of(x) if jet_of(modulus)[0] is None else NotImplemented


@rule("mul", "mm", "bmm", "linalg_cross")
def _product(func: Any, out: Tensor, a: Any, b: Any, **options: Any) -> Any:
    """(ab)' = a'b + ab' and (ab)'' = a''b + ab'' + 2a'b'."""

    def times(x: Any, y: Any) -> Part:
        return None if x is None or y is None else func(x, y, **options)

    (a1, a2), (b1, b2) = jet_of(a), jet_of(b)
    second = plus(plus(times(a2, b), times(a, b2)), times(a1, b1), 2)
    return plus(times(a1, b), times(a, b1)), second


@rule("addmm")
def _affine(func: Any, out: Tensor, bias: Tensor, a: Tensor, b: Tensor, **scales: Any) -> Any:
    if scales:
        return NotImplemented
    (a1, a2), (b1, b2), (first, second) = jet_of(a), jet_of(b), jet_of(bias)

    def accumulate(total: Part, x: Part, y: Part, factor: int = 1) -> Part:
        if x is None or y is None:
            return total
        if total is None:
            return plus(None, torch.mm(x, y), factor)
        return torch.addmm(total, x, y, alpha=factor)

    first = accumulate(accumulate(first, a1, b), a, b1)
    return first, accumulate(accumulate(accumulate(second, a2, b), a, b2), a1, b1, 2)


@rule("div")
def _quotient(func: Any, out: Tensor, a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode:
        return _STILL
    (a1, a2), (b1, b2) = jet_of(a), jet_of(b)
    if b1 is None:
        return _each(lambda part: part / b, (a1, a2))
    first = plus(a1, out * b1, -1) / b
    second = plus(plus(a2, first * b1, -2), None if b2 is None else out * b2, -1)
    return first, second / b


@rule("where")
def _where(func: Any, out: Tensor, mask: Tensor, a: Any, b: Any) -> Any:
    return _selected(mask, jet_of(a), jet_of(b))


@rule("masked_fill")
def _masked_fill(func: Any, out: Tensor, x: Tensor, mask: Tensor, value: Any) -> Any:
    return _selected(mask, jet_of(value), jet_of(x))


def _selected(mask: Tensor, a: Jet, b: Jet = _STILL) -> Any:
    return tuple(
        None
        if x is None and y is None
        else torch.where(mask, 0.0 if x is None else x, 0.0 if y is None else y)
        for x, y in zip(a, b, strict=True)
    )


@rule("relu")
def _relu(func: Any, out: Tensor, x: Tensor) -> Any:
    return _each(lambda part: torch.ops.aten.threshold_backward(part, out, 0), jet_of(x))


@rule("linalg_vector_norm")
def _norm(
    func: Any,
    out: Tensor,
    x: Tensor,
    order: float = 2,
    dim: Any = None,
    keepdim: bool = False,
    **_: Any,
) -> Any:
    """Where the norm is 0, so are its derivatives."""
    if order != 2:
        return NotImplemented
    first, second = _each(lambda y: y.sum(dim, keepdim) / 2, _product(torch.mul, out, x, x))
    first = first / out
    return _selected(out != 0, (first, (second - first * first) / out))


def _solution(a: Jet, x: Tensor, b: Jet, solve: Callable[[Tensor], Tensor], left: bool) -> Jet:
    """From a x = b, or x a = b unless `left`."""

    def times(matrix: Part, y: Tensor) -> Part:
        return None if matrix is None else matrix @ y if left else y @ matrix

    def solved(side: Part) -> Part:
        return None if side is None else solve(side.expand(x.shape))

    first = solved(plus(b[0], times(a[0], x), -1))
    assert first is not None
    return first, solved(plus(plus(b[1], times(a[1], x), -1), times(a[0], first), -2))


@rule("_linalg_solve_ex")
def _solve(func: Any, out: Any, a: Tensor, b: Tensor, left: bool = True, **_: Any) -> Any:
    shape = out[0].shape
    x = out[0] if len(shape) >= a.ndim and b.ndim > 1 else out[0].unsqueeze(-1)
    side = jet_of(b) if x is out[0] else _each(lambda y: y.unsqueeze(-1), jet_of(b))
    found = _solution(jet_of(a), x, side, lambda y: func(a, y, left=left)[0], left)
    return _each(lambda y: y.reshape(shape), found)


@rule("linalg_inv_ex")
def _inverse(func: Any, out: Any, a: Tensor, **_: Any) -> Any:
    return _solution(jet_of(a), out[0], _STILL, lambda y: out[0] @ y, True)


@rule("linalg_solve_triangular")
def _solve_triangular(func: Any, out: Tensor, a: Tensor, b: Tensor, **options: Any) -> Any:
    skipped = int(options.get("unitriangular", False))
    read = _each(lambda y: y.triu(skipped) if options["upper"] else y.tril(-skipped), jet_of(a))
    left = options.get("left", True)
    return _solution(read, out, jet_of(b), lambda y: func(a, y, **options), left)


@rule("cholesky_solve")
def _cholesky_solve(func: Any, out: Tensor, b: Tensor, factor: Tensor, upper: bool = False) -> Any:
    parts = factor, *jet_of(factor)
    low, *moves = _each(lambda y: (y.mT if upper else y).tril(), parts)  # type: ignore[arg-type]
    set_jet(low, (moves[0], moves[1]))
    set_jet(high := low.mT, _each(lambda y: y.mT, jet_of(low)))
    matrix = _product(torch.matmul, out, low, high)
    return _solution(matrix, out, jet_of(b), lambda y: func(y, factor, upper), True)


@rule("linalg_cholesky_ex")
def _cholesky(func: Any, out: Any, a: Tensor, upper: bool = False, **_: Any) -> Any:
    """As in autograd, only the symmetric part of a move counts."""
    low = out[0].mT if upper else out[0]

    def factor_of(move: Tensor) -> Tensor:
        """The lower triangle m with m low' + low m' = move."""
        half = torch.linalg.solve_triangular(low, (move + move.mT) / 2, upper=False)
        inner = torch.linalg.solve_triangular(low, half.mT, upper=False)
        return torch.matmul(low, inner.tril() + inner.tril(-1)) / 2

    a1, a2 = jet_of(a)
    assert a1 is not None
    first = factor_of(a1)
    bend = plus(a2, first @ first.mT, -2)
    assert bend is not None
    return _each(lambda y: y.mT if upper else y, (first, factor_of(bend)))


@rule("tanh")
def _tanh(func: Any, out: Tensor, x: Tensor) -> Any:
    """The commonest activation gets its own rule, with half the passes over memory."""
    x1, x2 = jet_of(x)
    assert x1 is not None
    first = torch.ops.aten.tanh_backward(x1, out)
    if x2 is None:
        return first, -2 * out * first * x1
    return first, torch.addcmul(torch.ops.aten.tanh_backward(x2, out), out * first, x1, value=-2)


@rule(
    "abs", "acos", "asin", "asinh", "atan", "atan2", "atanh", "cos", "cosh", "erf", "exp", "expm1"
)
@rule("clamp", "clamp_max", "clamp_min", "hypot", "log", "log1p", "maximum", "minimum", "pow")
@rule("reciprocal", "rsqrt", "sigmoid", "sin", "sinh", "sqrt", "tan")
def _elementwise(func: Any, out: Tensor, *args: Any) -> Any:
    name = func.overloadpacket.__name__
    if name == "clamp" and (len(args) < 3 or args[1] is None or args[2] is None):
        name = "clamp_max" if args[1] is None else "clamp_min"
    elif name == "reciprocal":
        name, args = "div", (1, *args)
    operands = [x for x in args if x is not None]
    known = {
        f"{order} of {k}": part.to(out.dtype)
        for k, x in enumerate(operands)
        for order, part in enumerate((x, *jet_of(x)))
        if isinstance(part, Tensor)
    }
    numbers = tuple(None if isinstance(x, Tensor) else x for x in operands)
    nodes, (result, *jet) = _formulas(name, numbers, frozenset(known))
    values: dict[Node | None, Any] = {result: out, None: None}
    for x in (x for x in nodes if x not in values):
        given = [values[y] for y in x.args]
        if not given:
            values[x] = known[x.detail] if x.op == "load" else x.detail
        else:
            if not any(isinstance(y, Tensor) for y in given):
                given[0] = out.new_full((), given[0])
            values[x] = (_OPERATORS.get(x.op) or getattr(torch, x.op))(*given)
    return tuple(values[x] for x in jet)


@lru_cache(maxsize=1024)
def _formulas(
    name: str, numbers: tuple[float | None, ...], known: frozenset[str]
) -> tuple[list[Node], list[Node | None]]:
    """The nodes in their order, and those of the result and its jet. `known` names the loads."""

    def part(order: int, k: int) -> Any:
        return load(port, torch.float64) if (port := f"{order} of {k}") in known else None

    args = [part(0, k) if x is None else literal(x, torch.float64) for k, x in enumerate(numbers)]
    result = power(*args) if name == "pow" else apply(name, *args)
    jets = Jets({x: (part(1, k), part(2, k)) for k, x in enumerate(args)}, [result])
    roots = distinct([x for x in (result, jets.first[result], jets.second[result]) if x])
    found = [None if x.op == "literal" else x for x in roots]  # Such a derivative is 0.
    return ancestors(roots), [*found, None, None][:3]


_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "pow", "lt", "le", "eq")},
    **{"sum": operator.add, "div": operator.truediv, "and": operator.and_, "or": operator.or_},
}
"""Any other node is the function of torch that has its name."""
