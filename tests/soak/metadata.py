"""Watching the journal's segments in S3, and the results that verify and drills leave there."""

import json
import re

from botocore.exceptions import ClientError

_SEGMENT = re.compile(r"\.journal\.v1\.(?P<timeline>[^.]+)\.(?P<after>\d+)-(?P<last>\d+)\.")
MERGED = "merged segments of the journal seen"


class Metadata:
    """Counts merged journal segments, and requires that no drill calls a copy damaged."""

    def __init__(self, rig, checker):
        self._rig, self._checker = rig, checker
        self._segments = {}  # (timeline, after, last) by key, as of the last look.

    def watch(self, stop):
        while not stop.wait(3):
            self._count_merges()
            self.require_no_damage()

    def require_no_damage(self):
        """No fault changes stored bytes, so no copy deserves that verdict."""
        rig = self._rig
        for key in self._keys("drill"):
            try:
                note = json.loads(rig.minio.read(rig.bucket, key))
            except ClientError as error:
                if error.response["Error"]["Code"] != "NoSuchKey":
                    raise
                continue
            self._checker.require(note["result"] != "damaged", "verdict", f"{key} says: {note['detail']}")

    def _count_merges(self):
        """A new segment is a merged one if it covers several that were there before."""
        matches = {key: _SEGMENT.search(key) for key in self._keys("journal")}
        current = {key: (m["timeline"], int(m["after"]), int(m["last"])) for key, m in matches.items() if m}
        for key in current.keys() - self._segments.keys():
            timeline, after, last = current[key]
            parts = [s for s in self._segments.values() if s[0] == timeline and after <= s[1] < s[2] <= last]
            self._checker.count(MERGED, len(parts) > 1)
        self._segments = current

    def _keys(self, kind):
        rig = self._rig
        return rig.minio.keys(rig.bucket, f"{rig.folder}/.metadata/coordinator.{kind}.")
