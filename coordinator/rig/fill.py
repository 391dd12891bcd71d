"""Fills etcd with reproducible data that is sized, and compresses, roughly like a Kubernetes cluster's."""

import base64
import json
import random
import uuid
from collections.abc import Iterator
from typing import Any

from aetcd import rpc

from coordinator.rig.etcd import LoopbackEtcd

PREFIX = "/filler/"  # An API server reads only /registry/.
BATCH = 64  # Within etcd's limits of 128 operations and 1.5 MiB for a transaction.
# Each resource's share of the objects, and its typical number of containers or like entries.
SHARES = {"pods": 40, "events": 20, "configmaps": 15, "replicasets": 15, "secrets": 10}
ENTRIES = {"pods": 24, "events": 3, "configmaps": 40, "replicasets": 16}


def fill(cluster: LoopbackEtcd, megabytes: float, seed: int = 1) -> int:
    """Write that many MiB of values under PREFIX. Returns the number of keys."""
    remaining, count = int(megabytes * 2**20), 0
    source = objects(seed)
    with cluster.channel() as channel:
        kv = rpc.KVStub(channel)
        while remaining > 0:
            puts: list[Any] = []
            while remaining > 0 and len(puts) < BATCH:
                key, value = next(source)
                puts.append(rpc.RequestOp(request_put=rpc.PutRequest(key=key, value=value)))
                remaining -= len(value)
            kv.Txn(rpc.TxnRequest(success=puts), timeout=60)
            count += len(puts)
    return count


def objects(seed: int) -> Iterator[tuple[bytes, bytes]]:
    """Yield keys and values without end. The same seed gives the same ones."""
    rng = random.Random(seed)
    resources = [resource for resource, share in SHARES.items() for _ in range(share)]
    while True:
        resource = rng.choice(resources)
        namespace = f"team-{rng.randrange(200)}"
        name = f"{resource.removesuffix('s')}-{rng.randbytes(5).hex()}"
        uid = str(uuid.UUID(bytes=rng.randbytes(16)))
        body: dict[str, Any] = {
            "kind": resource,
            "metadata": {"name": name, "namespace": namespace, "uid": uid},
        }
        if typical := ENTRIES.get(resource):
            body["spec"] = [
                _container(rng, namespace, n) for n in range(rng.randint(typical // 2, typical * 2))
            ]
        else:  # Key material, which hardly compresses.
            body["data"] = {"tls.key": base64.b64encode(rng.randbytes(rng.randint(300, 4000))).decode()}
        key = f"{PREFIX}{resource}/{namespace}/{name}"
        yield key.encode(), json.dumps(body, separators=(",", ":")).encode()


def _container(rng: random.Random, namespace: str, number: int) -> dict[str, Any]:
    app, version, cpu, memory = rng.randbytes(4)
    return {
        "name": f"container-{number}",
        "image": f"registry.example/{namespace}/app-{app % 60}:v1.{version % 32}",
        "resources": {"limits": {"cpu": f"{1 + cpu % 20}00m", "memory": f"{32 << memory % 8}Mi"}},
        "hash": rng.randbytes(5).hex(),
    }
