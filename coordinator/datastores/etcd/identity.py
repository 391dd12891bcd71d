"""Reads which Kubernetes cluster an etcd holds from etcd itself, since the API server may be down."""

import contextlib
from typing import Any

from aetcd import rpc

from coordinator.core.errors import PermanentError
from coordinator.datastores.stored_objects import decode

# The API server's default --etcd-prefix, and the one that OpenShift uses.
_KEYS = (b"/registry/namespaces/kube-system", b"/kubernetes.io/namespaces/kube-system")
_MAX_UID_LENGTH = 64


async def read_uid(channel: Any, seconds: float) -> str | None:
    """The UID of the kube-system namespace, as this member has it. It needs no quorum.

    Empty if etcd holds no such namespace. None if that cannot be told, as when it is encrypted at rest.
    """
    with contextlib.suppress(rpc.AioRpcError, PermanentError):
        for key in _KEYS:
            request = rpc.RangeRequest(key=key, serializable=True)
            if found := (await rpc.KVStub(channel).Range(request, timeout=seconds)).kvs:
                uid = decode(found[0].value).uid
                # It goes into an S3 header.
                return (
                    uid if 0 < len(uid) <= _MAX_UID_LENGTH and uid.isascii() and uid.isprintable() else None
                )
        return ""
    return None
