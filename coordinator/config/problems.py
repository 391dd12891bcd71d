"""Describes the values in the k3s or RKE2 server's configuration that this program cannot use."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import structlog

# The parts of the program that a problem can stop. "directory" is all that changes the snapshot directory.
Part = Literal["schedule", "retention", "s3", "saves", "directory"]


@dataclass(frozen=True)
class SettingProblem:
    """A setting of the k3s or RKE2 server whose value this program cannot use.

    `origin` is where the value was written, `cause` why it is unusable, and `effect` what happens instead. No
    field holds a secret.
    """

    setting: str
    origin: str
    cause: str
    effect: str
    remedy: str
    stops: Part | None = None  # None if a harmless default takes the value's place.

    @property
    def text(self) -> str:
        return f"{self.setting} from {self.origin} cannot be used ({self.cause}), so {self.effect}"

    def __str__(self) -> str:
        return f"{self.text}; {self.remedy}"


def log_problems(problems: Iterable[SettingProblem]) -> None:
    """Log each problem: as an error if it stops a part of the program, else as a warning."""
    log = structlog.get_logger()
    for problem in problems:
        (log.error if problem.stops else log.warning)(str(problem))
