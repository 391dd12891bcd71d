"""Short runs with no random faults. Each does only what it takes to bring one kind of bug to light."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tests.soak import incidents
from tests.soak.world import RETENTION, SMALL


@dataclass(frozen=True)
class Script:
    """A short run: the function that plays it, and the settings that it needs."""

    play: Callable
    settings: dict = field(default_factory=dict)
    tick_seconds: int = 4

    @property
    def setup(self):
        """A small database and quick ticks. No drills, since the round that passed one is kept longer."""
        settings = {"drill-schedule-cron": "off", **self.settings}
        return replace(SMALL, tick_seconds=self.tick_seconds, settings=settings)


def _ticks(soak):
    soak.quiet.wait_for_ticks(3 * RETENTION, time.time())


def _s3_outage(soak):
    world = soak.world
    soak.quiet.wait_for_ticks(1, 0)
    with soak.checker.fault("S3 answers 403", "s3"):
        world.s3.answer(403, "AccessDenied")
        soak.users.save(world.survivor)
        world.s3.clear()
    soak.quiet.wait_for_uploads(40)


def _journal_turned_on(soak):
    """As between two weekly ticks: the journal's first base is the only new round."""
    _fill_retention(soak, {"journal": True})
    soak.quiet.wait_for_journal()
    _apply_retention(soak)


def _wipe(soak):
    soak.quiet.wait_for_ticks(RETENTION, 0)
    incidents.wipe(soak)


def _lying_read(soak):
    _fill_retention(soak, {})
    incidents.lying_read(soak)
    _apply_retention(soak)


def _incidents(soak):
    soak.quiet.prove_key()
    for incident in incidents.INCIDENTS:
        if not soak.abort.is_set():
            incident(soak)
            soak.quiet.check()


def _fill_retention(soak, settings):
    """Waits for as many rounds as are kept, then restarts the instances with their schedule off."""
    soak.quiet.wait_for_ticks(RETENTION + 1, 0)
    instances = soak.world.instances.values()
    soak.quiet.stop_instances()
    for instance in instances:
        instance.settings |= {"etcd-snapshot-schedule-cron": "off", **settings}
        instance.start(wait=False)
    for instance in instances:
        instance.wait_ready()


def _apply_retention(soak):
    soak.users.prune(soak.world.instances[soak.world.survivor], "scheduled", {"scheduled": True})
    soak.stores.look()


SCRIPTS = {
    "ticks": Script(_ticks),
    "s3-outage": Script(_s3_outage),
    "journal-turned-on": Script(_journal_turned_on, {"journal": False}),
    "wipe": Script(_wipe),
    "lying-read": Script(_lying_read, {"journal": False}),
    "incidents": Script(_incidents, tick_seconds=8),
}
