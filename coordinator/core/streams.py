"""Replaces stdout and stderr with streams whose failure interrupts no work.

A write that fails is dropped and remembered. So a save still ends properly when its reader has gone, and the
program can say once, at its end, that the result was lost.

This module is loaded before all others, so it must import little.
"""

import io
import os
import select
import sys
from collections.abc import Callable
from typing import Any, TextIO

_STALL_MILLISECONDS = 250


class GuardedOutput(io.RawIOBase):
    """A raw output stream that drops a failed write and remembers the error, instead of raising."""

    def __init__(self, descriptor: int, *, waits: bool = True) -> None:
        self.error: OSError | None = None  # The first one.
        self.waits = waits  # Whether a reader that has stopped reading holds the writer up.
        self.on_loss: Callable[[], object] = lambda: None
        self._descriptor = descriptor
        self._stalled = False

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        size = len(rest)
        try:
            while rest:
                rest = rest[self._write_some(rest) :]
        except OSError as error:
            self.error = self.error or error
            self.on_loss()
        return size

    def _write_some(self, data: memoryview) -> int:
        room = select.poll()
        room.register(self._descriptor, select.POLLOUT)
        if self.waits:
            try:
                return os.write(self._descriptor, data)
            except BlockingIOError:  # Whoever shares the descriptor made it non-blocking.
                room.poll()
                return 0
        self._stalled = not room.poll(0 if self._stalled else _STALL_MILLISECONDS)
        if self._stalled:
            raise TimeoutError("nothing reads the output")
        return os.write(self._descriptor, data[: select.PIPE_BUF])  # This much fits without blocking.


def guard_streams() -> GuardedOutput:
    """Replace this process's stdout and stderr with guarded ones.

    Return stdout's, to check its `error` later.
    """
    # The next file to be opened would take a closed stream's number, and get its output. Writing to a
    # stdout that is open for reading fails, as it should.
    for descriptor, mode in enumerate((os.O_RDONLY, os.O_RDONLY, os.O_WRONLY)):
        try:
            os.fstat(descriptor)
        except OSError:
            os.set_inheritable(os.open(os.devnull, mode), True)
    if sys.stdin is None:
        sys.stdin = io.StringIO()
    stdout = GuardedOutput(1)
    sys.stdout, sys.stderr = _as_text(stdout, sys.stdout), _as_text(GuardedOutput(2), sys.stderr)
    return stdout


def guard_log_stream() -> None:
    """Replace stderr with a `GuardedOutput`, unless it has been replaced already.

    This is for processes that do not call `guard_streams`, such as the child process of a drill.
    """
    if sys.stderr is sys.__stderr__:
        sys.stderr = _as_text(GuardedOutput(2, waits=False), sys.stderr)


def never_wait_for_stderr(on_loss: Callable[[], object] = lambda: None) -> None:
    """From now on, drop log output that nobody reads, instead of blocking.

    Call `on_loss` for each lost write.
    """
    if isinstance(raw := getattr(getattr(sys.stderr, "buffer", None), "raw", None), GuardedOutput):
        raw.waits, raw.on_loss = False, on_loss


def _as_text(raw: GuardedOutput, original: TextIO | None) -> TextIO:
    encoding = original.encoding if original else "utf-8"
    return io.TextIOWrapper(io.BufferedWriter(raw), encoding, "backslashreplace", line_buffering=True)
