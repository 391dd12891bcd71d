"""Exponential backoff, for everything that is retried."""

import random
from dataclasses import dataclass


@dataclass(frozen=True)
class Backoff:
    """Pauses that double from `first` up to `longest`, in seconds.

    Each pause is lengthened at random by up to the fraction `jitter`, so that nodes do not retry together.
    """

    first: float
    longest: float
    jitter: float = 0.0

    def pause(self, earlier_failures: int) -> float:
        """Return the seconds to wait before the next retry.

        `earlier_failures` counts the consecutive failures before the one that just happened, so it is 0 for
        the first retry.
        """
        doubled = self.first * 2.0 ** min(earlier_failures, 64)
        return min(self.longest, doubled) * random.uniform(1, 1 + self.jitter)
