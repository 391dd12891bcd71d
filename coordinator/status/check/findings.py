"""What a check found."""

from typing import Literal

from pydantic import BaseModel

from coordinator.core.errors import describe

PATIENCE_SECONDS = 10.0  # For one answer from one server.

Status = Literal["ok", "skipped", "warning", "failed"]


class Finding(BaseModel):
    subject: str
    check: str
    status: Status
    detail: str
    remedy: str = ""


class Subject:
    """Makes the findings about one thing. Those that are bad news must have a remedy."""

    def __init__(self, name: str) -> None:
        self._name = name

    def ok(self, check: str, detail: str) -> Finding:
        return self._finding(check, "ok", detail)

    def skipped(self, check: str, why: str) -> Finding:
        return self._finding(check, "skipped", why)

    def warning(self, check: str, detail: str, remedy: str) -> Finding:
        return self._finding(check, "warning", detail, remedy)

    def failed(self, check: str, detail: str, remedy: str) -> Finding:
        return self._finding(check, "failed", detail, remedy)

    def error(self, check: str, error: BaseException, remedy: str, status: Status = "failed") -> Finding:
        """`remedy` serves if the error names none."""
        cause, own = cause_and_remedy(describe(error))
        return self._finding(check, status, cause, own or remedy)

    def _finding(self, check: str, status: Status, detail: str, remedy: str = "") -> Finding:
        return Finding(subject=self._name, check=check, status=status, detail=detail, remedy=remedy)


def cause_and_remedy(message: str) -> tuple[str, str]:
    """Our errors end with their remedy, after a semicolon."""
    cause, _, remedy = message.rpartition("; ")
    return (cause, remedy) if cause else (message, "")


def size_text(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{max(size, 0) / 2**20:.1f} MiB"
