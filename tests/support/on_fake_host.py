"""Runs the real command line as if a directory were the host's root. `tests.support.recovery` starts it.

The variable FAKE_HOST holds, as JSON, the root, the host's addresses, and where to send itself a signal.
"""

import itertools
import json
import os
from pathlib import Path

import click

from coordinator.__main__ import run
from coordinator.config.server import discovery
from coordinator.host.machine import Machine
from coordinator.recover import progress


def after(owner, name, then):
    """Call `then` with the arguments of each call of a function, once that has returned."""
    original = getattr(owner, name)

    def wrapped(*args, **options):
        result = original(*args, **options)
        then(*args)
        return result

    setattr(owner, name, wrapped)


def main(root, addresses, at_step, after_change, signal, patch):
    discovery.ROOT = Path(root)
    assert Path("/") != discovery.ROOT
    # Every loopback address can be bound, so the real test would give each host all of them.
    Machine.has_address = lambda _, address: address in addresses
    changes = itertools.count(1)

    def count(*_):
        if next(changes) == after_change:
            os.kill(os.getpid(), signal)

    def watch(message=None, *_):
        line = str(message)
        begun = f"Step {at_step} of " if isinstance(at_step, int) else str(at_step)
        if at_step is not None and line.startswith("Step ") and begun in line:
            os.kill(os.getpid(), signal)

    after(progress.Progress, "save", count)
    after(progress, "_rename", count)
    after(click, "echo", watch)
    exec(patch, {})
    run()


if __name__ == "__main__":
    main(**json.loads(os.environ["FAKE_HOST"]))
