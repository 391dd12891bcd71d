"""How the process uses the garbage collector and the C heap. Loaded first, so it imports little."""

import atexit
import contextlib
import ctypes
import gc
import os

_M_ARENA_MAX = -8


def tune_memory() -> None:
    # Our libraries make very many objects as they load. Collecting among them, then and again at exit,
    # would take much of a short command's time.
    gc.set_threshold(50_000, 20, 20)
    atexit.register(gc.freeze)
    # glibc gives threads heaps of their own, and each would keep the buffers that once passed through it.
    if "MALLOC_ARENA_MAX" not in os.environ:
        _call_glibc("mallopt", _M_ARENA_MAX, 1)


def give_memory_back() -> None:
    """The tuned collector seldom looks at old objects, and glibc keeps the holes in its heap.

    Other threads pause while it collects, so a service should first freeze what start-up made.
    """
    gc.collect()
    _call_glibc("malloc_trim", 0)


def _call_glibc(function: str, *args: int) -> None:
    with contextlib.suppress(AttributeError):  # Another C library.
        getattr(ctypes.CDLL(None), function)(*args)
