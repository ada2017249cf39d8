"""Compile a program with TorchInductor, which keeps its own cache on disk."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.notices import announced
from ..core.torch_private import inductor_compile

OPTIONS: dict[str, Any] = {
    "size_asserts": False,
    "alignment_asserts": False,
    # The patterns would put sums back into BLAS calls, which first copy what they add to.
    "pattern_matcher": False,
}


def compiled(run: Callable[..., Any], arguments: Sequence[Tensor]) -> Callable[..., Any]:
    def function(*inputs: Tensor) -> Any:
        # Outputs are copied, because one that is a view costs more to hand back than a copy does.
        outputs = run(*inputs)
        return [x if x is None else x.clone(memory_format=torch.contiguous_format) for x in outputs]

    with warnings.catch_warnings(), announced("compiling the step with TorchInductor"):
        warnings.simplefilter("ignore")
        return inductor_compile(function, arguments, OPTIONS)  # type: ignore[no-any-return]
