"""The ledger's stored format: what an entry holds, and how the objects that hold entries are named."""

import hashlib
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Annotated, NamedTuple, Self

from pydantic import AwareDatetime, BaseModel, BeforeValidator, Field

from coordinator.core.names import NOTE_PREFIX
from coordinator.repository.copies import Copy
from coordinator.repository.note_types import Drill

PREFIX = f"{NOTE_PREFIX}ledger."
VERSION = 1
KEPT_MONTHS = 14  # A full year can be reported on until a month after its end.

_LONGEST_TEXT = 500
_URL_SECRETS = re.compile(r"(https?://)(?:[^/\s]*@)?([^\s?#]*)(?:[?#]\S*)?", re.IGNORECASE)
_NAME = re.compile(re.escape(PREFIX) + r"(\d{4}-\d\d)\.([0-9a-f]{8})\.([0-9a-f]{8})\.jsonl\.gz")


def _clean(text: object) -> object:
    """Shorten a text, and drop the password and the query of each URL in it, since that may be presigned."""
    if not isinstance(text, str):
        return text
    if "://" in text:
        text = _URL_SECRETS.sub(r"\1\2", text)
    return text[:_LONGEST_TEXT].encode(errors="replace").decode()


Text = Annotated[str, BeforeValidator(_clean)]


class LedgerCopy(BaseModel):
    """A copy that an entry is about."""

    store: Text = ""
    name: Text = ""
    node: Text = ""
    problem: Text = Field("", description="Why it is no good backup: it failed, or is suspect or damaged.")


class Entry(BaseModel):
    """One thing that happened. `Ledger.add` fills in the id and, unless given, the time and the cluster.

    The kinds are round, drill, restore, deletion, hold, release, defrag, and loss for entries that were lost.
    Readers accept other kinds and fields.
    """

    version: int = VERSION
    kind: Text
    id: Text = ""
    time: AwareDatetime | None = None
    result: Text = ""
    detail: Text = ""
    node: Text = Field("", description="The member that it is about, or else the node that recorded it.")
    cluster_uid: Text = ""
    etcd_cluster_id: Text = ""
    round: Text = ""
    trigger: Text = Field("", description="What started it: the schedule, or a command.")
    depth: Text = ""
    overdue: AwareDatetime | None = Field(None, description="For a round: when the next one has been missed.")
    copies: list[LedgerCopy] = []

    def encode(self) -> bytes:
        """Return the entry as one line of JSON."""
        fields = self.model_dump_json(exclude_defaults=True, exclude={"version"})
        return f'{{"version":{self.version},{fields[1:]}\n'.encode()


def drill_entry(store: str, copy: Copy | None, drill: Drill, trigger: str) -> Entry:
    """Describe a check of a copy or, without one, of a store's journal."""
    checked = LedgerCopy(store=store, name=copy.name if copy else "journal")
    return Entry(
        kind="drill",
        result=drill.result,
        depth=drill.depth,
        detail=drill.detail,
        trigger=trigger,
        copies=[checked],
        **cluster_of(copy),
    )


def cluster_of(copy: Copy | None) -> dict[str, str]:
    """Return the fields of an entry that say which cluster a copy is from."""
    if not copy:
        return {}
    etcd_id = copy.origin.etcd_cluster_id if copy.origin else ""
    return {"cluster_uid": copy.stated_uid, "etcd_cluster_id": etcd_id}


def problem_of(copy: Copy) -> str:
    """Return why a copy that was listed with its notes is no good backup, or an empty string."""
    if copy.damaged:
        return "damaged"
    if copy.suspicion:
        return f"suspect, because {copy.suspicion.reason}"
    return NO_QUORUM if copy.origin and not copy.origin.quorum else ""


NO_QUORUM = "saved without quorum"


def tag(*parts: object) -> str:
    """Return a short digest that stands for a writer or a cluster in an object's name."""
    return hashlib.sha256("\0".join(map(str, parts)).encode(errors="replace")).hexdigest()[:8]


def month_of(time: datetime) -> str:
    utc = time.astimezone(UTC)
    return f"{utc.year:04}-{utc.month:02}"


class ObjectName(NamedTuple):
    """The name of the object that holds one writer's entries about one cluster in one month."""

    month: str
    writer: str
    cluster: str

    def __str__(self) -> str:
        return f"{PREFIX}{self.month}.{self.writer}.{self.cluster}.jsonl.gz"

    @classmethod
    def parse(cls, name: str) -> Self | None:
        found = _NAME.fullmatch(name)
        return cls(*found.groups()) if found else None


def still_kept(names: Iterable[ObjectName]) -> set[ObjectName]:
    """Return the names of the newest `KEPT_MONTHS` months. It needs no clock, so a wrong one ends nothing."""
    names = set(names)
    months = sorted({name.month for name in names})[-KEPT_MONTHS:]
    return {name for name in names if name.month in months}
