"""What the notifications remember in the state directory, and what peers tell each other."""

from typing import Literal

from pydantic import AwareDatetime, BaseModel, Field

from coordinator.core.models import Reason
from coordinator.status.models import Protection


class Message(BaseModel):
    """One notification, as plain text. `kind` chooses its colour or icon."""

    kind: Literal["info", "success", "warning", "failure"]
    title: str
    body: str


class Failure(BaseModel):
    """A failed save, drill, gate or defrag that no later one has made up for."""

    topic: str = Field(description="Failures with the same topic are one incident.")
    source: Literal["save", "damage", "drill", "journal", "gate", "defrag"]
    node: str = ""
    store: str = ""
    round: str = ""
    created: AwareDatetime = Field(description="When the snapshot was taken, or the run began.")
    cause: str = Field(description="The error alone, as the status may quote it too.")
    text: str
    remedy: str


class Observation(BaseModel):
    """What one instance finds wrong. The default is a healthy cluster."""

    verdict: Protection = "protected"
    problems: list[Reason] = Field(default_factory=list)
    failures: list[Failure] = Field(default_factory=list)
    expected: list[str] = Field(
        default_factory=list, description="Topics that must fail, given the problems."
    )
    explained: bool = Field(False, description="Whether each store with a fault also has a failure.")

    @property
    def topics(self) -> frozenset[str]:
        return frozenset(failure.topic for failure in self.failures)

    @property
    def summary(self) -> tuple[Protection, frozenset[str]]:
        """The part that matters when it changes. The texts hold times and names, which always change."""
        return self.verdict, self.topics

    @property
    def healthy(self) -> bool:
        return self.verdict == "protected" and not self.failures


class Announced(BaseModel):
    """What the receivers were last told. The default is a healthy cluster, so a healthy start is quiet."""

    sequence: int = Field(0, description="Grows with each change. Peers adopt the highest.")
    sender: str = ""
    verdict: Protection = "protected"
    topics: dict[str, list[str]] = Field(default_factory=dict, description="The nodes that reported each.")
    expected: list[str] = Field(default_factory=list)


class PeerReport(BaseModel):
    """What an instance tells its peers, so that one of them can send for all."""

    node: str = Field(max_length=300)
    can_send: bool = Field(False, description="Whether it has a usable notify-url.")
    observation: Observation | None = Field(None, description="Null until it has looked at the status.")
    announced: Announced = Field(default_factory=Announced)


class Queued(BaseModel):
    """A message that some receiver has not taken yet."""

    message: Message
    created: AwareDatetime
    sent_to: list[str] = Field(default_factory=list)  # The receivers' ids.
    before: Announced = Field(default_factory=Announced)  # What was announced before this message.


class State(BaseModel):
    """The content of `notifications.json`."""

    version: Literal[1] = 1
    new_since: AwareDatetime | None = None  # The first start, until there is a first verdict to go by.
    announced: Announced = Field(default_factory=Announced)
    failures: list[Failure] = Field(default_factory=list)
    bad_copies: list[str] = Field(default_factory=list)  # Those whose failed drill is known, oldest first.
    outbox: list[Queued] = Field(default_factory=list)
    well_formed: list[str] = Field(default_factory=list, description="Ids of URLs that a save has checked.")
