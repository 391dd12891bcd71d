"""Decides whether a failed S3 request is sent again, and waits until then."""

import asyncio
import math
import random
import time

from coordinator.backends.s3.errors import ThrottledError
from coordinator.core.errors import TransientError

ATTEMPTS = 3
_BACKOFF = 0.2
_THROTTLED_PAUSES = (0.2, 0.4, 0.8, 1.6)
_OUTAGE_SECONDS = 30


class RetryPolicy:
    """What the requests to one bucket share."""

    def __init__(self) -> None:
        self.max_wait = math.inf  # For a caller whose own deadline is shorter than the client's.
        # Throttling that outlasted the pauses is an outage. Until this time, the pauses stay short.
        self.outage_until = 0.0


class Retries:
    """The failed attempts of one request."""

    def __init__(self, policy: RetryPolicy, max_wait: float) -> None:
        """`max_wait` bounds the sum of the pauses that the store may ask for with Retry-After."""
        self._policy = policy
        self._wait_left = min(max_wait, policy.max_wait)
        self._failures = 0
        self._throttles = 0

    async def pause(self, error: TransientError) -> None:
        """Wait before the next attempt, or raise `error` if there is to be none."""
        if not isinstance(error, ThrottledError):
            seconds = self._after_failure(error)
        elif error.retry_after is not None:
            seconds = max(error.retry_after, _BACKOFF * 2**self._throttles)
            self._throttles += 1
            self._wait_left -= seconds
            if self._wait_left < 0:
                raise error
        elif time.monotonic() < self._policy.outage_until:
            seconds = self._after_failure(error)
        elif self._throttles < len(_THROTTLED_PAUSES):
            seconds = _THROTTLED_PAUSES[self._throttles] * random.uniform(1, 1.25)
            self._throttles += 1
        else:
            self._policy.outage_until = time.monotonic() + _OUTAGE_SECONDS
            raise error
        await asyncio.sleep(seconds)

    def _after_failure(self, error: TransientError) -> float:
        self._failures += 1
        if self._failures >= ATTEMPTS:
            raise error
        return _BACKOFF * self._failures * random.uniform(0.75, 1.25)
