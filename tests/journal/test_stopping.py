"""The recorder ends when it is cancelled, also if its etcd fails at that moment."""

import asyncio
import contextlib
from types import SimpleNamespace

from coordinator.core.errors import TransientError
from coordinator.core.tasks import background
from coordinator.journal import recorder


async def test_a_failure_that_comes_with_the_cancellation_does_not_restart_the_recorder(monkeypatch):
    following, connections = asyncio.Event(), []

    async def probe():
        try:
            following.set()
            await asyncio.Event().wait()
        finally:
            raise TransientError("the connection was closed")

    async def follow(_, member):
        connections.append(member)
        if len(connections) > 1:
            raise AssertionError("it has connected again")
        async with background(probe()):  # A task group raises its task's error, and drops the cancellation.
            await asyncio.Event().wait()

    monkeypatch.setattr(recorder, "connect_to_member", contextlib.nullcontext)
    monkeypatch.setattr(recorder.Recorder, "_follow", follow)
    running = asyncio.create_task(
        recorder.Recorder(None, SimpleNamespace(name="s3"), None, 1, str, print).run()
    )
    await following.wait()

    running.cancel()
    await asyncio.wait([running])

    assert running.cancelled()
