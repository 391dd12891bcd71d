"""What checking a copy found, and how one finding builds on the last."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Literal

from pydantic import AwareDatetime, BaseModel, Field

from coordinator.repository.note_types import Note

Depth = Literal["checksum", "pages", "boot"]
DEPTHS: tuple[Depth, ...] = ("checksum", "pages", "boot")

# Only the bytes can make a copy damaged. An etcd that will not start may just be given a wrong argument.
Result = Literal["good", "damaged", "inconclusive"]

NotBootedCause = Literal["program", "resources"]


class NotBooted(BaseModel):
    """A scheduled drill that was meant to boot a copy, and had to stop before that."""

    time: AwareDatetime
    node: str = Field(description="Where the drill ran.")
    cause: NotBootedCause = Field(
        description="program: no etcd or etcdutl fits the data. resources: too little disk or memory."
    )
    detail: str


class Drill(Note):
    kind = "drill"
    result: Result = "inconclusive"
    depth: Depth = "checksum"
    time: AwareDatetime = datetime.fromtimestamp(0, UTC)
    detail: str = ""
    proven: Depth | None = None  # The deepest check that the copy has passed, and not failed since.
    proven_time: AwareDatetime | None = None
    once_proven: Depth | None = None  # The deepest pass that a verdict of damage has since overruled.
    copy_version: str = ""  # Of the bytes that were checked. The notes of older releases have none.
    not_booted: NotBooted | None = None  # It stays through later checks, until one reaches depth boot.

    def is_about(self, copy_version: str) -> bool:
        """Whether this applies to those stored bytes. A verdict lapses when they are written again."""
        return not (self.copy_version and copy_version) or self.copy_version == copy_version

    def after(self, earlier: "Drill | None") -> "Drill":
        """A check cannot undo what a deeper one found, and one that failed to run undoes nothing."""
        if earlier and not earlier.is_about(self.copy_version):
            earlier = None
        if earlier and earlier.result == "damaged":
            shallower = DEPTHS.index(self.depth) < DEPTHS.index(earlier.depth)
            if self.result == "inconclusive" or shallower:
                passed = _deepest(earlier.once_proven, self.depth if self.result == "good" else None)
                return earlier.model_copy(update={"time": self.time, "once_proven": passed})
        proven, proven_time = (earlier.proven, earlier.proven_time) if earlier else (None, None)
        once_proven = earlier.once_proven if earlier else None
        if self.result == "damaged":
            once_proven = _deepest(proven, once_proven)
            proven, proven_time = None, None
        elif self.result == "good" and DEPTHS.index(self.depth) >= DEPTHS.index(proven or self.depth):
            proven, proven_time = self.depth, self.time
        not_booted = self.not_booted or (earlier.not_booted if earlier and self.depth != "boot" else None)
        return self.model_copy(
            update={
                "proven": proven,
                "proven_time": proven_time,
                "once_proven": once_proven,
                "not_booted": not_booted,
            }
        )


def last_not_booted(drills: Sequence[Drill]) -> NotBooted | None:
    """The newest of these drills that could not boot, unless a check has reached depth boot since."""
    stopped = [drill.not_booted for drill in drills if drill.not_booted]
    boots = [drill.time for drill in drills if drill.depth == "boot"]
    boots += [drill.proven_time for drill in drills if drill.proven == "boot" and drill.proven_time]
    newest = max(stopped, key=lambda one: one.time, default=None)
    return newest if newest and all(time < newest.time for time in boots) else None


def _deepest(*depths: Depth | None) -> Depth | None:
    return max(filter(None, depths), key=DEPTHS.index, default=None)
