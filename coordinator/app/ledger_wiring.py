"""Connects the ledger to the parts whose work it records."""

import contextlib
from collections.abc import AsyncIterator

from coordinator.app.coordinator import Coordinator


@contextlib.asynccontextmanager
async def recording(coordinator: Coordinator, *, serving: bool) -> AsyncIterator[None]:
    yield
