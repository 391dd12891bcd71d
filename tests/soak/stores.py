"""Watching the stores with none of the product's code.

A copy that appears must be whole (promise 3), and one that vanishes needs a reason (promise 7).
"""

import contextlib
import hashlib
import io
import json
import queue
import subprocess
import threading
import time
import zipfile
from dataclasses import replace

from botocore.exceptions import ClientError

from coordinator.rig import binaries
from tests.soak.displacement import Seen, is_displaced, is_tick
from tests.soak.names import SCHEDULED, node_in, prefix_in, snapshot_in, time_in
from tests.soak.world import FOREIGN, NODES, WRONG

_RESTORE_BACKLOG = 1000  # Files. A slow machine restores them once the instances have stopped.
_NAME_SLACK = 30  # Seconds by which the time in a name may differ from that of its data.


def unzipped(name, content):
    if not name.endswith(".zip"):
        return content
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return archive.read(archive.namelist()[0])


def _stored_name(place, name):
    return f"{name}.age" if place == "s3" and name not in FOREIGN else name


class StoreWatcher:
    """Polls the S3 folder and each node's directory, reads each new copy, and judges each removal."""

    def __init__(self, world, checker, scratch):
        self.present = {place: {} for place in ("s3", *NODES)}
        self.to_restore = queue.Queue(_RESTORE_BACKLOG)  # (name, Seen, file), once for equal bytes.
        self._rig, self._checker, self._scratch = world.rig, checker, scratch
        self._key_file, self._tick_seconds = world.key_file, world.setup.tick_seconds
        self._seen = {}  # By (place, name), also after it has gone.
        self._looked = {}  # When a copy was last there.
        self._gone = {}  # When a copy was found to be gone.
        self._hashes = set()
        self._lock, self._last_look = threading.Lock(), 0

    def names(self):
        return sorted({name for copies in self.present.values() for name in copies})

    def has_seen(self, place, name):
        return (place, name) in self._seen or (place, name) in self._checker.reported

    def seen(self, place, name):
        return self._seen.get((place, name))

    def ever_seen(self, place, since=0):
        """Our copies by name, but for those that were known to be gone before that time."""
        return {
            name: seen
            for (other, name), seen in list(self._seen.items())
            if other == place and name not in FOREIGN and self._gone.get((place, name), since) >= since
        }

    def ticks_saved(self, place, node, since):
        """How many of the schedule's rounds since then have brought a copy with quorum from that node."""
        return len(
            {
                seen.round
                for name, seen in self.ever_seen(place).items()
                if node_in(name) == node and time_in(name) >= since
                if seen.quorum and is_tick(seen.round, self._tick_seconds)
            }
        )

    def newest_good(self, place, prefix=""):
        """The name of the newest good copy of the present era, or None."""
        good = [n for n, seen in self.present[place].items() if seen.good and seen.era == self._checker.era]
        return max((name for name in good if name.startswith(prefix)), key=time_in, default=None)

    def was_removed(self, place, name):
        return (place, name) in self._gone

    def location(self, place, name):
        rig = self._rig
        if place == "s3":
            return f"s3://{rig.bucket}/{rig.folder}/{_stored_name(place, name)}"
        return f"file://{rig.snapshot_dir(place) / name}"

    def sizes(self):
        """By location, as they are now."""
        return {
            self.location(place, name): size
            for place in self.present
            for name, (_, size) in self._list(place).items()
        }

    def watch(self, stop):
        while not stop.wait(0.5):
            self.look()

    def look(self):
        """Brings `present` up to date. Callers that wait at the same time share one look."""
        called = time.monotonic()
        with self._lock:
            if self._last_look < called:
                self._last_look = time.monotonic()
                for place in self.present:
                    self._look_at(place)

    def _look_at(self, place):
        checker, began = self._checker, time.time()
        held = {name for other, name in list(checker.held) if other == place}
        expected = {name for other, name in list(checker.reported) if other == place}
        known, whole = dict(self.present[place]), False
        while not whole:  # A copy that went before it was read may be why an older one went.
            listed = self._list(place)
            for name, (identity, size) in listed.items():
                if seen := known.get(name) or self._examine(place, name, identity, size):
                    checker.require(seen.identity == identity, 3, f"{name} on {place} was overwritten")
                    known[name] = self._seen[place, name] = seen
                    self._looked[place, name] = began
                    self._gone.pop((place, name), None)
            whole = listed.keys() <= known.keys()
        self.present[place] = {name: known[name] for name in listed}
        for name in held - listed.keys() - checker.released:
            checker.require(False, 7, f"{name} is gone from {place}, although a hold on it was confirmed")
        for name in (expected | known.keys()) - listed.keys():
            if (place, name) not in self._gone:
                self._gone[place, name] = time.time()
                self._judge_loss(place, name)

    def _judge_loss(self, place, name):
        checker = self._checker
        checker.count("removals judged")
        if name in checker.to_delete:
            return
        if (place, name) not in self._seen:
            finding = f"{name} was reported saved on {place}, and was never there"
            checker.require(self._is_due(place, name), 5, finding)
        else:
            left = ", ".join(
                _describe(*c) for c in sorted(self.present[place].items()) if c[0] not in FOREIGN
            )
            finding = f"{_describe(name, self._seen[place, name])} was removed from {place}, leaving {left}"
            checker.require(self._is_due(place, name), 7, finding)

    def _is_due(self, place, name):
        """Whether retention, or a prune that was asked for, may remove it."""
        checker, era = self._checker, self._checker.era_at(time_in(name))
        last_seen = self._looked.get((place, name), time_in(name))
        asked = {prune.target: prune for prune in list(checker.prunes) if prune.end >= last_seen}
        if name in FOREIGN:
            return False
        if "former" in asked and era < checker.era_at(asked["former"].start):
            checker.count("copies of former histories removed on request")
            return True
        if prefix_in(name) not in (SCHEDULED, *asked):
            return False
        # One that went before it could be read gets the benefit of the doubt.
        own = self._seen.get((place, name)) or self._seen.get((node_in(name), name))
        own = own or Seen(era=era, is_base=prefix_in(name) == SCHEDULED)
        # What was deleted on request may have counted a moment before.
        deleted = {n: seen for n in list(checker.to_delete) if (seen := self._seen.get((place, n)))}
        others = {n: self._as_counted(place, n, seen) for n, seen in (deleted | self.present[place]).items()}
        return is_displaced(name, own, others, self._tick_seconds)

    def _as_counted(self, place, name, seen):
        """A corrupt copy from before the disagreement was found may stay unmarked, and then counts."""
        if not seen.corrupt:
            return seen
        early = any(e.start - _NAME_SLACK <= time_in(name) <= e.end for e in list(self._checker.unnoticed))
        if early and not self._read(place, f"coordinator.suspect.{name}", sidecar=True):
            return replace(seen, corrupt=False)
        return seen

    def _examine(self, place, name, identity, size):
        """None if it has just been removed."""
        if name in FOREIGN:
            return Seen(identity, size, quorum=False)
        checker, stored = self._checker, _stored_name(place, name)
        sidecar, content = self._read(place, stored, sidecar=True), self._read(place, stored)
        if content is None:
            return None
        if not checker.require(sidecar, 3, f"{name} is on {place} without its sidecar"):
            return Seen(identity, size, quorum=False)
        sidecar = json.loads(sidecar)
        fits = sidecar["coordinator.sha256"] == hashlib.sha256(content).hexdigest()
        checker.require(fits, 3, f"{name} on {place} does not match its sidecar's hash")
        try:
            content = self._decrypted(content) if place == "s3" else content
            corrupt = self.may_be_corrupt(name) and WRONG in unzipped(name, content)
        except (subprocess.CalledProcessError, zipfile.BadZipFile) as error:
            checker.require(False, 9, f"{name} on {place} does not open with age and unzip: {error}")
            return Seen(identity, size, quorum=False)
        seen = Seen(
            identity,
            size,
            round=sidecar["coordinator.round"],
            quorum=sidecar["coordinator.quorum"] == "true",
            digest=hashlib.sha256(content).hexdigest(),
            era=checker.era_at(time_in(name)),
            corrupt=corrupt,
            is_base=sidecar["coordinator.trigger"] == "journal",
        )
        checker.count("copies read")
        checker.count("copies read that the journal took as bases", seen.is_base)
        checker.count("copies read that a corrupt member gave", corrupt)
        if (seen.digest, seen.round) not in self._hashes:
            self._hashes.add((seen.digest, seen.round))
            # Waiting for room would leave the stores unwatched, and what happened meanwhile misjudged.
            if checker.require(not self.to_restore.full(), "soak", "restores fell too far behind"):
                (file := self._scratch / f"{place}-{name}").write_bytes(content)
                self.to_restore.put_nowait((name, seen, file))
        return seen

    def may_be_corrupt(self, name):
        """Whether its member was corrupt at about that time. Only such copies are searched."""
        faults = self._checker.faults_between(time_in(name) - _NAME_SLACK, time_in(name) + _NAME_SLACK)
        return any(f.kind == "member corrupt" and f.target == f"member {node_in(name)}" for f in faults)

    def _decrypted(self, content):
        command = [binaries.find("age"), "--decrypt", "--identity", self._key_file]
        return subprocess.run(command, input=content, capture_output=True, check=True, timeout=120).stdout

    def _list(self, place):
        rig, found = self._rig, {}
        if place == "s3":
            page = rig.minio.client.list_objects_v2(Bucket=rig.bucket, Prefix=f"{rig.folder}/", Delimiter="/")
            assert not page["IsTruncated"], "retention has let the bucket grow"
            for entry in page.get("Contents", []):
                name = snapshot_in(entry["Key"])
                assert entry["Key"].endswith(_stored_name(place, name)), f"{name} is in S3 unencrypted"
                found[name] = (entry["ETag"], entry["Size"])
            return found
        for path in rig.snapshot_dir(place).glob("*"):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                found[path.name] = ((status.st_ino, status.st_mtime_ns), status.st_size)
        return found

    def _read(self, place, name, *, sidecar=False):
        rig = self._rig
        try:
            if place == "s3":
                return rig.minio.read(rig.bucket, f"{rig.folder}/{'.metadata/' if sidecar else ''}{name}")
            directory = rig.snapshot_dir(place)
            return ((directory.parent / ".metadata" if sidecar else directory) / name).read_bytes()
        except FileNotFoundError:
            return None
        except ClientError as error:
            if error.response["Error"]["Code"] != "NoSuchKey":
                raise
            return None


def _describe(name, seen):
    marks = {
        f"era {seen.era}": seen.era,
        "no quorum": not seen.quorum,
        "corrupt": seen.corrupt,
        "base": seen.is_base,
    }
    said = ", ".join(mark for mark, applies in marks.items() if applies)
    return f"{name} ({said})" if said else name
