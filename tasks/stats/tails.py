"""Whether so few trajectories carry a variance that it has no upper bound."""

import numpy as np

from .covariance import Array

# A variance has no upper bound where its tail index times its relative scatter exceeds these. The
# tail of a product of Jacobians goes on further than its start suggests, and a score's does not.
WILD_PATHWISE, WILD_SCORE = 0.6, 1.1
# The limit of pathwise where its `unevenness` over n^¼ is above the range `UNEVEN`. Within that
# range wide starts may be the cause, and the interval only widens.
WILD_IF_UNEVEN, UNEVEN = 0.2, (0.5, 0.68)
# Its limit where it is `LOUD` times as noisy as score, which a gentle function's gradient never is.
WILD_IF_LOUD, LOUD = 0.12, 1.5


def wildness_of(heaviness: float, loudness: float, unevenness: float) -> float:
    """How near a variance that pathwise makes is to having no upper bound, as it has above 1.

    `heaviness` is its relative scatter times its tail index, and `loudness` its ratio to score's.
    `unevenness` is over n^¼.
    """
    if loudness > LOUD:
        return heaviness / WILD_IF_LOUD
    # An uneven batch that is just within its limit is far too low, so it counts as nearer still.
    near = heaviness / float(np.interp(unevenness, UNEVEN, [WILD_PATHWISE, WILD_IF_LOUD]))
    limit = WILD_IF_UNEVEN if unevenness > UNEVEN[1] else WILD_PATHWISE
    return max(min(near, 1.0), heaviness / limit)


def scaled_unevenness(unevenness: Array | float, count: Array | float) -> float:
    """Of one batch, or the mean of several. It is 0 without a pathwise gradient."""
    return float(np.mean(np.nan_to_num(unevenness) / count**0.25))
