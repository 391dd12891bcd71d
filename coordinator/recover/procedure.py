"""What `recover apply` and `recover undo` need from each kind of cluster, and what they give it."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from coordinator.config.settings import Settings
from coordinator.core.errors import CoordinatorError
from coordinator.datastores.etcd.channels import Credentials
from coordinator.datastores.etcd.members import MemberProbe
from coordinator.host.kit import Kit
from coordinator.host.machine import Machine
from coordinator.recover.host_data import HostData
from coordinator.recover.plan import Plan, PlannedHost
from coordinator.recover.progress import Progress

ETCD_PORT = 2379


class WaitingError(CoordinatorError):
    """This host cannot go on until another has done its part. The remedy says what to run where."""


@dataclass(frozen=True)
class Step:
    """One part of a procedure. It may be interrupted at any point, and is then run again from its start."""

    name: str  # In the progress file, so it must not change between releases.
    text: str  # One sentence for the operator.
    run: Callable[[], Awaitable[None]]
    # For a step whose effect a reboot ends: a run that resumes repeats it, unless this later step has begun.
    until: str = ""


@dataclass(frozen=True)
class HostState:
    """What a host has before a recovery changes it. Empty values are not known."""

    database: Path | None  # etcd's member/snap/db. None on an empty host.
    disk: Path  # The restored data will lie on this directory's file system. It need not exist yet.
    etcd_version: str = ""  # Of the etcd that will run on the restored data.
    token_hash: str = ""  # Of the token that the server will use.
    etcd_access: Credentials | None = None
    problems: Sequence[CoordinatorError] = ()  # What else stands in the way, such as a missing program.
    warnings: Sequence[str] = ()
    etcd_port: int = ETCD_PORT  # At which the members serve clients.
    # The kit's paths that the steps will write. None means all on an empty host, and none on a running one.
    kit_paths: Sequence[str] | None = None
    is_empty: bool | None = None  # For a server without etcd, of which `database` does not tell it.
    moves: Sequence[Path] = ()  # What else the steps will move aside. None may be a mount point.
    data: HostData | None = None  # Of a database that is not etcd's, which the procedure has read itself.


class Data(Protocol):
    """Writes the plan's point, at the plan's start revision. A target that is there already is made anew."""

    async def to_file(self, target: Path) -> None:
        """Write a snapshot file."""

    async def to_directory(self, target: Path) -> None:
        """Write the etcd data directory of this host's member. It holds `member`."""


class Waits(Protocol):
    """Waits for conditions, and tells the operator what for."""

    async def for_host(self, what: str, ready: Callable[[], Awaitable[bool]], remedy: str) -> None:
        """Wait for something on this host. Raises `TransientError` with the remedy if it takes too long."""

    async def for_others(self, what: str, ready: Callable[[], Awaitable[bool]], remedy: str) -> None:
        """Wait for other hosts. The remedy is shown at once. Raises `WaitingError` when --wait has passed."""


@dataclass(frozen=True)
class Job:
    """One host's part in a recovery."""

    plan: Plan
    host: PlannedHost
    kit: Kit | None  # None if the plan has none for this host, and for `undo`, which reads no store.
    settings: Settings
    machine: Machine
    progress: Progress
    data: Data
    waits: Waits
    say: Callable[[str], None]
    command: str  # What to run on another host, such as "coordinator recover apply plan.json".
    # The host belongs to another cluster, which the operator has given up. Stop what runs, and then treat the
    # host as an empty one: its keys and settings come from the kit.
    replaces_cluster: bool = False


class Procedure(ABC):
    """The recovery of one host. Making one does no I/O."""

    def __init__(self, job: Job) -> None:
        self.job = job

    @classmethod
    @abstractmethod
    def describe(cls, plan: Plan, command: str) -> list[str]:
        """Return the whole procedure for `recover plan` to print: what to install, and what to run where."""

    @classmethod
    @abstractmethod
    def replacing_steps(cls, plan: Plan, lost: Sequence[PlannedHost]) -> list[str]:
        """Return the shell lines that replace lost members of a cluster that still has quorum."""

    @abstractmethod
    async def inspect(self) -> HostState:
        """Look at the host before the first step, and change nothing.

        What the steps must know of the host as it was goes into `job.progress.record.facts`. A run that
        resumes does not call this, and finds the facts there.
        """

    def may_join(self, member: MemberProbe) -> bool:
        """Whether this host's steps join the cluster of `member`, which has been recovered already.

        If not, `apply` refuses, since they would start a second cluster beside it. By default, the plan's
        first host starts a cluster, and the others join any.
        """
        return self.job.host != self.job.plan.hosts[0]

    @abstractmethod
    def apply_steps(self) -> list[Step]:
        """Return the steps of `apply`. The data is written before anything is stopped."""

    @abstractmethod
    def undo_steps(self) -> list[Step]:
        """Return the steps of `undo`, which may follow an `apply` that stopped at any point."""

    @abstractmethod
    async def next_steps(self) -> list[str]:
        """After the last step of `apply` or `undo`, return what to run next, and where."""
