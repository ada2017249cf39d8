"""Sizes that no machine could finish, which are refused before anything is spent."""

MAX_BLOCKS = 100_000
MAX_BLOCK_BYTES = 256 * 2**30
# About what the smallest simulator and policy keep for the backward pass.
STEP_BYTES = 256
MAX_PASSES = 100_000
"""For settings whose every unit costs a pass over the whole batch."""


def too_many_blocks(setting: str, trajectories: int, block: int) -> str:
    """Why they are refused, or ""."""
    if (count := -(-trajectories // block)) <= MAX_BLOCKS:
        return ""
    return f"{setting}: make {count:,} blocks; the limit is {MAX_BLOCKS:,}. Raise `block`"


def too_many_steps(setting: str, steps: int, rows: int) -> str:
    """Why they are refused in a block of `rows`, or ""."""
    if (needed := rows * steps * STEP_BYTES) <= MAX_BLOCK_BYTES:
        return ""
    return (
        f"{setting}: one block needs at least {needed // 2**30:,} GiB of memory; the limit is "
        f"{MAX_BLOCK_BYTES // 2**30} GiB. Lower `{setting}` or `block`"
    )
