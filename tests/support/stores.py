"""Sample snapshots for the tests of stores, and predicates on the S3 requests that they make."""

import hashlib
import random
from dataclasses import fields, replace

import pytest

from coordinator.backends.memory import MemoryBackend
from coordinator.config.repositories import RepositoryConfig
from coordinator.config.s3 import S3Options, S3Place
from coordinator.repository.repository import Repository
from coordinator.repository.sidecars import Origin, Stamp

NAME = "on-demand-n1-1729894289"
PART = 5 << 20  # S3's least; the tests lower the part size to it.
SMALL = b"a small snapshot"
LARGE = random.Random(1).randbytes(2 * PART + 1000)
STAMP = Stamp(
    Origin("on-demand", "n1", "round-1", "on-demand", cluster_uid="uid-1", token_hash="0123456789ab"),
    {"team": "équipe <a>"},
)


both_sizes = pytest.mark.parametrize("content", [SMALL, LARGE], ids=["small", "large"])


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def other_bytes(content):
    """The same size, as two snapshots of one database often have."""
    return content[:-1] + bytes([content[-1] ^ 1])


async def read(store, name=NAME):
    return b"".join([chunk async for chunk in store.read(name)])


def options_for(server, bucket, **changes):
    """`changes` may name fields of the options or of their place."""
    of_place = {field.name: changes.pop(field.name) for field in fields(S3Place) if field.name in changes}
    place = S3Place(server.endpoint, bucket, "prod", insecure=server.ca is None)
    options = S3Options(
        replace(place, **of_place), access_key=server.access_key, secret_key=server.secret_key
    )
    return replace(options, **changes)


def offsite_store(*policy, **config):
    """Return a third, shared store, in memory."""
    return Repository(MemoryBackend(), RepositoryConfig("offsite", *policy, **config))


def is_part(request):
    return "partNumber" in request.query


def is_complete(request):
    return request.method == "POST" and "uploadId" in request.query


def is_sidecar_write(request):
    return request.method == "PUT" and "/.metadata/" in request.path


def makes_copy_appear(request):
    return is_complete(request) or (
        request.method == "PUT" and not request.query and not is_sidecar_write(request)
    )
