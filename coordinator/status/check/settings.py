"""The values in the cluster's own configuration that cannot be used."""

from coordinator.config.settings import Settings
from coordinator.status.check.findings import Finding, Subject

SETTINGS = Subject("settings")


def check_settings(settings: Settings) -> list[Finding]:
    """A value fails if it stops a part of the program, and is a warning if a default takes its place."""
    return [
        (SETTINGS.failed if problem.stops else SETTINGS.warning)(
            problem.setting, problem.text, problem.remedy
        )
        for problem in settings.problems
    ]
