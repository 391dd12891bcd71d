"""Both images, built without a network, and compose.yaml on a real engine."""

import pytest

from coordinator.rig import etcd_builds
from tests.rig.test_compose import SERVICES

pytestmark = [pytest.mark.containers, pytest.mark.timeout(1800)]

READY = """
import urllib.request
print(urllib.request.build_opener().open("http://127.0.0.1:9579/readyz", timeout=10).status)
"""


@pytest.fixture
def compose(images):
    # Compose would build the same two images again for each service, under these names.
    for service in SERVICES:
        image = images.coordinator if service.startswith("coordinator") else images.rig
        images.docker("tag", image, f"{images.docker.prefix}-{service}")

    def run(*args):
        project = ("--project-name", images.docker.prefix, "--file", images.clone / "compose.yaml")
        return images.docker("compose", *project, *args, env={"SCHEDULE": "@every 15s"})

    yield run
    print(run("--profile=*", "logs", "--tail=40"))  # pytest shows this only for a failed test.
    run("--profile=*", "down", "--volumes", "--timeout=1")


def test_the_image_has_each_current_etcd_and_is_not_root(images):
    script = "id -u; etcd --version; for d in $(echo $PATH | tr : ' '); do $d/etcdutl version || true; done"
    user, default, *lines = images.docker(
        "run", "--rm", "--network=none", "--entrypoint=sh", images.coordinator, "-c", script
    ).splitlines()
    assert user == "10001"
    assert default.startswith("etcd Version: 3.5.")
    found = {line.split()[-1].rpartition(".")[0] for line in lines if line.startswith("etcdutl version")}
    assert found == set(etcd_builds.VERSIONS)


def test_the_acceptance_services_of_both_scopes_pass(compose, images):
    output = compose("run", "--rm", "test")
    assert "20 simultaneous POSTs gave 120 copies" in output
    published = ("run", "--rm", "--network=host", "--entrypoint=python", images.base, "-c", READY)
    assert images.docker(*published) == "200"

    # The servers stay, so this also repeats the one-shot services on what they made before.
    compose("--profile=cluster", "stop", "coordinator")
    output = compose("run", "--rm", "test-node")
    assert "recorded under the node that it was taken from" in output
    assert "20 simultaneous POSTs gave 120 copies" in output
