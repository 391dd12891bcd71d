"""Bugs to plant in an instance or a command: python -m tests.soak.bugs BUG serve ..."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace


def _stale_listing():
    """k3s's race: a record goes because an older listing lacks its copy."""
    from coordinator.catalog import reconciler
    from coordinator.catalog.queue import Drop

    differences, listings = reconciler.Reconciler._differences, {}

    def trusting(self, store, copies, records, gets_records):
        listed = listings.get(store, {copy.name for copy in copies})
        listings[store] = {copy.name for copy in copies}
        ours = [r for r in records if r.store == store and self._scope.owns(r) and not r.failed]
        lacking = [Drop(record) for record in ours if record.snapshot_name not in listed]
        return differences(self, store, copies, records, gets_records) + lacking

    reconciler.Reconciler._differences = trusting


def _reused_stream():
    """A save that follows another within a minute takes that one's bytes."""
    import time

    from coordinator.datastores.etcd.stream import CheckedStream

    begin, cache = CheckedStream.__init__, {}

    def cached(messages, minute):
        if minute not in cache:
            cache.clear()
            cache[minute] = list(messages)
        yield from cache[minute]

    CheckedStream.__init__ = lambda self, messages: begin(self, cached(messages, time.time() // 60))


def _eager_retention():
    """Retention keeps one round too few."""
    from coordinator.retention import policy as retention

    to_keep = retention.rounds_to_keep
    retention.rounds_to_keep = lambda rounds, policy, *rest: to_keep(
        rounds, replace(policy, rounds=policy.rounds - 1), *rest
    )


def _counted_bases():
    """The journal's bases are saved as scheduled rounds, and counted as such."""
    from coordinator.repository.sidecars import Origin

    to_metadata = Origin.to_metadata
    Origin.to_metadata = lambda self: to_metadata(
        replace(self, trigger="scheduled") if self.trigger == "journal" else self
    )
    Origin.is_journal_base = False


def _one_history():
    """Neither a wipe nor a restore begins a new history."""
    from coordinator.repository import histories

    split = histories.split

    def joined(*args):
        found = split(*args)
        for later in found[1:]:
            found[0].copies += later.copies
            found[0].is_live |= later.is_live
        return found[:1]

    histories.split = joined


def _hasty_verdict():
    """One bad read marks a copy as damaged, and retention removes damaged copies."""
    from coordinator.drills import verify
    from coordinator.retention import policy as retention

    verify_once, findings, plan = verify.verify_once, {}, retention.plan

    async def without_a_second_read(source, *args):
        if source.location not in findings:
            findings[source.location] = await verify_once(source, *args)
        return findings[source.location]

    async def confirm_nothing(*_):
        pass

    def removing_damaged(*args):
        planned = plan(*args)
        decisions = [replace(d, keep=False) if d.copy.damaged else d for d in planned.decisions]
        return replace(planned, decisions=decisions)

    verify.verify_once, verify.confirm_source = without_a_second_read, confirm_nothing
    retention.plan = removing_damaged


def _forgotten_upload():
    """A copy that missed S3 is struck off the list without being sent."""
    from coordinator.backup.uploader import Uploader

    async def skip(*_):
        pass

    Uploader.upload = skip


@dataclass(frozen=True)
class Bug:
    """A bug that the checker must catch."""

    plant: Callable
    promise: int  # The one that it breaks.
    script: str  # The one in scripts.py that brings it to light.


BUGS = {
    "stale-listing": Bug(_stale_listing, 1, "ticks"),
    "reused-stream": Bug(_reused_stream, 4, "ticks"),
    "forgotten-upload": Bug(_forgotten_upload, 6, "s3-outage"),
    "eager-retention": Bug(_eager_retention, 7, "ticks"),
    "counted-bases": Bug(_counted_bases, 7, "journal-turned-on"),
    "one-history": Bug(_one_history, 7, "wipe"),
    "hasty-verdict": Bug(_hasty_verdict, 7, "lying-read"),
}

if __name__ == "__main__":
    from coordinator.__main__ import run

    BUGS[sys.argv.pop(1)].plant()
    run()
