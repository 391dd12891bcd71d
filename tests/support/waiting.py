"""Waiting on conditions. Both functions return the condition's first true result."""

import asyncio
import inspect
import time

from coordinator.rig.process import poll_pause, wait_until

__all__ = ["async_wait_until", "wait_until"]


async def async_wait_until(condition, what="a condition", timeout=30):
    """Lets the event loop run meanwhile. The condition may be plain or async."""
    began = time.monotonic()
    while True:
        result = condition()
        if inspect.isawaitable(result):
            result = await result
        if result:
            return result
        waited = time.monotonic() - began
        assert waited < timeout, f"waited {timeout:g} s for {what}"
        await asyncio.sleep(poll_pause(waited, 0.02))
