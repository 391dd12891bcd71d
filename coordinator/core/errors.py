"""The errors that users see. The class decides the exit code, the HTTP status and whether to retry."""


class CoordinatorError(Exception):
    """A failure that is shown to the user as one line, without a traceback. Exit code 1.

    `cause` names the step, the object and what went wrong. `remedy` says what to do about it, and may be
    empty. Code decides by an error's class and fields, never by its text.
    """

    may_quote_request = False  # Whether the text has a server's words, which may repeat what was sent to it.

    def __init__(self, cause: object = "", remedy: str = "") -> None:
        self.cause, self.remedy = str(cause), remedy
        super().__init__(f"{cause}; {remedy}" if remedy else cause)


class UsageError(CoordinatorError, ValueError):
    """Bad input or settings. Exit code 2, HTTP 400.

    It is a `ValueError`, so that pydantic adds the field's name when a validator raises it.
    """


class NothingToSaveError(UsageError):
    """This node has no voting etcd member. That is normal for a scheduled run, but an error in a request."""


class TransientError(CoordinatorError):
    """A failure that may pass by itself, such as a timeout. It is the only kind that is retried at once."""


class PermanentError(CoordinatorError):
    """A failure that will repeat until somebody changes something, such as a missing permission."""


class NotFoundError(PermanentError):
    """The requested thing is known not to exist. Never raised when access to it is merely denied."""


class NameTakenError(PermanentError):
    """A write was refused because its name already holds different content."""


class DamagedError(PermanentError):
    """A copy is truncated or corrupt."""


class UnsupportedFormatError(PermanentError):
    """A copy is packed in a format that this program cannot unpack. The snapshot inside may be intact."""


class BusyError(CoordinatorError):
    """A request was refused because a documented limit, such as a queue's length, was reached. HTTP 429."""


class UnavailableError(CoordinatorError):
    """The service is stopping, or cannot be reached. HTTP 503."""


class WarningText(str):
    """A warning as the string "<cause>; <remedy>", which also has `cause` and `remedy` as attributes."""

    cause: str
    remedy: str

    def __new__(cls, cause: str, remedy: str = "") -> "WarningText":
        text = super().__new__(cls, f"{cause}; {remedy}" if remedy else cause)
        text.cause, text.remedy = cause, remedy
        return text


def describe(error: BaseException) -> str:
    """Return a one-line description of any exception, also of the many standard ones that have no text."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    if isinstance(error, TimeoutError) and not str(error):
        return "timed out"
    return " ".join(str(error).split()) or type(error).__name__


def fields_of(problem: BaseException | str) -> tuple[str, str]:
    """Return the cause and the remedy of an error or a warning. The remedy is empty if it carries none."""
    if isinstance(problem, CoordinatorError):  # On one line each, as `describe` gives them.
        return " ".join(problem.cause.split()), " ".join(problem.remedy.split())
    if isinstance(problem, WarningText):
        return problem.cause, problem.remedy
    return problem if isinstance(problem, str) else describe(problem), ""
