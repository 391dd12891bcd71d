"""A bucket in memory that pages as S3 does and counts its requests, and clusters that save to it."""

import bisect
import hashlib
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta

from coordinator.backends.backend import ListingPage, ObjectInfo, SmallObject
from coordinator.core.times import to_milliseconds
from coordinator.journal.segments import SEGMENT_PREFIX, Segment, Timeline
from coordinator.repository.kit_notes import KitNote
from coordinator.repository.kits import archive_name, sealed_note
from coordinator.repository.note_types import Drill, KeyProof, label_of, note_name
from coordinator.repository.sidecars import Origin, Setup, Stamp, encode_sidecar

NOW = datetime(2026, 3, 10, 12, 30, tzinfo=UTC)
HOUR = timedelta(hours=1)
HOURLY = Setup(schedule="TZ=UTC 0 * * * *", journal_interval="off", recovery_kit="off", scope="cluster")
PAGE = 1000


class SimulatedBucket:
    """Has the calls of `listing.Bucket`. `intercept` is awaited with the key or prefix of each request."""

    def __init__(self):
        self.objects, self.labels, self.requests, self.intercept = {}, {}, [], None
        self._keys = []

    def location(self, key):
        return f"s3://fleet/{key}"

    def now(self):
        return NOW

    async def page(self, prefix, *, after="", token=""):
        await self._request("list", prefix)
        if len(self._keys) != len(self.objects):
            self._keys = sorted(self.objects)
        start = token or prefix + after
        index = (bisect.bisect_right if token or after else bisect.bisect_left)(self._keys, start)
        objects, folders = {}, []
        while index < len(self._keys) and (key := self._keys[index]).startswith(prefix):
            if len(objects) + len(folders) == PAGE:
                return ListingPage(objects, folders, self._keys[index - 1])
            name, slash, _ = key[len(prefix) :].partition("/")
            if slash:
                folders.append(name)
                index = bisect.bisect_left(self._keys, f"{prefix}{name}0")
            else:
                objects[name] = self._facts(key)
                index += 1
        return ListingPage(objects, folders)

    async def stat(self, key):
        await self._request("stat", key)
        return ObjectInfo(*self._facts(key), self.labels.get(key, {})) if key in self.objects else None

    async def get(self, key, max_size):
        await self._request("get", key)
        return SmallObject(self._facts(key)[0], self.objects[key]) if key in self.objects else None

    def _facts(self, key):
        return hashlib.sha256(self.objects[key]).hexdigest()[:8], len(self.objects[key])

    async def _request(self, operation, key):
        self.requests.append((operation, key))
        if self.intercept:
            await self.intercept(key)


@dataclass
class SimulatedCluster:
    """Writes what a cluster's coordinator would. Its revision rises by one each second."""

    bucket: SimulatedBucket
    folder: str
    uid: str = "aaaaaaaa-1"
    etcd_id: str = "e1"
    nodes: tuple = ("n1", "n2", "n3")
    setup: Setup = HOURLY
    suffix: str = ""
    recipients: tuple = ()
    names: list = field(default_factory=list)

    def put(self, name, content):
        self.bucket.objects[f"{self.folder}/{name}" if self.folder else name] = content

    def note(self, label, note):
        self.put(f".metadata/{note_name(type(note), label)}", note.encode())

    def revision(self, time):
        return int((time - NOW).total_seconds()) + 1_003_000

    def save(self, time, prefix="etcd-snapshot", nodes=None, **changes):
        unix = int(time.timestamp())
        for node in nodes or self.nodes:
            name = f"{prefix}-{node}-{unix}{self.suffix}"
            origin = Origin(
                *(
                    prefix,
                    node,
                    f"{prefix}-{unix}",
                    "scheduled" if prefix == "etcd-snapshot" else "on-demand",
                ),
                *(self.uid, self.etcd_id, "3.5.21", self.revision(time)),
                members=self.nodes,
                kubernetes_version="v1.31.4",
                setup=self.setup,
            )
            stamp = Stamp(replace(origin, **changes), {}, self.recipients)
            self.put(f".metadata/{name}", encode_sidecar(stamp.metadata("0" * 64, 4)))
            self.put("coordinator-sqlite/.metadata/" * (".sqlite" in name) + name, b"data")
            self.names.append(name)
        return self

    def rounds(self, count, ago=0, every=HOUR):
        """Save `count` scheduled rounds, of which the last is `ago` hours before the latest tick."""
        for number in reversed(range(count)):
            self.save(NOW.replace(minute=0) - ago * HOUR - number * every)
        return self

    def drill(self, name, result="good"):
        self.note(label_of(name), Drill(result=result, depth="boot", time=NOW - HOUR / 4, detail="page 7"))

    def kit(self, *, proven=True, **facts):
        note = KitNote(node="n1", time=NOW - 99 * HOUR, cluster_uid=self.uid, recipients=["age1kit"], **facts)
        note = sealed_note(note, b"archive")
        self.put(f".metadata/{archive_name(note.label)}", b"archive")
        self.note(note.label, note)
        if proven:
            self.note("kit", KeyProof(recipient="age1kit"))

    def journal(self, since, until=NOW, seconds=5, without=None):
        """Write a segment for each interval, except the one that ends at the time `without`."""
        timeline = Timeline(to_milliseconds(since), self.etcd_id, self.uid[:8], "ab")
        step = timedelta(seconds=seconds)
        while (end := since + step) <= until:
            segment = Segment(
                timeline, *map(self.revision, (since, end)), *map(to_milliseconds, (since, end))
            )
            if end != without:
                self.put(f".metadata/{SEGMENT_PREFIX}{segment.label}", b"frames")
            since = end
