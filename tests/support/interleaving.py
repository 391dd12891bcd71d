"""Forcing an order on concurrent steps, and seeing what it did to the records."""

import asyncio
import json
import ssl
import threading
import urllib.request

from coordinator.catalog import crd
from coordinator.catalog.kube_client import DEFINITIONS
from coordinator.rig.kube import RECORDS
from tests.support.k3s_double import CONFIGMAP, record_for
from tests.support.waiting import wait_until


def install_definition(rig):
    """Install the ETCDSnapshotFile CRD if it is missing."""
    if rig.kube.call("GET", RECORDS) is None:
        rig.kube.request("POST", DEFINITIONS, crd.DEFINITION)
        wait_until(lambda: rig.kube.call("GET", RECORDS), "the CRD to be served")


class Gate:
    """Stops the first matching call of an async method, before it runs or with its result in hand."""

    def __init__(self, owner, method, *, after=False, when=lambda *args: True):
        self._reached, self._open = asyncio.Event(), asyncio.Event()
        original = getattr(owner, method)

        async def gated(*args):
            if self._reached.is_set() or not when(*args):
                return await original(*args)
            result = await original(*args) if after else None
            self._reached.set()
            await self._open.wait()
            return result if after else await original(*args)

        setattr(owner, method, gated)

    async def reached(self):
        await asyncio.wait_for(self._reached.wait(), 30)

    def open(self):
        self._open.set()


class RecordWatch:
    """A Kubernetes watch. Once its block has ended, `events` has every change, as (type, record)."""

    def __init__(self, rig):
        self.events = []
        self._rig = rig
        self._last = record_for("end-of-watch-1700000000", "none", "none", 0)

    def __enter__(self):
        kube = self._rig.kube
        install_definition(self._rig)
        version = kube.call("GET", RECORDS)["metadata"]["resourceVersion"]
        request = urllib.request.Request(
            f"{kube.url}{RECORDS}?watch=1&resourceVersion={version}",
            headers={"Authorization": f"Bearer {kube.token}"},
        )
        tls = ssl.create_default_context(cafile=kube.identity.ca)
        self._stream = urllib.request.urlopen(request, context=tls, timeout=300)
        self._complete = threading.Event()
        threading.Thread(target=self._read, daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self._rig.kube.call("POST", RECORDS, self._last)
        self._rig.kube.call("DELETE", f"{RECORDS}/{self._last['metadata']['name']}")
        assert self._complete.wait(30), "the watch ended early"

    def _read(self):
        with self._stream:
            for event in map(json.loads, self._stream):
                if event["object"]["metadata"]["name"] == self._last["metadata"]["name"]:
                    self._complete.set()
                    return
                self.events.append((event["type"], event["object"]))

    def histories(self):
        """By location, what its records went through: "ready", "failed" and "deleted"."""
        found = {}
        for kind, record in self.events:
            state = "ready" if record["status"].get("readyToUse") else "failed"
            found.setdefault(record["spec"]["location"], []).append("deleted" if kind == "DELETED" else state)
        return found


async def settle(*coordinators):
    """Let the writers finish what they have been given. Nothing is reconciled."""
    await asyncio.wait_for(asyncio.gather(*(each.catalog.queue.flush() for each in coordinators)), 60)


async def reconcile(coordinator):
    """Reconcile once, wait for the catalog's writes, and return the differences that were found."""
    differences = await coordinator.reconciler.reconcile()
    await settle(coordinator)
    return differences


def versions(rig):
    """Return the resource versions of the records and the ConfigMap, which change with every write."""
    objects = [*rig.kube.records(), *filter(None, [rig.kube.call("GET", CONFIGMAP)])]
    return {item["metadata"]["name"]: item["metadata"]["resourceVersion"] for item in objects}
