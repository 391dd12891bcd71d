"""Describes the settings for a new copy's sidecar, so that the bucket shows what to expect of the cluster."""

import re

from coordinator.config.settings import Settings
from coordinator.core.cron import Schedule
from coordinator.core.durations import format_duration
from coordinator.repository.sidecars import Setup

OFF = "off"


def setup_of(settings: Settings, *, serving: bool) -> Setup:
    """Return what a save notes of its settings. Those of a single command say nothing of the service's."""
    if not serving:
        return Setup(cluster_name=settings.cluster_name)
    journal = OFF
    if settings.journal:  # All stores get the same keys, so they promise a journal only if all get that too.
        everywhere = all(store.journal for store in settings.repositories)
        journal = format_duration(settings.journal_interval) if everywhere else ""
    return Setup(
        cluster_name=settings.cluster_name,
        schedule=_with_zone(settings.schedule) if settings.schedule else OFF,
        journal_interval=journal,
        recovery_kit="on" if settings.recovery_kit_to else OFF,
        scope=settings.scope,
    )


def _with_zone(schedule: Schedule) -> str:
    return f"TZ={schedule.zone_name} " + re.sub(r"^(CRON_)?TZ=\S*\s*", "", schedule.text)
