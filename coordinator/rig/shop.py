"""A small application to break, delete and bring back, for the demo and the tests."""

import json
import shlex
from collections.abc import Callable
from typing import Any

from coordinator.rig.cluster import Rig
from coordinator.rig.kube import ApiServer
from coordinator.rig.process import RigError, wait_until

_DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
_DEFINITION = {
    "metadata": {"name": "catalogues.shop.example"},
    "spec": {
        "group": "shop.example",
        "scope": "Namespaced",
        "names": {"kind": "Catalogue", "plural": "catalogues"},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {
                    "openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
                },
            }
        ],
    },
}
_LABELS = {"app": "web"}
_POD = {"metadata": {"labels": _LABELS}, "spec": {"containers": [{"name": "web", "image": "web:1"}]}}
# By API path and resource.
_OBJECTS: dict[tuple[str, str], dict[str, Any]] = {
    ("/apis/apps/v1", "deployments"): {
        "spec": {"replicas": 3, "selector": {"matchLabels": _LABELS}, "template": _POD}
    },
    ("/api/v1", "services"): {"spec": {"selector": _LABELS, "ports": [{"port": 80}]}},
    ("/api/v1", "configmaps"): {"data": {"greeting": "Grüezi"}},
    ("/api/v1", "secrets"): {"stringData": {"password": "the-shops-password"}},
    ("/apis/shop.example/v1", "catalogues"): {
        "apiVersion": "shop.example/v1",
        "kind": "Catalogue",
        "spec": {"items": ["tea"]},
    },
}


class Shop:
    """A namespace with a Deployment, a Service, a ConfigMap, a Secret and a custom resource."""

    def __init__(self, kube: ApiServer, namespace: str = "shop") -> None:
        self.namespace = namespace
        self._kube = kube
        self._path = f"/api/v1/namespaces/{namespace}"
        self._collections = {
            resource: f"{base}/namespaces/{namespace}/{resource}" for base, resource in _OBJECTS
        }

    def create(self) -> None:
        self._kube.request("POST", _DEFINITIONS, _DEFINITION)  # It may exist.
        self._kube.call("POST", "/api/v1/namespaces", {"metadata": {"name": self.namespace}})
        wait_until(lambda: self._kube.call("GET", self._collections["catalogues"]), "the shop's CRD")
        for (_, resource), body in _OBJECTS.items():
            self._kube.call("POST", self._collections[resource], body | {"metadata": {"name": "web"}})

    def contents(self) -> dict[str, Any]:
        """Return the spec and data of the objects that exist, which a delete and undelete must preserve."""
        found = {
            resource: self._kube.call("GET", f"{path}/web") for resource, path in self._collections.items()
        }
        return {resource: (item.get("spec"), item.get("data")) for resource, item in found.items() if item}

    def edit_badly(self) -> None:
        """Give the Deployment a misspelt image and no replicas, as someone in a hurry might."""
        container = {"name": "web", "image": "wbe:2"}
        change = {"spec": {"replicas": 0, "template": {"spec": {"containers": [container]}}}}
        self._kube.kubectl("patch", "deployment/web", "-n", self.namespace, "--patch", json.dumps(change))

    def delete(self) -> None:
        """Delete the namespace and its objects.

        This does the namespace controller's work too, since the rig runs no controllers by default.
        """
        self._kube.call("DELETE", self._path)
        for path in self._collections.values():
            self._kube.call("DELETE", f"{path}/web")
        self._kube.call("PUT", f"{self._path}/finalize", self._kube.call("GET", self._path) | {"spec": {}})


def undelete_tour(rig: Rig, say: Callable[[str], object]) -> None:
    """Run the part of the demo that reverts a bad edit, and then undeletes a namespace, from the journal."""
    say("\nStarting a journal in a bucket of its own, then creating the namespace shop.")
    # In the demo's bucket, this would stay as a cluster whose backups have stopped.
    bucket = rig.minio.create_bucket()
    instance = rig.serve("cp1", journal=True, journal_interval="1s", catalog="off", etcd_s3_bucket=bucket)
    shop = Shop(rig.kube)

    def stored_revision() -> int:
        windows = instance.get("/v1/snapshots").json().get("journal", {}).get("windows", [])
        return int(windows[-1]["last_revision"]) if windows else 0

    def show(*commands: str) -> None:
        revision = json.loads(rig.etcdctl("get", "health", "--write-out=json"))["header"]["revision"]
        wait_until(lambda: stored_revision() >= revision, "the journal to store the change")
        for command in commands:
            done = instance.run(*shlex.split(command))
            if done.returncode:
                raise RigError(f"coordinator {command} failed: {done.stderr}")
            say(f"\n$ coordinator {command}\n{done.stdout.rstrip()}")

    wait_until(stored_revision, "the journal's first snapshot")
    shop.create()
    before = shop.contents()
    say("Giving its Deployment a misspelt image and no replicas.")
    shop.edit_badly()
    show("history deploy/web -n shop --edits", "revert deploy/web -n shop --yes")
    if shop.contents() != before:
        raise RigError("the Deployment is not as it was before the edit")
    say("The Deployment is as it was.\n\nDeleting the namespace.")
    shop.delete()
    show("history namespace/shop", "undelete -n shop --yes")
    instance.stop()
    if len(before) != len(_OBJECTS) or shop.contents() != before:
        raise RigError("the namespace did not come back as it was")
    say(f"The namespace and its {len(before)} objects are back with the same contents.")
