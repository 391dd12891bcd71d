"""The journal's state and its drill's result, as the API reports them."""

from typing import Literal

from pydantic import BaseModel, Field

from coordinator.journal.windows import WindowReport
from coordinator.repository.note_types import Drill

JOURNAL_DRILL_LABEL = "last"


class JournalDrill(Drill):
    """The note that records the result of the journal's last drill."""

    kind = "journal-drill"


class Writing(BaseModel):
    """What this instance is doing for the journal."""

    state: Literal["off", "standby", "writing", "failing"] = Field(
        description="standby: another instance writes the journal."
    )
    error: str = Field("", description="Why it is failing.")


class JournalReport(BaseModel):
    """What the stored journal can restore, whichever instance wrote it."""

    windows: list[WindowReport] = Field(default_factory=list)
    lag_seconds: float | None = Field(None, description="From the last recorded moment until now: the RPO.")
    drill: Drill | None = None
