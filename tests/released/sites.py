"""Running either version on a rig through commands and HTTP, and judging the results with etcd itself."""

import itertools
import json

from tests.released.versions import VersionedInstance
from tests.support.machines import age_key
from tests.support.services import ask
from tests.support.waiting import wait_until

PREFIX = "/released/"
TIMEOUT = 120
JOURNAL = {"journal": True, "journal_interval": "1s"}


class Site:
    """The rig's present bucket and directories, and an age key."""

    def __init__(self, rig):
        self.rig, self.bucket, self.directory = rig, rig.bucket, rig.scratch
        self._numbers = itertools.count()
        self.identity_file, self.recipient = age_key(self.new_path())
        self.identity_file.chmod(0o600)

    def new_path(self):
        return self.directory / f"path-{next(self._numbers)}"

    def instance(self, version, node="n1", **options):
        """A coordinator that is not yet started. Those of one node share its snapshots and its state."""
        settings = self.rig.settings(node, identity_file=self.identity_file, **options)
        self.rig.instances.append(VersionedInstance(version, self.new_path(), settings))
        return self.rig.instances[-1]

    def key(self, name):
        return f"{self.rig.folder}/{name}"

    def in_s3(self):
        """The names in the folder, sidecars and notes included."""
        return {key.removeprefix(self.key("")) for key in self.rig.minio.keys(self.bucket)}

    def write(self):
        """Add a key, change one and delete one. Returns the revision and all keys under PREFIX."""
        number = next(self._numbers)
        changes = f"put {PREFIX}{number} added\nput {PREFIX}changed {number}\ndel {PREFIX}{number - 1}"
        done = json.loads(self.rig.etcdctl("txn", "--write-out=json", input=f"\n{changes}\n\n\n"))
        keys = self.rig.etcd.keys(PREFIX)
        assert keys[f"{PREFIX}changed".encode()] == str(number).encode()
        return done["header"]["revision"], keys

    def restored(self, instance, *args):
        """The keys under PREFIX that etcd serves from the result of `restore`."""
        ask(instance, "restore", *args, "--to", file := self.new_path())
        return self.rig.etcd.restored_keys(file, PREFIX)


def body(reply, status=200):
    assert reply.status == status, reply.text
    return reply.json()


def names_in(round_, node="n1"):
    """The names of that node's copies in a round, by store."""
    return {copy["store"]: copy["name"] for copy in round_["snapshots"] if copy["node"] == node}


def journal_of(api):
    return body(api.get("/v1/snapshots")).get("journal") or {"windows": [], "drill": None}


def wait_for_journal(api, revision=0):
    """Wait until the journal can restore that revision. Returns its windows."""

    def windows():
        found = journal_of(api)["windows"]
        return found and found[-1]["last_revision"] >= revision and found

    return wait_until(windows, f"the journal to reach revision {revision}", TIMEOUT, interval=0.3)
