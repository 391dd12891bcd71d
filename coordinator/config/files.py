"""Reading the small files that settings name, within limits on size and time."""

import errno
import os
import select
import stat
import time
from pathlib import Path

MAX_FILE_BYTES = 1 << 20
PIPE_SECONDS = 5


def read_small_file(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    """Return a file's content, or raise OSError if it is too large or does not end. Blocking.

    A pipe is fine, as in `--config <(…)`, if its writer finishes in time.
    """
    deadline = time.monotonic() + PIPE_SECONDS
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except ValueError:
        raise OSError(errno.EINVAL, "the path holds a character that no path can") from None
    try:
        readable = select.poll()
        readable.register(descriptor, select.POLLIN)
        content = bytearray()
        while len(content) <= limit:
            if not readable.poll(max(0, deadline - time.monotonic()) * 1000):
                raise OSError(errno.ETIME, f"it is a pipe or device that did not end within {PIPE_SECONDS} s")
            if not (chunk := os.read(descriptor, 64 << 10)):
                return bytes(content)
            content += chunk
        raise _too_large(limit)
    finally:
        os.close(descriptor)


def require_small_file(path: Path) -> None:
    """Raise OSError for a file that a library could read without end. Blocking.

    A path that is missing or a directory passes: whoever opens it reports that, if it is needed at all.
    """
    try:
        status = path.stat()
    except (OSError, ValueError):
        return
    if stat.S_ISREG(status.st_mode):
        if status.st_size > MAX_FILE_BYTES:
            raise _too_large(MAX_FILE_BYTES)
    elif not stat.S_ISDIR(status.st_mode) and str(path) != os.devnull:
        raise OSError(errno.EINVAL, "it is a pipe or device, not a regular file")


def _too_large(limit: int) -> OSError:
    return OSError(errno.EFBIG, f"it is larger than {limit >> 20} MiB")
