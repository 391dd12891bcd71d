"""Waits for a condition on this host or on the others, and tells the operator what for."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from datetime import timedelta

from coordinator.core.durations import format_duration
from coordinator.core.errors import TransientError
from coordinator.recover.procedure import WaitingError

HOST_SECONDS = 600.0  # A new host may have to pull the control plane's images first.
_REMINDER_SECONDS = 60
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0


class PollingWaits:
    """The `Waits` of `procedure.py`. Each wait for other hosts may last for `others`."""

    def __init__(self, others: timedelta, say: Callable[[str], None]) -> None:
        self._others, self._say = others, say

    async def for_host(self, what: str, ready: Callable[[], Awaitable[bool]], remedy: str) -> None:
        """Wait for something on this host. Raises `TransientError` with the remedy if it takes too long."""
        if not await self._poll(what, ready, HOST_SECONDS, ""):
            waited = format_duration(timedelta(seconds=HOST_SECONDS))
            raise TransientError(f"waited {waited} for {what}", remedy)

    async def for_others(self, what: str, ready: Callable[[], Awaitable[bool]], remedy: str) -> None:
        """Wait for other hosts. The remedy is shown at once. Raises `WaitingError` when --wait has passed."""
        if not await self._poll(what, ready, self._others.total_seconds(), remedy):
            raise WaitingError(f"this host waits for {what}", remedy)

    async def _poll(
        self, what: str, ready: Callable[[], Awaitable[bool]], seconds: float, remedy: str
    ) -> bool:
        began, reminders = time.monotonic(), 0
        while not await ready():
            waited = time.monotonic() - began
            if waited >= seconds:
                return False
            if not reminders:
                self._say(f"Waiting for {what}; {remedy}" if remedy else f"Waiting for {what}.")
                reminders = 1
            elif waited >= reminders * _REMINDER_SECONDS:
                self._say(f"Still waiting for {what}, after {waited:.0f} s.")
                reminders += 1
            await asyncio.sleep(min(max(waited / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE))
        return True
