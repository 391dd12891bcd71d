import contextlib

import pytest

from tests.support.interleaving import install_definition
from tests.support.k3s_double import K3s
from tests.support.services import coordinator_with


@pytest.fixture
def k3s(rig):
    install_definition(rig)
    return K3s(rig)


@pytest.fixture
async def start(rig):
    """Opens coordinators inside the test, with `rig.settings`'s arguments."""
    async with contextlib.AsyncExitStack() as stack:
        yield lambda *args, **options: stack.enter_async_context(
            coordinator_with(rig.settings(*args, **options))
        )
