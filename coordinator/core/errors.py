"""Errors whose text is meant for the user: the step, the object, the cause and the remedy."""


class CoordinatorError(Exception):
    """A failure that is shown to the user as one line, without a traceback. Exit code 1.

    `cause` names the step, the object and what went wrong. `remedy` says what to do about it, and may be
    empty. Code decides by an error's class and fields, never by its text.
    """

    def __init__(self, cause: object = "", remedy: str = "") -> None:
        self.cause, self.remedy = str(cause), remedy
        super().__init__(f"{cause}; {remedy}" if remedy else cause)


class UsageError(CoordinatorError, ValueError):
    """Bad input or settings. Exit code 2, HTTP 400. A ValueError, so that pydantic adds the field's name."""


class NothingToSaveError(UsageError):
    """This node has no voting member. Normal for a tick, and a mistake in a request."""


class TransientError(CoordinatorError):
    """The same call may work soon. The only kind that is retried at once."""


class PermanentError(CoordinatorError):
    """The same call will fail until somebody changes something."""


class NotFoundError(PermanentError):
    """The thing is known to be absent. A refusal to answer is never this."""


class NameTakenError(PermanentError):
    """Other bytes already hold this name."""


class DamagedError(PermanentError):
    """The bytes are not a whole snapshot."""


class UnsupportedFormatError(PermanentError):
    """The bytes are packed in a way that is not unpacked here. The snapshot inside may be sound."""


class BusyError(CoordinatorError):
    """A stated limit was reached. HTTP 429."""


class UnavailableError(CoordinatorError):
    """The service is stopping, or cannot be reached. HTTP 503."""


def describe(error: BaseException) -> str:
    """One line about any exception; many of the standard ones have no text."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    if isinstance(error, TimeoutError) and not str(error):
        return "timed out"
    return " ".join(str(error).split()) or type(error).__name__
