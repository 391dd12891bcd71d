"""What both stores need to know about the names of copies."""

from collections.abc import Iterable, Mapping
from datetime import datetime

from coordinator.core.errors import NameTakenError
from coordinator.core.names import NOTE_PREFIX, check_snapshot_name, time_in_name
from coordinator.repository.copies import Copy
from coordinator.repository.sidecars import Origin


def checked_time(name: str) -> datetime:
    created = time_in_name(check_snapshot_name(name))
    assert created
    return created


def may_be_stale(sidecar_name: str, before: datetime) -> bool:
    created = time_in_name(sidecar_name)
    return created is not None and created < before and not sidecar_name.startswith(NOTE_PREFIX)


def was_left_by(sidecar: Mapping[str, str], round_id: str) -> bool:
    """Whether a sidecar is ours and, if a round is given, that round's."""
    origin = Origin.from_metadata(sidecar)
    return origin is not None and round_id in ("", origin.round)


def name_taken(location: str) -> NameTakenError:
    return NameTakenError(
        f"cannot write {location}: another snapshot holds that name", "save under a new one"
    )


def oldest_first(copies: Iterable[Copy]) -> list[Copy]:
    return sorted(copies, key=lambda copy: (copy.created, copy.name))
