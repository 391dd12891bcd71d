"""A value in the cluster's own configuration that this program cannot use, and what follows from that."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import structlog

# "local" is whatever writes to the snapshot directory or deletes from it.
Part = Literal["schedule", "retention", "s3", "saves", "local"]


@dataclass(frozen=True)
class SettingProblem:
    """None of the texts holds a secret."""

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
    log = structlog.get_logger()
    for problem in problems:
        (log.error if problem.stops else log.warning)(str(problem))
