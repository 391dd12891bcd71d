"""The coordinator inside the test's process, for tests that must reach between its steps."""

from coordinator.api.in_process import open_coordinator
from coordinator.backup.models import SaveRequest
from coordinator.config.settings import load


def coordinator_with(settings, **options):
    """Return an async context manager for a coordinator with no schedule and no background jobs."""
    flags = {name: value if isinstance(value, bool) else str(value) for name, value in settings.items()}
    return open_coordinator(load(flags, {}).settings, **options)


async def save(coordinator, *, tick=None, **request):
    """Run a round to its end, and return its result."""
    started = await coordinator.rounds.start(SaveRequest(**request), tick=tick)
    return await coordinator.rounds.get(started.id, wait=None)
