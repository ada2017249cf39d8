"""The fused kernels that torch's GRU and LSTM call on a GPU, and that have no CPU version."""

import torch
from torch.utils._python_dispatch import _disable_current_modes

_ATEN = torch.library.Library("aten", "IMPL")


def gru_cell(inputs, hidden, before, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        inputs, hidden = inputs + input_bias, hidden + hidden_bias
    reset, keep, _ = (inputs + hidden).sigmoid().chunk(3, 1)
    recalled = hidden.chunk(3, 1)[2]
    new = (inputs.chunk(3, 1)[2] + reset * recalled).tanh()
    return new + keep * (before - new), torch.cat([reset, keep, new, before, recalled], 1)


def gru_cell_backward(given, workspace, has_bias):
    reset, keep, new, before, recalled = workspace.chunk(5, 1)
    on_keep = given * (before - new) * (1 - keep) * keep
    on_new = given * (1 - keep) * (1 - new**2)
    on_reset = on_new * recalled * (1 - reset) * reset
    inputs, hidden = (torch.cat([on_reset, on_keep, x], 1) for x in (on_new, on_new * reset))
    biases = (inputs.sum(0), hidden.sum(0)) if has_bias else (None, None)
    return inputs, hidden, given * keep, *biases


def lstm_cell(inputs, hidden, before, input_bias=None, hidden_bias=None):
    gates = inputs + hidden if input_bias is None else inputs + hidden + input_bias + hidden_bias
    admit, keep, _, show = gates.sigmoid().chunk(4, 1)
    new = gates.chunk(4, 1)[2].tanh()
    cell = keep * before + admit * new
    return show * cell.tanh(), cell, torch.cat([admit, keep, new, show], 1)


def lstm_cell_backward_impl(on_hidden, on_cell, before, cell, workspace, has_bias):
    admit, keep, new, show = workspace.chunk(4, 1)
    on_hidden, on_cell = (torch.zeros_like(cell) if x is None else x for x in (on_hidden, on_cell))
    on_cell = on_cell + on_hidden * show * (1 - cell.tanh() ** 2)
    parts = [
        on_cell * new * (1 - admit) * admit,
        on_cell * before * (1 - keep) * keep,
        on_cell * admit * (1 - new**2),
        on_hidden * cell.tanh() * (1 - show) * show,
    ]
    gates = torch.cat(parts, 1)
    return gates, on_cell * keep, gates.sum(0) if has_bias else None


def register():
    for function in (gru_cell, gru_cell_backward, lstm_cell, lstm_cell_backward_impl):
        _ATEN.impl(f"_thnn_fused_{function.__name__}", _opaque(function), "CUDA")


def _opaque(function):
    """Nothing that watches torch's operations sees into a real kernel."""

    def kernel(*arguments):
        with torch.no_grad(), _disable_current_modes(), torch._C.DisableTorchFunction():
            return function(*arguments)

    return kernel
