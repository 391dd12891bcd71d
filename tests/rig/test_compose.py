"""What compose.yaml and the Dockerfiles must hold. `make test-containers` builds and runs them."""

import re
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
COMPOSE = yaml.safe_load((ROOT / "compose.yaml").read_text())
SERVICES = COMPOSE["services"]
COORDINATORS = [name for name in SERVICES if name.startswith("coordinator")]


def instructions(service, keyword):
    build = SERVICES[service]["build"]
    text = (ROOT / build["context"] / build["dockerfile"]).read_text().replace("\\\n", " ")
    return re.findall(rf"^{keyword} (.*)$", text, re.MULTILINE)


def in_profile(profile):
    return {name for name, spec in SERVICES.items() if profile in spec.get("profiles", [profile])}


def test_no_profile_mixes_the_scopes():
    for profile in {profile for spec in SERVICES.values() for profile in spec.get("profiles", [])}:
        running = in_profile(profile).intersection(COORDINATORS)
        assert running in ({"coordinator"}, {"coordinator-n1", "coordinator-n2", "coordinator-n3"})


def test_the_build_context_has_exactly_what_the_images_copy():
    allowed = re.findall(r"^!(.*)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    lines = instructions("coordinator", "COPY") + instructions("test", "COPY")
    copies = [line.split() for line in lines if not line.startswith("--from")]
    sources = {source for copy in copies for source in copy[:-1]}
    assert sources == set(allowed)
    assert all((ROOT / source).exists() for source in sources)


@pytest.mark.parametrize("service", SERVICES)
def test_a_service_is_not_root_and_owns_its_volumes(service):
    (user,) = instructions(service, "USER")
    assert int(user) != 0
    owned = re.search(rf"install -d -o {user} (.*)", "\n".join(instructions(service, "RUN")))[1].split()
    assert {mount.split(":")[1] for mount in SERVICES[service]["volumes"]} <= set(owned)
