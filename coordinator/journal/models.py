"""How the journal is doing, as the API tells it."""

from typing import Literal

from pydantic import BaseModel, Field

from coordinator.journal.windows import WindowReport
from coordinator.repository.drill_results import Drill

JOURNAL_DRILL_LABEL = "last"


class JournalDrill(Drill):
    kind = "journal-drill"


class Writing(BaseModel):
    """This instance's part."""

    state: Literal["off", "standby", "writing", "failing"] = Field(
        description="standby: another instance writes it."
    )
    error: str = ""


class JournalReport(BaseModel):
    """What the store holds, whoever wrote it."""

    windows: list[WindowReport] = Field(default_factory=list)
    lag_seconds: float | None = Field(None, description="From the end of the last window until now.")
    drill: Drill | None = None
