"""A pod on the host's network reaches its own node's API server, and the Service address if that fails."""

import socket

import pytest
from kubernetes_asyncio.config import incluster_config

from coordinator.core.errors import TransientError, UsageError
from coordinator.core.timeouts import Timeouts
from coordinator.kube.api import open_api
from coordinator.kube.errors import ApiUnreachableError
from tests.support.certificates import issue
from tests.support.http_clients import NAMESPACE, kube_status, stub_server


class Pod:
    def __init__(self, directory, monkeypatch):
        self.directory, self.monkeypatch, self.ca = directory, monkeypatch, issue()
        (directory / "ca.crt").write_bytes(self.ca.pem)
        (directory / "token").write_text("the-token")
        monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(directory / "token"))
        monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(directory / "ca.crt"))

    def server(self, name, ca=None, answer=None):
        return stub_server(answer, issue(ca or self.ca, name).server_context(self.directory))

    def api(self, *, local, service, **timeouts):
        self.monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        self.monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(service))
        self.monkeypatch.setenv("KUBERNETES_LOCAL_PORT", str(local))
        return open_api(None, Timeouts(**timeouts))


@pytest.fixture
def pod(tmp_path, monkeypatch):
    return Pod(tmp_path, monkeypatch)


@pytest.fixture
def unanswered():
    """A socket that refuses connections or, once it listens, never answers them."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held


async def test_it_needs_no_service_address_and_no_loopback_name_in_the_certificate(pod, unanswered):
    async with (
        pod.server("kubernetes.default.svc") as local,
        pod.api(local=local.port, service=unanswered.getsockname()[1]) as api,
    ):
        assert await api.get(NAMESPACE)


async def test_the_service_address_serves_while_the_nodes_api_server_is_down(pod, unanswered):
    async with (
        pod.server("127.0.0.1") as service,
        pod.api(local=unanswered.getsockname()[1], service=service.port) as api,
    ):
        assert await api.get(NAMESPACE)


async def test_a_hung_api_server_fails_one_request_only(pod, unanswered):
    unanswered.listen()
    async with (
        pod.server("127.0.0.1") as service,
        pod.api(local=unanswered.getsockname()[1], service=service.port, kube_connect=600) as api,
    ):
        api.timeouts = Timeouts(kube_request=0.2)
        with pytest.raises(ApiUnreachableError):
            await api.get(NAMESPACE)
        api.timeouts = Timeouts()
        assert await api.get(NAMESPACE)


async def test_an_unavailable_api_server_is_left_and_its_request_is_not_sent_twice(pod):
    async with (
        pod.server("kubernetes.default.svc", answer=kube_status(503, "shutting down")) as local,
        pod.server("127.0.0.1") as service,
        pod.api(local=local.port, service=service.port) as api,
    ):
        with pytest.raises(TransientError):
            await api.request("POST", NAMESPACE, {})
        assert service.requests == []
        assert await api.get(NAMESPACE)


async def test_another_program_on_the_port_does_not_get_the_token(pod):
    async with (
        pod.server("kubernetes.default.svc", ca=issue()) as other,
        pod.server("127.0.0.1") as service,
        pod.api(local=other.port, service=service.port) as api,
    ):
        assert await api.get(NAMESPACE)
    assert other.requests == []


@pytest.mark.parametrize("port", ["https://127.0.0.1:6443", "65536", "-1"])
async def test_a_port_that_is_no_number_is_named(pod, port):
    with pytest.raises(UsageError, match="KUBERNETES_LOCAL_PORT must be a port number"):
        async with pod.api(local=port, service=1):
            pass
