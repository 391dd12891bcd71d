"""For tests of fetch and restore: real snapshots, stores to put them in, and commands without a process."""

import functools
import hashlib
import json
import logging
import re
import shlex
import tempfile
import time
from pathlib import Path

import structlog
from click.testing import CliRunner

from coordinator.cli.program import main
from coordinator.core.names import token_hash
from coordinator.repository.ledger_entries import PREFIX as LEDGER_PREFIX
from coordinator.repository.sidecars import Origin, Stamp
from coordinator.rig.etcd import LoopbackEtcd
from coordinator.rig.instance import write_config
from tests.support.machines import QUICK, Folder
from tests.support.services import hyphenated

TOKEN = "the-token-of-that-time"
YESTERDAY = int(time.time()) - 86400


def invoke(*args, code=0, input=None):
    """Run a command inside this process and assert its exit code.

    The logging setup is put back afterwards.
    """
    ours, root = logging.getLogger("coordinator"), logging.getLogger()
    config, handlers, level = structlog.get_config(), root.handlers[:], ours.level
    try:
        done = CliRunner().invoke(main, list(map(str, args)), input=input, catch_exceptions=False)
    finally:
        structlog.configure(**config)
        root.handlers[:] = handlers
        ours.setLevel(level)
    assert done.exit_code == code, done.output
    return done


def follow_advice(text, code=0):
    """Run the `--as-of` command that an error or a warning gives."""
    [line] = set(re.findall(r"run: coordinator (.* --as-of \S+Z)", text))
    return invoke(*shlex.split(line), code=code)


@functools.cache
def samples():
    """Two snapshots: one of /a=1 at revision 2, and a later one with k3s's bootstrap key for TOKEN."""
    with (
        tempfile.TemporaryDirectory() as directory,
        LoopbackEtcd(Path(directory), size=1, tls=False, extra_args=QUICK) as etcd,
    ):
        found = []
        for key in ("/a", f"/bootstrap/{token_hash(TOKEN)}"):
            etcd.etcdctl("put", key, "1")
            etcd.etcdctl("snapshot", "save", Path(directory, "snapshot"))
            found.append(Path(directory, "snapshot").read_bytes())
        return found


def flipped(content):
    """Return a snapshot with one bit flipped."""
    return content[:9000] + bytes([content[9000] ^ 1]) + content[9001:]


def with_broken_pages(content):
    """Return a snapshot whose pages are garbage, but whose trailer matches."""
    body = content[:8192].ljust(len(content) - 32, b"\xff")
    return body + hashlib.sha256(body).digest()


def tree(directory):
    """Return all paths below a directory with the files' contents, to compare before and after.

    The ledger is left out, since even a command that changes nothing else adds to it.
    """
    paths = (path for path in directory.rglob("*") if not path.name.startswith(LEDGER_PREFIX))
    return {path: path.is_file() and path.read_bytes() for path in paths}


class Site(Folder):
    """A new bucket, a machine with nothing on it below `home`, and an empty directory `out`."""

    def __init__(self, minio, directory):
        super().__init__(minio, directory)
        self.home, self.out = directory / "home", directory / "out"
        self.snapshots = self.home / "server" / "db" / "snapshots"
        self.out.mkdir()
        self.config = write_config(directory / "site.yaml", self.settings | {"data-dir": self.home})

    def configure(self, **changes):
        """Change settings for later commands. `changes` have underscores for hyphens."""
        self.settings |= hyphenated(changes)
        write_config(self.config, self.settings | {"data-dir": self.home})

    def run(self, command, *args, code=0):
        return invoke(command, "--config", self.config, *args, code=code)

    def result(self, command, *args):
        done = self.run(command, *args, "-o", "json")
        return json.loads(done.stdout) | {"log": done.stderr}

    def plant(self, second, content=None, *, node="n1", store="s3", **origin):
        """Store a copy dated `second` seconds after this time yesterday, and return its name.

        Its sidecar has the hash of `content`, even if that is damaged.
        """
        name, content = f"s-{node}-{YESTERDAY + second}", content or samples()[0]
        stamp = Stamp(Origin("s", node, f"r{second}", "scheduled", **origin), {})
        sidecar = json.dumps(stamp.metadata(hashlib.sha256(content).hexdigest())).encode()
        if store == "s3":
            self.write(f".metadata/{name}", sidecar)
            self.write(name, content)
        else:
            metadata = self.snapshots.with_name(".metadata")
            for directory, body in ((metadata, sidecar), (self.snapshots, content)):
                directory.mkdir(parents=True, exist_ok=True)
                (directory / name).write_bytes(body)
        return name


def as_destination(name, site, **more):
    """Return the entry of `destinations` for a site's bucket."""
    keys = {key.removeprefix("etcd-s3-"): value for key, value in site.settings.items() if "s3-" in key}
    del keys["bucket"], keys["folder"]
    return {"name": name, "url": site.url("").rstrip("/"), **keys, **more}
