"""Checks that a copy's name, sidecar and content belong together. No I/O.

A checksum cannot show this: a copy and its sidecar that were both copied over another name still match. Each
`*_mismatch` function returns what is wrong as a clause, or an empty string.
"""

import re
from datetime import UTC, datetime

from coordinator.core import names
from coordinator.core.times import format_time
from coordinator.datastores.bbolt.summary import Summary
from coordinator.repository.copies import Copy
from coordinator.repository.sidecars import SIZE_KEY, Origin

_CLOCK_STEP_SECONDS = 15 * 60
# A name is claimed after up to 64 other saves of the member, or after an upload that found it taken.
_SLOWEST_BYTES_PER_SECOND = 64 << 10
_USUAL_DELAY_SECONDS = 5
_TIME_IN_ROUND = re.compile(r"(?:[a-z]+-)?([0-9]{10})(?:-|$)")
_LAST_SECOND = 10**11


def name_mismatch(copy: Copy) -> str:
    """Describe how the prefix and node in a copy's name differ from its sidecar's, or return ""."""
    origin = copy.origin
    if origin and origin.prefix and names.without_time(copy.name) != f"{origin.prefix}-{origin.node}":
        return f"its sidecar is that of a snapshot named {origin.prefix}-{origin.node}-<time>"
    return ""


def time_mismatch(copy: Copy) -> str:
    """Describe how the time in a copy's name is too far from its sidecar's time, or return "".

    The tolerance allows for a clock step, and for a save that waited behind others. Uploading a copy later
    does not matter, since that keeps the time in the name or adds only a few seconds.
    """
    origin = copy.origin
    if not (origin and 0 < (read := origin.read_began // 1000) < _LAST_SECOND):
        return ""
    longest_wait = _CLOCK_STEP_SECONDS + origin.database_size // _SLOWEST_BYTES_PER_SECOND
    if -_CLOCK_STEP_SECONDS <= copy.created.timestamp() - read <= longest_wait:
        return ""
    taken = format_time(datetime.fromtimestamp(read, UTC))
    return f"its name says {format_time(copy.created)}, and its sidecar says that it was taken at {taken}"


def size_mismatch(copy: Copy) -> str:
    """Describe how a copy's size differs from the size that its sidecar states, if any, or return ""."""
    stated = copy.metadata.get(SIZE_KEY)
    return f"it has {copy.size} bytes, and its sidecar says {stated}" if stated and copy.wrong_size else ""


def likelier_names(copy: Copy) -> list[str]:
    """Return the names that fit the sidecar's time better than the copy's own name.

    If one of them holds the same bytes, that is the original, and this copy is a duplicate under a wrong
    name.
    """
    began = _began(copy.origin) if copy.origin else 0
    own = int(copy.created.timestamp())
    if not 0 < began < _LAST_SECOND - _USUAL_DELAY_SECONDS:
        return []
    seconds = range(began, began + _USUAL_DELAY_SECONDS)
    likelier = (names.with_time(copy.name, second) for second in seconds if not began <= own <= second)
    return list(filter(names.is_snapshot_name, likelier))


def content_mismatch(copy: Copy, summary: Summary) -> str:
    """Describe how the database's revision or cluster UID contradicts the copy's sidecar, or return "".

    `summary` is what was read from the database file.
    """
    if (origin := copy.origin) is None:
        return ""
    if summary.revision < origin.revision_at_least:
        return (
            f"it holds revision {summary.revision}, and its sidecar says at least {origin.revision_at_least}"
        )
    # Sidecars without the time of the read have the UID of whichever API server kubeconfig named.
    return uid_mismatch(copy, summary) if origin.read_began else ""


def uid_mismatch(copy: Copy, summary: Summary) -> str:
    """Describe how the kube-system UID in the database differs from the copy's metadata, or return ""."""
    if summary.cluster_uid and copy.stated_uid and summary.cluster_uid != copy.stated_uid:
        return f"it holds the cluster {summary.cluster_uid}, and is labelled as of {copy.stated_uid}"
    return ""


def _began(origin: Origin) -> int:
    """Return the Unix second in which the save began. Older sidecars have it only in the round's id."""
    in_round = _TIME_IN_ROUND.match(origin.round)
    return origin.read_began // 1000 or (int(in_round[1]) if in_round else 0)
