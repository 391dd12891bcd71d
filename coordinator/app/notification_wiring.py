"""Connects the notifications to the status, the rounds and the drills."""

import contextlib
from collections.abc import AsyncIterator

from coordinator.app.coordinator import Coordinator


@contextlib.asynccontextmanager
async def notifying(coordinator: Coordinator, *, serving: bool) -> AsyncIterator[None]:
    yield
