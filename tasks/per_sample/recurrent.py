"""torch's fused GRU and LSTM operations, spelled out in linear layers that `vmap` can run."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from ..spec.errors import UnsupportedError


def _gru_cell(
    x: Tensor, hidden: Tensor, w_input: Tensor, w_hidden: Tensor, *biases: Tensor | None
) -> Tensor:
    b_input, b_hidden = biases or (None, None)
    seen, kept = (
        linear(x, w_input, b_input).chunk(3, -1),
        linear(hidden, w_hidden, b_hidden).chunk(3, -1),
    )
    reset, update = (seen[0] + kept[0]).sigmoid(), (seen[1] + kept[1]).sigmoid()
    return (1 - update) * (seen[2] + reset * kept[2]).tanh() + update * hidden


def _lstm_cell(
    x: Tensor, state: Sequence[Tensor], w_input: Tensor, w_hidden: Tensor, *biases: Tensor | None
) -> tuple[Tensor, Tensor]:
    b_input, b_hidden = biases or (None, None)
    gates = linear(x, w_input, b_input) + linear(state[0], w_hidden, b_hidden)
    admit, forget, candidate, emit = gates.chunk(4, -1)
    cell = forget.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell


def _stacked(x: Tensor, first: Any, weights: Sequence[Tensor], *options: Any) -> tuple[Tensor, ...]:
    """The output sequence, and each part of the last state, [layer, batch, feature]."""
    has_biases, layers, dropout, training, bidirectional, batch_first = options
    each, is_gru = 4 if has_biases else 2, isinstance(first, Tensor)
    if bidirectional or (dropout and training) or len(weights) != each * layers:
        raise UnsupportedError("the recurrent layer is bidirectional, projected or has dropout")
    sequence, last = list(x.unbind(int(batch_first))), []
    for layer in range(layers):
        own = weights[each * layer : each * (layer + 1)]
        state: Any = (first[layer],) if is_gru else (first[0][layer], first[1][layer])
        for t, step in enumerate(sequence):
            state = (_gru_cell(step, state[0], *own),) if is_gru else _lstm_cell(step, state, *own)
            sequence[t] = state[0]
        last.append(state)
    return torch.stack(sequence, int(batch_first)), *map(torch.stack, zip(*last, strict=True))


SPELLED_OUT: dict[Any, Callable[..., Any]] = {
    torch.gru_cell: _gru_cell,
    torch.lstm_cell: _lstm_cell,
    torch.gru: _stacked,
    torch.lstm: _stacked,
}
