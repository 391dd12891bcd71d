"""Ends the process when a hung directory keeps a stop from finishing."""

import os
import threading
import time

import structlog

from coordinator.core.disks import BRIEF_SECONDS, DiskHungError, probe_disks

log = structlog.get_logger()


def exit_if_hung_after(seconds: float) -> None:
    """Exit with code 1 if the process still runs after `seconds`, and one of its directories is silent.

    Calls to the stores are given up long before. This is for other work in those directories, such as a
    drill. Like a kill, it leaves nothing that the next start does not clean up.
    """

    def check() -> None:
        disks = probe_disks()
        time.sleep(BRIEF_SECONDS)
        try:
            for disk in disks:
                disk.require_answer(BRIEF_SECONDS)
        except DiskHungError as error:
            log.error("exiting without a clean stop", error=str(error))
            os._exit(1)

    timer = threading.Timer(seconds - BRIEF_SECONDS, check)
    timer.daemon = True
    timer.start()
