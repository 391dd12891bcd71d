"""Errors from a group of tasks."""

import asyncio

import pytest

from coordinator.core.errors import TransientError
from coordinator.core.tasks import background


async def test_parts_that_fail_together_raise_one_error_that_callers_can_catch():
    async def fail(text):
        raise TransientError(text)

    with pytest.raises(TransientError, match="first") as raised:
        async with background(fail("first"), fail("second")):
            await asyncio.Event().wait()
    assert list(map(str, raised.value.__cause__.exceptions)) == ["second"]
