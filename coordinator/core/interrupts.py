"""Ending running work early in a way that lets it report, which cancellation does not."""

import asyncio
import contextlib
from collections.abc import AsyncIterator


class AbandonedError(Exception):
    def __init__(self) -> None:
        super().__init__("abandoned because the coordinator was told to stop; run it again")


class Interrupter:
    def __init__(self) -> None:
        self._fired = False
        self._scopes: set[asyncio.Timeout] = set()

    def fire(self) -> None:
        """Every scope, present or future, raises `AbandonedError` at its next await."""
        if not self._fired:
            self._fired = True
            for scope in self._scopes:
                scope.reschedule(0)

    @contextlib.asynccontextmanager
    async def scope(self) -> AsyncIterator[None]:
        timeout = asyncio.timeout(0 if self._fired else None)
        try:
            async with timeout:
                self._scopes.add(timeout)
                yield
        except TimeoutError:
            if timeout.expired():
                raise AbandonedError from None
            raise
        finally:
            self._scopes.discard(timeout)
