"""The byte format of the journal, as `docs/journal.md` describes it. Everything here blocks.

A segment is a series of frames. Each frame is compressed and encrypted by itself, so merging segments needs
no key.
"""

import hashlib
import json
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from coordinator.core import deflate
from coordinator.core.age import decrypt_bytes, encrypt_bytes
from coordinator.core.errors import DamagedError, PermanentError, UsageError
from coordinator.datastores.revisions import Event, Revision
from coordinator.journal.segments import Segment, Timeline

FORMAT_VERSION = 1
UNKNOWN_DIGEST = bytes(16)  # In place of the digest of a revision that was compacted before we could see it.

_MAGIC = b"ETCDJRNL"
_ENCRYPTED = 1
# Magic, version, flags; after, last, since, until; the digests of revisions `after` and `last`; payload size.
_HEADER = struct.Struct("<8sHHQQQQ16s16sQ")
_CHECKSUM_BYTES = 32
_LEASES = struct.Struct("<I")  # The size of a JSON object: each lease's granted seconds, by its id.
_REVISION = struct.Struct("<QI")  # When the revision was seen, and its number of events.
_EVENT = struct.Struct("<?I")  # Whether the event is a deletion, and its size.


@dataclass(frozen=True)
class Frame:
    """One batch of consecutive revisions, encoded as it is stored."""

    span: Segment
    digest_before: bytes  # Of the events of revision `span.after`.
    digest_last: bytes  # Of the events of revision `span.last`.
    encrypted: bool
    raw: bytes  # As stored: header, payload and checksum.

    def open(self, keys: Sequence[Any]) -> tuple[list[Revision], dict[int, int]]:
        """Decrypt the frame with the age identities `keys`, and decode it.

        Returns its revisions, and the TTL in seconds that each of their leases was granted, by lease id.
        """
        payload = self.raw[_HEADER.size : -_CHECKSUM_BYTES]
        if (compressed := decrypt_bytes(payload, keys) if self.encrypted else payload) is None:
            raise UsageError("the journal is encrypted", "give its age key with --identity-file")
        try:
            return _decode(deflate.decompress(compressed), self.span)
        except (deflate.DeflateError, struct.error, ValueError):
            raise DamagedError(f"the journal cannot be decoded after revision {self.span.after}") from None


def digest_of(events: Sequence[Event]) -> bytes:
    """Hash the events of one revision.

    After a restore, etcd can use the same revision numbers for other changes. Comparing digests at one
    revision shows whether two sources belong to the same history.
    """
    return hashlib.blake2b(_encode_events(events), digest_size=16).digest()


def make_frame(
    span: Segment,
    digests: tuple[bytes, bytes],
    revisions: Sequence[Revision],
    leases: Mapping[int, int],
    recipients: Sequence[Any],
) -> Frame:
    """Encode revisions as a frame, encrypted if there are revisions and age `recipients`.

    `span` is the range that the frame covers. `digests` are the `digest_of` revision `span.after` and of
    revision `span.last`. `leases` has each lease's granted TTL in seconds, by lease id.
    """
    table = json.dumps(dict(leases)).encode()
    parts = [_LEASES.pack(len(table)), table]
    for revision in revisions:
        parts += (_REVISION.pack(revision.seen, len(revision.events)), _encode_events(revision.events))
    payload = deflate.compress(b"".join(parts), 1)
    if encrypted := bool(recipients and revisions):
        payload = encrypt_bytes(payload, list(recipients))
    bounds = (span.after, span.last, span.since, span.until)
    header = _HEADER.pack(_MAGIC, FORMAT_VERSION, encrypted * _ENCRYPTED, *bounds, *digests, len(payload))
    body = header + payload
    return Frame(span, *digests, encrypted, body + _checksum(span.stretch, body))


def frames_of(segment: Segment, content: bytes) -> list[Frame]:
    """Split a segment into frames. Raise `DamagedError` unless they fit their checksums and its name."""
    frames = list(_split(segment, content))
    reach = segment.after
    for frame in frames:
        reach = max(reach, frame.span.last) if frame.span.after <= reach else -1
    if not frames or reach != segment.last:
        raise _damaged(segment, "lacks some of its revisions")
    return frames


def _split(segment: Segment, content: bytes) -> Iterator[Frame]:
    start = 0
    while start < len(content):
        if start + _HEADER.size > len(content):
            raise _damaged(segment, "is cut short")
        magic, version, flags, *bounds, before, digest, size = _HEADER.unpack_from(content, start)
        end = start + _HEADER.size + size + _CHECKSUM_BYTES
        raw = content[start:end]
        if magic != _MAGIC or raw[-_CHECKSUM_BYTES:] != _checksum(segment.stretch, raw[:-_CHECKSUM_BYTES]):
            raise _damaged(segment, "does not match its checksum")
        if version != FORMAT_VERSION:
            remedy = "use a newer release of the coordinator"
            raise PermanentError(f"the journal has format {version}", remedy)
        yield Frame(Segment(segment.stretch, *bounds), before, digest, bool(flags & _ENCRYPTED), raw)
        start = end


def _encode_events(events: Sequence[Event]) -> bytes:
    return b"".join([_EVENT.pack(deleted, len(data)) + data for deleted, data in events])


def _decode(payload: bytes, span: Segment) -> tuple[list[Revision], dict[int, int]]:
    position = _LEASES.size + _LEASES.unpack_from(payload)[0]
    table = json.loads(payload[_LEASES.size : position])
    leases = {int(lease): int(seconds) for lease, seconds in table.items()}
    revisions = []
    for number in range(span.after + 1, span.last + 1):
        seen, count = _REVISION.unpack_from(payload, position)
        position += _REVISION.size
        events = []
        for _ in range(count):
            deleted, size = _EVENT.unpack_from(payload, position)
            position += _EVENT.size + size
            events.append((deleted, payload[position - size : position]))
        revisions.append(Revision(number, seen, events))
    if position != len(payload):
        raise ValueError
    return revisions, leases


def _checksum(timeline: Timeline, body: bytes) -> bytes:
    """Hash a frame together with its timeline, so that it cannot pass for part of another history."""
    digest = hashlib.sha256(str(timeline).encode())
    digest.update(body)
    return digest.digest()


def _damaged(segment: Segment, problem: str) -> DamagedError:
    return DamagedError(
        f"the journal's segment for revisions {segment.after + 1} to {segment.last} {problem}",
        f"points up to revision {segment.after}, and from the next snapshot on, are not affected",
    )
