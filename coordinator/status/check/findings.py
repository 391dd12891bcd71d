"""The result of one check, and the helpers with which the checks report theirs."""

from typing import Literal

from pydantic import BaseModel

from coordinator.config.repositories import RepositoryConfig
from coordinator.core.errors import fields_of

CHECK_TIMEOUT_SECONDS = 10.0  # For one answer from one server.

FindingStatus = Literal["ok", "skipped", "warning", "failed"]


class Finding(BaseModel):
    """The result of one check: a row in the output of `coordinator check`."""

    subject: str
    check: str
    status: FindingStatus
    detail: str
    remedy: str = ""


class Subject:
    """Makes the findings about one thing, such as etcd or the disk. A warning or failure needs a remedy."""

    def __init__(self, name: str) -> None:
        self._name = name

    def ok(self, check: str, detail: str) -> Finding:
        return self.finding(check, "ok", detail)

    def skipped(self, check: str, why: str) -> Finding:
        return self.finding(check, "skipped", why)

    def warning(self, check: str, detail: str, remedy: str) -> Finding:
        return self.finding(check, "warning", detail, remedy)

    def failed(self, check: str, detail: str, remedy: str) -> Finding:
        return self.finding(check, "failed", detail, remedy)

    def error(
        self, check: str, error: BaseException, remedy: str, status: FindingStatus = "failed"
    ) -> Finding:
        """Report an error's cause with its own remedy, or with `remedy` if it has none."""
        cause, own_remedy = fields_of(error)
        return self.finding(check, status, cause, own_remedy or remedy)

    def finding(self, check: str, status: FindingStatus, detail: str, remedy: str = "") -> Finding:
        return Finding(subject=self._name, check=check, status=status, detail=detail, remedy=remedy)


def excused(finding: Finding, store: RepositoryConfig) -> Finding:
    """Return a finding about a store as it counts: a failure of one that is not required is a warning."""
    if store.required or finding.status != "failed":
        return finding
    detail = f"{finding.detail} ({store.name} is not required)"
    return finding.model_copy(update={"status": "warning", "detail": detail})


def cause_and_remedy(message: str) -> tuple[str, str]:
    """Split an error message at its last "; " into a cause and a remedy.

    This is kept only for scripts that import it from an earlier release. The coordinator's own code must call
    `core.errors.fields_of` instead.
    """
    cause, _, remedy = message.rpartition("; ")
    return (cause, remedy) if cause else (message, "")
