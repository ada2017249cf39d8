"""The global random generators of a worker, which a user's code may draw from."""

import random
import sys
from functools import cache
from typing import Any

import numpy as np
import torch

from ....tasks.core.randomness import global_state


def seed_generators(seed: int) -> None:
    if torch.accelerator.is_available():
        torch.manual_seed(seed)
    else:  # The same, without a millisecond spent on devices that are not there.
        torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def generator_states() -> list[Any]:
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return [global_state(torch.device("cpu")), *(x.numpy().tobytes() for x in gpus)]


@cache
def keep_dask_off_the_generators() -> None:
    """Dask's threads sample messages with `random`, which would shift a running task's numbers."""
    own: Any = random.Random()
    own.Random = random.Random  # So that it can stand in for the module.
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("dask", "distributed"):
            for key in random.__all__:
                if vars(module).get(key) is getattr(random, key) and hasattr(own, key):
                    setattr(module, key, getattr(own, key))
            if vars(module).get("random") is random:
                vars(module)["random"] = own
