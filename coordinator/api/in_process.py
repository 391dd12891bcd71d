"""Opens a coordinator in this process. Commands, scripts and tests start here.

`app` does the wiring, but knows nothing of HTTP, so the client for the peers is plugged in here.
"""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager

from coordinator.api.peers import Peers
from coordinator.app.assembly import assemble
from coordinator.app.coordinator import Coordinator
from coordinator.config.settings import Settings
from coordinator.core.scheduler import SYSTEM_CLOCK, Clock
from coordinator.core.timeouts import TIMEOUTS, Timeouts
from coordinator.repository.repository import Repository


def open_coordinator(
    settings: Settings,
    *,
    serving: bool = False,
    make_state: bool = True,
    timeouts: Timeouts = TIMEOUTS,
    clock: Clock = SYSTEM_CLOCK,
    extra: Sequence[Repository] = (),
) -> AbstractAsyncContextManager[Coordinator]:
    """Open a coordinator for the length of an `async with` block.

    Bad settings raise `UsageError`. Servers that are down raise nothing, since they are not contacted yet.
    With `serving`, the rounds' results are kept in the state directory, and changed S3 settings are followed.
    Without `make_state`, the state directory is used only if it exists.
    The `extra` repositories are used beside those that the settings describe.
    """
    return assemble(settings, Peers(settings), serving, make_state, timeouts, clock, extra)
