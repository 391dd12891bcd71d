"""A cluster with a running journal, objects to put in it, and the commands that look at them."""

import base64
import itertools
import json
import time

from coordinator.core.times import format_time_ms, now
from tests.support.restores import invoke
from tests.support.waiting import wait_until

PASSWORD = "the-shops-password"
DATA = {"password": base64.b64encode(PASSWORD.encode()).decode()}
DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
POD = {"containers": [{"name": "c", "image": "c:1"}], "restartPolicy": "Always"}
TEMPLATE = {"metadata": {"labels": {"a": "b"}}, "spec": POD}
WORKLOAD = {"selector": {"matchLabels": {"a": "b"}}, "template": TEMPLATE}
JOB = {"template": {"spec": POD | {"restartPolicy": "Never"}}}
_GROUPS = {
    "deployments": "apps",
    "replicasets": "apps",
    "jobs": "batch",
    "cronjobs": "batch",
    "catalogues": "shop.example",
    "widgets": "undelete.example",
}
_numbers = itertools.count()


def owned_by(owner, controller=True):
    named = {key: owner["metadata"][key] for key in ("name", "uid")}
    return {
        "ownerReferences": [
            {"apiVersion": owner["apiVersion"], "kind": owner["kind"], "controller": controller, **named}
        ]
    }


def actions(report):
    return {f"{row['kind'].partition('.')[0]}/{row['name']}": row["action"] for row in report["objects"]}


def reasons(report):
    return {f"{row['kind'].partition('.')[0]}/{row['name']}": row["reason"] for row in report["objects"]}


class Space:
    """A namespace. Objects go by `resource/name`."""

    def __init__(self, kube, name):
        self.kube, self.name, self.items = kube, name, {}
        self.itself = f"/api/v1/namespaces/{name}"

    def path(self, item):
        group = _GROUPS.get(item.partition("/")[0])
        return f"{f'/apis/{group}' if group else '/api'}/v1/namespaces/{self.name}/{item}"

    def add(self, item, metadata=None, **body):
        resource, name = item.split("/")
        self.items[item] = None
        made = self.kube.call(
            "POST", self.path(resource), body | {"metadata": {"name": name, **(metadata or {})}}
        )
        assert made, item
        return made

    def get(self, item):
        return self.kube.call("GET", self.path(item))

    def patch(self, item, **body):
        return self.kube.call("PATCH", self.path(item), body)

    def remove(self, *items):
        for item in items:
            self.kube.call(
                "DELETE", self.path(item), {"propagationPolicy": "Background", "gracePeriodSeconds": 0}
            )
            self.patch(item, metadata={"finalizers": None})

    def delete(self):
        """As the namespace controller would."""
        self.kube.call("DELETE", self.itself)
        self.remove(*self.items)
        if left := self.kube.call("GET", self.itself):
            self.kube.call("PUT", f"{self.itself}/finalize", left | {"spec": {}})


class Scene:
    def __init__(self, rig, **settings):
        self.rig, self.kube, self.spaces, self.cluster_wide = rig, rig.kube, [], []
        self.instance = rig.serve(journal=True, journal_interval="100ms", catalog="off", **settings)
        wait_until(self._window, "the journal's first snapshot")

    def _window(self):
        windows = self.instance.get("/v1/snapshots").json().get("journal", {}).get("windows")
        return windows and windows[-1]

    def space(self, *, create=True):
        self.spaces.append(space := Space(self.kube, f"objects-{next(_numbers)}"))
        if create:
            self.kube.call("POST", "/api/v1/namespaces", {"metadata": {"name": space.name}})
        return space

    def create(self, path, spec):
        """Create an object that has no namespace. `clean_up` removes it."""
        self.cluster_wide.append(path)
        collection, name = path.rsplit("/", 1)
        return self.kube.call("POST", collection, {"metadata": {"name": name}, "spec": spec})

    def clean_up(self):
        for space in self.spaces:
            space.delete()
        for path in self.cluster_wide:
            self.kube.call("DELETE", path)
            if not path.startswith(DEFINITIONS):
                self.kube.call("PATCH", path, {"metadata": {"finalizers": None}})
            wait_until(lambda path=path: not self.kube.call("GET", path), f"{path} to go")

    def settle(self):
        """Waits until the journal has all that happened, and gives that revision."""
        revision = json.loads(self.rig.etcdctl("get", "none", "--write-out=json"))["header"]["revision"]
        wait_until(lambda: self._window()["last_revision"] >= revision, "the journal", interval=0.05)
        return revision

    def moment(self):
        """A time after all that happened, inside the journal's window."""
        self.settle()
        wait_until(lambda: (window := self._window())["start"] < window["end"], "the window to open")
        moment = format_time_ms(now())
        time.sleep(0.002)  # Times are kept in milliseconds.
        return moment

    def save(self):
        return self.instance.post().json()["snapshots"][0]["name"]

    def revisions(self):
        """Of each key in etcd, but for the API server's own heartbeat and Events."""
        found = json.loads(self.rig.etcdctl("get", "", "--prefix", "--keys-only", "--write-out=json"))["kvs"]
        keys = {base64.b64decode(entry["key"]).decode(): entry["mod_revision"] for entry in found}
        own = ("/registry/leases/kube-system/", "/registry/events/", "compact_rev_key")
        return {key: revision for key, revision in keys.items() if not key.startswith(own)}

    def run(self, command, *args, code=0, input=None):
        """At debug level, and no output may ever hold the password."""
        flags = ("--config", self.instance.config_file, "--log-level=debug")
        done = invoke(command, *flags, *args, code=code, input=input)
        for form in (PASSWORD, DATA["password"], PASSWORD.encode().hex()):
            assert form not in done.output
        return done

    def result(self, command, *args, code=0):
        return json.loads(self.run(command, *args, "-o", "json", code=code).stdout)

    def undelete(self, space, *args, code=0):
        self.settle()
        return self.result("undelete", "-n", space.name, "--yes", *args, code=code)
