"""Gives a coordinator process a disk of a chosen size. It is simulated, since mounting one needs rights."""

import os
from pathlib import Path


class SmallDisk:
    """A simulated disk for an instance's snapshot directory."""

    def __init__(self, instance, control):
        """Call it before the instance starts. The disk is large until it is resized."""
        self._size = control / "disk-size"
        self.resize(1 << 40)
        search = [str(Path(__file__).with_name("small_disk_site")), os.environ.get("PYTHONPATH")]
        instance.env |= {
            "PYTHONPATH": os.pathsep.join(filter(None, search)),
            "SMALL_DISK_DIRECTORY": str(instance.settings["etcd-snapshot-dir"]),
            "SMALL_DISK_SIZE": str(self._size),
        }

    def resize(self, size):
        fresh = self._size.with_suffix(".new")
        fresh.write_text(str(int(size)))
        fresh.replace(self._size)
