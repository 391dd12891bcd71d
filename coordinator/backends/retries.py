"""Sends a failed request to a remote backend again, after a pause.

It wraps single requests rather than whole calls, so that one failed part does not restart an upload.
"""

import asyncio
import math
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from coordinator.backends.backend import T
from coordinator.backends.errors import ThrottledError, UploadConflictError
from coordinator.core.backoff import Backoff
from coordinator.core.disks import DiskHungError
from coordinator.core.errors import TransientError

ATTEMPTS = 3
_OUTAGE_SECONDS = 30


@dataclass
class RetryPolicy:
    """The limits on retries, and the state that all requests to one server share."""

    attempts: int = ATTEMPTS
    throttled_retries: int = 4  # These come on top of `attempts`, with pauses that double.
    first_pause: float = 0.2
    # Bounds Retry-After, for a caller whose own deadline is shorter than the client's.
    max_wait: float = math.inf
    # Throttling that outlasted its retries is an outage. Until this time, it counts as an ordinary failure.
    outage_until: float = 0.0


class Retries:
    """Counts the failed attempts of one request, and waits between them."""

    def __init__(self, policy: RetryPolicy, max_wait: float) -> None:
        """`max_wait` bounds the sum of the pauses that the server may ask for with Retry-After."""
        self._policy = policy
        self._wait_left = min(max_wait, policy.max_wait)
        self._failures = 0
        self._throttles = 0

    async def run(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Call `attempt` until it succeeds, fails for good, or has no retries left."""
        while True:
            try:
                return await attempt()
            except DiskHungError:  # The body cannot be read, and each further try would wait as long.
                raise
            except UploadConflictError:  # The server has dropped the upload, so the same request cannot work.
                raise
            except TransientError as error:
                await self.pause(error)

    async def pause(self, error: TransientError) -> None:
        """Wait before the next attempt, or raise `error` if there is to be none."""
        policy = self._policy
        if not isinstance(error, ThrottledError):
            seconds = self._after_failure(error)
        elif error.retry_after is not None:
            seconds = max(error.retry_after, Backoff(policy.first_pause, math.inf).pause(self._throttles))
            self._throttles += 1
            self._wait_left -= seconds
            if self._wait_left < 0:
                raise error
        elif time.monotonic() < policy.outage_until:
            seconds = self._after_failure(error)
        elif self._throttles < policy.throttled_retries:
            seconds = Backoff(policy.first_pause, math.inf, jitter=0.25).pause(self._throttles)
            self._throttles += 1
        else:
            policy.outage_until = time.monotonic() + _OUTAGE_SECONDS
            raise error
        await asyncio.sleep(seconds)

    def _after_failure(self, error: TransientError) -> float:
        self._failures += 1
        if self._failures >= self._policy.attempts:
            raise error
        return self._policy.first_pause * self._failures * random.uniform(0.75, 1.25)
