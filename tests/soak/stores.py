"""Watching the stores with none of the product's code: what appears must be whole (promise 3), and what
vanishes must have had a reason to (promise 7).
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


def _stored_name(shelf, name):
    return f"{name}.age" if shelf == "s3" and name not in FOREIGN else name


class Shelves:
    def __init__(self, world, history, scratch):
        self.present = {shelf: {} for shelf in ("s3", *NODES)}
        self.to_restore = queue.Queue(_RESTORE_BACKLOG)  # (name, Seen, file), once for equal bytes.
        self._rig, self._history, self._scratch = world.rig, history, scratch
        self._key_file, self._tick_seconds = world.key_file, world.setup.tick_seconds
        self._seen = {}  # By (shelf, name), also after it has gone.
        self._looked = {}  # When a copy was last there.
        self._gone = {}  # When a copy was found to be gone.
        self._hashes = set()
        self._lock, self._last_look = threading.Lock(), 0

    def names(self):
        return sorted({name for copies in self.present.values() for name in copies})

    def has_seen(self, shelf, name):
        return (shelf, name) in self._seen or (shelf, name) in self._history.reported

    def seen(self, shelf, name):
        return self._seen.get((shelf, name))

    def ever_seen(self, shelf, since=0):
        """Our copies by name, but for those that were known to be gone before that time."""
        return {
            name: seen
            for (place, name), seen in list(self._seen.items())
            if place == shelf and name not in FOREIGN and self._gone.get((shelf, name), since) >= since
        }

    def ticks_saved(self, shelf, node, since):
        """How many of the schedule's rounds since then have brought a copy with quorum from that node."""
        return len(
            {
                seen.round
                for name, seen in self.ever_seen(shelf).items()
                if node_in(name) == node and time_in(name) >= since
                if seen.quorum and is_tick(seen.round, self._tick_seconds)
            }
        )

    def newest_good(self, shelf, prefix=""):
        """The name of the newest good copy of the present era, or None."""
        good = [n for n, seen in self.present[shelf].items() if seen.good and seen.era == self._history.era]
        return max((name for name in good if name.startswith(prefix)), key=time_in, default=None)

    def was_removed(self, shelf, name):
        return (shelf, name) in self._gone

    def location(self, shelf, name):
        rig = self._rig
        if shelf == "s3":
            return f"s3://{rig.bucket}/{rig.folder}/{_stored_name(shelf, name)}"
        return f"file://{rig.snapshot_dir(shelf) / name}"

    def sizes(self):
        """By location, as they are now."""
        return {
            self.location(shelf, name): size
            for shelf in self.present
            for name, (_, size) in self._list(shelf).items()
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
                for shelf in self.present:
                    self._look_at(shelf)

    def _look_at(self, shelf):
        history, began = self._history, time.time()
        held = {name for place, name in list(history.held) if place == shelf}
        expected = {name for place, name in list(history.reported) if place == shelf}
        known, whole = dict(self.present[shelf]), False
        while not whole:  # A copy that went before it was read may be why an older one went.
            listed = self._list(shelf)
            for name, (identity, size) in listed.items():
                if seen := known.get(name) or self._examine(shelf, name, identity, size):
                    history.require(seen.identity == identity, 3, f"{name} on {shelf} was overwritten")
                    known[name] = self._seen[shelf, name] = seen
                    self._looked[shelf, name] = began
                    self._gone.pop((shelf, name), None)
            whole = listed.keys() <= known.keys()
        self.present[shelf] = {name: known[name] for name in listed}
        for name in held - listed.keys() - history.released:
            history.require(False, 7, f"{name} is gone from {shelf}, although a hold on it was confirmed")
        for name in (expected | known.keys()) - listed.keys():
            if (shelf, name) not in self._gone:
                self._gone[shelf, name] = time.time()
                self._judge_loss(shelf, name)

    def _judge_loss(self, shelf, name):
        history = self._history
        history.count("removals judged")
        if name in history.to_delete:
            return
        if (shelf, name) not in self._seen:
            finding = f"{name} was reported saved on {shelf}, and was never there"
            history.require(self._is_due(shelf, name), 5, finding)
        else:
            left = ", ".join(
                _describe(*c) for c in sorted(self.present[shelf].items()) if c[0] not in FOREIGN
            )
            finding = f"{_describe(name, self._seen[shelf, name])} was removed from {shelf}, leaving {left}"
            history.require(self._is_due(shelf, name), 7, finding)

    def _is_due(self, shelf, name):
        """Whether retention, or a prune that was asked for, may remove it."""
        history, era = self._history, self._history.era_at(time_in(name))
        last_seen = self._looked.get((shelf, name), time_in(name))
        asked = {prune.target: prune for prune in list(history.prunes) if prune.end >= last_seen}
        if name in FOREIGN:
            return False
        if "former" in asked and era < history.era_at(asked["former"].start):
            history.count("copies of former histories removed on request")
            return True
        if prefix_in(name) not in (SCHEDULED, *asked):
            return False
        # One that went before it could be read gets the benefit of the doubt.
        own = self._seen.get((shelf, name)) or self._seen.get((node_in(name), name))
        own = own or Seen(era=era, is_base=prefix_in(name) == SCHEDULED)
        # What was deleted on request may have counted a moment before.
        deleted = {n: seen for n in list(history.to_delete) if (seen := self._seen.get((shelf, n)))}
        others = {n: self._as_counted(shelf, n, seen) for n, seen in (deleted | self.present[shelf]).items()}
        return is_displaced(name, own, others, self._tick_seconds)

    def _as_counted(self, shelf, name, seen):
        """A corrupt copy from before the disagreement was found may stay unmarked, and then counts."""
        if not seen.corrupt:
            return seen
        early = any(e.start - _NAME_SLACK <= time_in(name) <= e.end for e in list(self._history.unnoticed))
        if early and not self._read(shelf, f"coordinator.suspect.{name}", sidecar=True):
            return replace(seen, corrupt=False)
        return seen

    def _examine(self, shelf, name, identity, size):
        """None if it has just been removed."""
        if name in FOREIGN:
            return Seen(identity, size, quorum=False)
        history, stored = self._history, _stored_name(shelf, name)
        sidecar, content = self._read(shelf, stored, sidecar=True), self._read(shelf, stored)
        if content is None:
            return None
        if not history.require(sidecar, 3, f"{name} is on {shelf} without its sidecar"):
            return Seen(identity, size, quorum=False)
        sidecar = json.loads(sidecar)
        fits = sidecar["coordinator.sha256"] == hashlib.sha256(content).hexdigest()
        history.require(fits, 3, f"{name} on {shelf} belies its sidecar's hash")
        try:
            content = self._decrypted(content) if shelf == "s3" else content
            corrupt = self.may_be_corrupt(name) and WRONG in unzipped(name, content)
        except (subprocess.CalledProcessError, zipfile.BadZipFile) as error:
            history.require(False, 9, f"{name} on {shelf} does not open with age and unzip: {error}")
            return Seen(identity, size, quorum=False)
        seen = Seen(
            identity,
            size,
            round=sidecar["coordinator.round"],
            quorum=sidecar["coordinator.quorum"] == "true",
            digest=hashlib.sha256(content).hexdigest(),
            era=history.era_at(time_in(name)),
            corrupt=corrupt,
            is_base=sidecar["coordinator.trigger"] == "journal",
        )
        history.count("copies read")
        history.count("copies read that the journal took as bases", seen.is_base)
        history.count("copies read that a corrupt member gave", corrupt)
        if (seen.digest, seen.round) not in self._hashes:
            self._hashes.add((seen.digest, seen.round))
            # Waiting for room would leave the stores unwatched, and what happened meanwhile misjudged.
            if history.require(not self.to_restore.full(), "soak", "restores fell too far behind"):
                (file := self._scratch / f"{shelf}-{name}").write_bytes(content)
                self.to_restore.put_nowait((name, seen, file))
        return seen

    def may_be_corrupt(self, name):
        """Whether its member was corrupt at about that time. Only such copies are searched."""
        faults = self._history.faults_between(time_in(name) - _NAME_SLACK, time_in(name) + _NAME_SLACK)
        return any(f.kind == "member corrupt" and f.target == f"member {node_in(name)}" for f in faults)

    def _decrypted(self, content):
        command = [binaries.find("age"), "--decrypt", "--identity", self._key_file]
        return subprocess.run(command, input=content, capture_output=True, check=True, timeout=120).stdout

    def _list(self, shelf):
        rig, found = self._rig, {}
        if shelf == "s3":
            page = rig.minio.client.list_objects_v2(Bucket=rig.bucket, Prefix=f"{rig.folder}/", Delimiter="/")
            assert not page["IsTruncated"], "retention has let the bucket grow"
            for entry in page.get("Contents", []):
                name = snapshot_in(entry["Key"])
                assert entry["Key"].endswith(_stored_name(shelf, name)), f"{name} is in S3 unencrypted"
                found[name] = (entry["ETag"], entry["Size"])
            return found
        for path in rig.snapshot_dir(shelf).glob("*"):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                found[path.name] = ((status.st_ino, status.st_mtime_ns), status.st_size)
        return found

    def _read(self, shelf, name, *, sidecar=False):
        rig = self._rig
        try:
            if shelf == "s3":
                return rig.minio.read(rig.bucket, f"{rig.folder}/{'.metadata/' if sidecar else ''}{name}")
            directory = rig.snapshot_dir(shelf)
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
