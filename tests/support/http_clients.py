"""A server that gives prepared answers, and each of the product's HTTP clients pointed at it."""

import asyncio
import contextlib
import json
from dataclasses import dataclass, field

from coordinator.backends.retries import RetryPolicy
from coordinator.backends.s3.backend import S3Backend
from coordinator.config.s3 import S3Options, S3Place

NAMESPACE = "/api/v1/namespaces/kube-system"


@dataclass
class Answer:
    """A prepared HTTP response."""

    status: int = 200
    body: str = '{"kind": "Namespace"}'
    headers: dict[str, str] = field(default_factory=dict)

    def encode(self, method):
        headers = {"Content-Length": len(self.body), "Connection": "close"} | self.headers
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        return f"HTTP/1.1 {self.status} Answer\r\n{lines}\r\n{'' if method == 'HEAD' else self.body}".encode()


def page(status, title):
    body = f"<!DOCTYPE html><html><head><title>{title}</title></head><body><hr>A proxy</body></html>"
    return Answer(status, body, {"Content-Type": "text/html"})


def kube_status(status, message, **headers):
    return Answer(status, json.dumps({"kind": "Status", "message": message}), headers)


@dataclass
class Stub:
    """A running stub server.

    `answer` is an `Answer`, or a function that makes one from the request's head.
    """

    answer: object
    port: int = 0
    requests: list[str] = field(default_factory=list)

    async def serve(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            head = (await reader.read(1 << 16)).decode("latin-1")
            self.requests.append(head)
            answer = self.answer(head) if callable(self.answer) else self.answer
            writer.write(answer.encode(head.partition(" ")[0]))
            await writer.drain()
            await reader.read()  # Closing with a body unread would reset the connection.


@contextlib.asynccontextmanager
async def stub_server(answer=None, tls=None, host="127.0.0.1", port=0):
    stub = Stub(answer or Answer())
    server = await asyncio.start_server(stub.serve, host, port, ssl=tls)
    stub.port = server.sockets[0].getsockname()[1]
    try:
        yield stub
    finally:
        server.close()


def write_kubeconfig(directory, server, user=None, **cluster):
    document = {
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [{"name": "test", "cluster": {"server": server, **cluster}}],
        "users": [{"name": "test", "user": user or {"token": "hidden"}}],
    }
    (directory / "kubeconfig").write_text(json.dumps(document))
    return directory / "kubeconfig"


@contextlib.asynccontextmanager
async def open_bucket(url, ca="", proxy="none"):
    scheme, _, endpoint = url.partition("://")
    place = S3Place(endpoint, "backups", "prod", insecure=scheme == "http", endpoint_ca=str(ca))
    options = S3Options(place, proxy=proxy, access_key="access", secret_key="hidden")
    bucket = S3Backend(options, retry_policy=RetryPolicy(attempts=1, throttled_retries=0))
    try:
        yield bucket
    finally:
        await bucket.close()
