"""Lets blocking code report its progress to whoever runs it, and stop once it is no longer wanted."""

import contextlib
import threading
from collections.abc import Callable, Iterator

_this_thread = threading.local()


def checkpoint() -> None:
    """Report progress, and raise if the work was given up. It does nothing outside `checkpoints_to`.

    Put it in each loop, and right before each step that must not happen late.
    """
    if listener := getattr(_this_thread, "listener", None):
        listener()


@contextlib.contextmanager
def checkpoints_to(listener: Callable[[], None]) -> Iterator[None]:
    """Call `listener` at each checkpoint that this thread passes."""
    _this_thread.listener = listener
    try:
        yield
    finally:
        _this_thread.listener = None
