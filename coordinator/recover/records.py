"""The progress records of a host's recoveries: their format, their order, and the lock on them. Blocking."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from coordinator.core.errors import BusyError, CoordinatorError, DamagedError, PermanentError, describe
from coordinator.host.machine import Machine
from coordinator.recover.plan import Plan, PlannedHost

RECORDS = Path("/var/lib/etcd-snapshot-coordinator/recovery")
RECORD_VERSION = 1

Action = Literal["aside", "placed", "displaced", "made"]


class Change(BaseModel):
    """One change to the host's files. `path` is the live place, and `other` a place out of the way.

    - aside: what the host had went from `path` to `other`.
    - placed: what the recovery built went from `other` to `path`.
    - displaced: something that had appeared at `path` went to `other`, where it stays.
    - made: a directory was created.
    """

    action: Action
    path: str
    other: str = ""
    absent: bool = Field(False, description="Whether there was nothing to move aside.")
    done: bool = False
    undoing: bool = False
    undone: bool = False


class Record(BaseModel):
    """The progress file, version 1. It holds no secret."""

    version: int = RECORD_VERSION
    plan: Plan
    node: str
    attempt: int = Field(1, description="Counts the times that this plan was begun on this host.")
    phase: Literal["applying", "applied", "undoing", "undone"] = "applying"
    steps: list[str] = Field(default_factory=list, description="The steps of this phase that have ended.")
    current: str = Field("", description="The step of this phase that has begun last.")
    applied_steps: list[str] = Field(default_factory=list, description="In undo, the steps that apply began.")
    stopped: bool = Field(False, description="Whether apply has come to the steps that stop services.")
    empty: bool = Field(False, description="Whether the host had none of the cluster's data.")
    replaces_cluster: bool = False
    has_kit: bool = False
    etcd_port: int = 0
    changes: list[Change] = Field(default_factory=list)
    facts: dict[str, str] = Field(default_factory=dict, description="What was found, for later steps.")

    @property
    def host(self) -> PlannedHost:
        return next(host for host in self.plan.hosts if host.node == self.node)

    @property
    def is_put_back(self) -> bool:
        """Whether this is an undo that has no file left to move."""
        moves = (change for change in self.changes if change.action in ("aside", "placed"))
        return self.phase == "undoing" and all(change.undone for change in moves)

    @property
    def tag(self) -> str:
        """The end of the names of this recovery's hidden directories."""
        return self.plan.id if self.attempt == 1 else f"{self.plan.id}-{self.attempt}"


def read_records(machine: Machine) -> dict[Path, Record]:
    """Return the host's records by their files, oldest first."""
    files = sorted(machine.path(RECORDS).glob("[0-9][0-9][0-9][0-9]-*.json"))
    return {file: _read(file) for file in files}


def is_under_way() -> bool:
    """Whether a recovery or its undo has stopped this host's services, and has not ended. It never raises."""
    with contextlib.suppress(CoordinatorError, OSError):
        records = read_records(Machine()).values()
        return any(record.stopped and record.phase in ("applying", "undoing") for record in records)
    return False


def next_file(machine: Machine, earlier: dict[Path, Record], plan: Plan) -> Path:
    """Return the file for a new record, whose name sorts after those of the `earlier` ones."""
    number = max((int(file.name[:4]) for file in earlier), default=0) + 1
    return machine.path(RECORDS) / f"{number:04}-{plan.id}.json"


def _read(file: Path) -> Record:
    try:
        document = json.loads(file.read_bytes())
        if (version := document["version"]) > RECORD_VERSION:
            raise PermanentError(
                f"{file} is a progress record of version {version}, and this program reads version "
                f"{RECORD_VERSION}",
                "use the release of the coordinator that began that recovery",
            )
        record = Record.model_validate(document)
        if record.node in (host.node for host in record.plan.hosts):
            return record
    except OSError as error:
        raise PermanentError(f"cannot read {file}: {describe(error)}", "check its disk") from None
    except (ValueError, LookupError, TypeError, RecursionError):
        pass
    raise DamagedError(
        f"the progress record {file} is damaged, so that recovery can be neither resumed nor undone",
        "what it moved aside is in directories named .before-recovery-*, next to where it was; put back what "
        "you need, and then move the record away",
    )


@contextlib.contextmanager
def only_recovery(machine: Machine) -> Iterator[None]:
    """Keep other recoveries off the host during a block, or raise `BusyError` if one is running.

    The lock is on the root directory, so that a dry run or a refusal creates no file.
    """
    descriptor = os.open(machine.root, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BusyError(
                "another 'recover apply' or 'recover undo' is running on this host",
                "wait for it, or end it; 'lslocks' shows its process id",
            ) from None
        yield
    finally:
        os.close(descriptor)
