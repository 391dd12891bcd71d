"""The coordinator inside the test's process, for tests that must reach between its steps."""

from coordinator.api.in_process import open_coordinator
from coordinator.backup.models import SaveRequest
from coordinator.config.settings import load


def loaded(settings):
    """Load settings from a mapping, as if they were flags."""
    return load({key: v if isinstance(v, bool) else str(v) for key, v in settings.items()}, {}).settings


def coordinator_with(settings, **options):
    """Return an async context manager for a coordinator with no schedule and no background jobs."""
    return open_coordinator(loaded(settings), **options)


async def save(coordinator, *, tick=None, **request):
    """Run a round to its end, and return its result."""
    started = await coordinator.rounds.start(SaveRequest(**request), tick=tick)
    return await coordinator.rounds.get(started.id, wait=None)
