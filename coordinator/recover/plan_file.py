"""Reads and writes the plan file. Blocking.

The file is the `Plan` as JSON, with one more key, `checksum`. It travels from host to host through editors
and clipboards, so the checksum covers its meaning and not its bytes.
"""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from coordinator.config.files import read_small_file
from coordinator.core.errors import UsageError, describe
from coordinator.recover.plan import PLAN_VERSION, Plan
from coordinator.restore.output_files import DraftFile, require_unused

_COPY_AGAIN = "copy it again from where 'coordinator recover plan' wrote it, or make a new plan"


def write_plan(plan: Plan, path: Path) -> None:
    """Write the plan to a new file. Raises `UsageError` if that name exists."""
    require_unused(path)
    document = plan.model_dump(mode="json")
    draft = DraftFile(path.parent, named=True)
    try:
        draft.write(json.dumps(document | {"checksum": _checksum(document)}, indent=2).encode() + b"\n")
        os.fchmod(draft.descriptor, 0o644)  # Whoever copies it to the other hosts need not be root.
        draft.publish(path)
    finally:
        draft.close()


def read_plan(path: Path) -> Plan:
    """Read and check a plan file. Raises `UsageError` for any file that is not an intact plan."""
    document = _read_document(path)
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise UsageError(f"{path} is not a recovery plan: it has no version", _COPY_AGAIN)
    if version > PLAN_VERSION:
        raise UsageError(
            f"{path} is a plan of version {version}, and this program reads version {PLAN_VERSION}",
            "use the same release of the coordinator on all hosts",
        )
    stated = document.pop("checksum", None)
    try:
        plan = Plan.model_validate(document)
    except ValidationError as invalid:
        first = invalid.errors()[0]
        where, message = ".".join(map(str, first["loc"]))[:80], first["msg"].removeprefix("Value error, ")
        problem = f"{where}: {message}" if where else message
        raise UsageError(f"{path} is not a valid recovery plan: {problem}", _COPY_AGAIN) from None
    if stated not in (None, _checksum(document)):
        raise UsageError(
            f"{path} was changed after it was written",
            f"{_COPY_AGAIN}; to keep an edit, remove the checksum and give all hosts the edited file",
        )
    return plan


def _read_document(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(read_small_file(path), object_pairs_hook=_without_repeats)
    except OSError as error:
        raise UsageError(
            f"cannot read the plan {path}: {describe(error)}",
            "name the file that 'coordinator recover plan' wrote, and copy it to each host",
        ) from None
    except json.JSONDecodeError as error:
        raise UsageError(
            f"{path} is not a recovery plan: its JSON breaks off or is wrong in line {error.lineno}",
            _COPY_AGAIN,
        ) from None
    except UsageError as error:
        raise UsageError(f"{path} is not a recovery plan: {error}", _COPY_AGAIN) from None
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise UsageError(f"{path} is not a recovery plan, which is a JSON object", _COPY_AGAIN)
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    document: dict[str, Any] = {}
    for key, value in pairs:
        if key in document:
            raise UsageError(f"it has the key {key[:40]!r} twice")
        document[key] = value
    return document


def _checksum(document: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()[:16]
