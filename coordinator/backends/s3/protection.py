"""Asks a bucket about its versioning, Object Lock and lifecycle rules, and what these credentials may delete.

Nothing is written. What the bucket refuses to tell, or does not implement, is reported as unknown.
"""

import secrets
from collections.abc import Awaitable, Callable, Iterable
from datetime import datetime, timedelta
from typing import Any

from coordinator.backends.errors import DeniedError
from coordinator.backends.protection import Lifecycle, Protection
from coordinator.backends.s3.errors import BadKeysError, NotConfiguredError
from coordinator.core.errors import NotFoundError, PermanentError
from coordinator.core.names import METADATA_DIRECTORY, NOTE_PREFIX, UNLISTED_DIRECTORY

Call = Callable[..., Awaitable[dict[str, Any]]]  # `Bucket.call`.
Rule = dict[str, Any]  # A lifecycle rule, as botocore parses it.


def lock_parameters(until: datetime | None) -> dict[str, Any]:
    """Return the request parameters that lock a new object until that time, or none for None.

    The mode is compliance, since a key with `s3:BypassGovernanceRetention`, as any administrator's key has,
    can lift a lock in governance mode.
    """
    return {"ObjectLockMode": "COMPLIANCE", "ObjectLockRetainUntilDate": until} if until else {}


async def read_protection(call: Call, prefix: str, now: datetime, got_version: bool | None) -> Protection:
    """Find out how the bucket protects the objects under `prefix`. Raises if it cannot be reached.

    `got_version` is whether the answer to the last write named a version, or None before any write.
    """
    versioning = await _configuration(call, "GetBucketVersioning")
    versioned = got_version if versioning is None else versioning.get("Status") == "Enabled"
    # MinIO can exclude a folder from a bucket's versioning. But a proxy may also have dropped the header.
    if got_version is False and (versioned or versioning is None):
        versioned = None
    lock = await _configuration(call, "GetObjectLockConfiguration")
    lifecycle = await _configuration(call, "GetBucketLifecycleConfiguration")
    lock_settings = (lock or {}).get("ObjectLockConfiguration", {})
    locked = None if lock is None else lock_settings.get("ObjectLockEnabled") == "Enabled"
    if versioned is False:  # Object Lock needs versioning.
        locked = False
    elif locked:
        versioned = True
    default = lock_settings.get("Rule", {}).get("DefaultRetention", {}) if locked else {}
    period = timedelta(days=default.get("Days") or 365 * (default.get("Years") or 0)) or None
    return Protection(
        versioned,
        locked,
        ("compliance" if default.get("Mode") == "COMPLIANCE" else "governance") if period else None,
        period,
        await _may_delete_versions(call, prefix) if versioned else None,
        None if lifecycle is None else parse_lifecycle(lifecycle.get("Rules", []), prefix, now),
    )


async def _configuration(call: Call, operation: str) -> dict[str, Any] | None:
    """Read one of the bucket's settings. The result is empty if it has none, and None if that is unknown."""
    try:
        return await call(operation)
    except NotConfiguredError:
        return {}
    except BadKeysError:
        raise
    except PermanentError:
        return None


async def _may_delete_versions(call: Call, prefix: str) -> bool | None:
    """Ask to delete a version of a key that was never written. S3 checks the permission first.

    The key is beside the copies, so that the same statements of a policy apply. A delete that names a version
    adds no delete marker.
    """
    try:
        await call("DeleteObject", Key=f"{prefix}{NOTE_PREFIX}check.{secrets.token_hex(8)}", VersionId="null")
    except NotFoundError:
        return True
    except DeniedError as error:  # A firewall's refusal says nothing of what the key may do elsewhere.
        return False if error.by_policy else None
    except PermanentError:
        return None
    return True


def parse_lifecycle(rules: Iterable[Rule], prefix: str, now: datetime) -> Lifecycle:
    """Return how soon a bucket's lifecycle rules can remove each kind of object under `prefix`.

    A rule for only some names or sizes counts. One for tagged objects does not, since ours have no tags.
    """
    active = [
        rule
        for rule in rules
        if rule.get("Status") == "Enabled"
        and not (_filter_of(rule).get("Tag") or _filter_of(rule).get("Tags"))
    ]

    def matching(start: str, *others: str) -> list[Rule]:
        """Return the rules for any key that has `start`, no further slash, and none of the `others` next."""
        found = []
        for rule in active:
            wanted = _filter_of(rule).get("Prefix") or ""
            rest = wanted.removeprefix(start)
            is_narrower = wanted.startswith(start) and "/" not in rest and not rest.startswith(others)
            if start.startswith(wanted) or is_narrower:
                found.append(rule)
        return found

    metadata = f"{prefix}{METADATA_DIRECTORY}/"
    copies = matching(prefix, METADATA_DIRECTORY) + matching(f"{prefix}{UNLISTED_DIRECTORY}/")
    noncurrent = filter(None, (rule.get("NoncurrentVersionExpiration") for rule in copies))
    return Lifecycle(
        _soonest_expiry(copies, now),
        # MinIO allows a number of versions with no days.
        min((timedelta(days=action.get("NoncurrentDays") or 0) for action in noncurrent), default=None),
        _soonest_expiry(matching(metadata, NOTE_PREFIX), now),
        _soonest_expiry(matching(f"{metadata}{NOTE_PREFIX}journal."), now),
    )


def _filter_of(rule: Rule) -> dict[str, Any]:
    scope = rule.get("Filter") or rule  # The older form has its prefix in the rule itself.
    return scope.get("And") or scope


def _soonest_expiry(rules: Iterable[Rule], now: datetime) -> timedelta | None:
    actions = [rule.get("Expiration", {}) for rule in rules]
    days = [action["Days"] for action in actions if action.get("Days")]
    days += [max((action["Date"] - now).days, 0) for action in actions if action.get("Date")]
    return timedelta(days=min(days)) if days else None
