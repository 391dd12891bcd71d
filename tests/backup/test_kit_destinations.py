"""Recovery kits in each kind of destination that is not S3."""

import json
import shutil

import pytest

from coordinator.rig.instance import write_config
from tests.support import cloud_sites
from tests.support.machines import age_key
from tests.support.restores import invoke


@pytest.mark.parametrize("kind", ["directory", *cloud_sites.PARAMS])
def test_a_destination_gets_the_kits_and_the_proof_of_their_key_and_gives_them_back(
    kind, kit_site, root, request
):
    if kind == "directory":
        (root / "share").mkdir()
        entry = {"name": "far", "url": f"file://{root}/share"}
    else:
        server = request.getfixturevalue(kind)
        entry = server.destination(server.create_bucket(), name="far")
    key_file, recipient = age_key(root / "key")
    config = write_config(
        root / "config.yaml", kit_site.settings | {"destinations": [entry], "recovery-kit-to": recipient}
    )

    def ask(*args, code=0):
        return json.loads(invoke(*args, "-c", config, "-o", "json", code=code).stdout)

    def extract(target):
        return ask("kit", "extract", "--to", root / target, "--identity-file", key_file)["source"]

    ask("save")
    kit_site.rotate_token("rotated")
    ask("save")
    assert ask("status", code=3)["rebuild"]["answer"] == "unproven"
    assert extract("from-disk").startswith(f"file://{root}/disk/")
    assert ask("status")["rebuild"]["answer"] == "yes"

    shutil.rmtree(root / "disk")
    first, second = ask("kit", "ls")["kits"]
    assert [one["store"] for one in (*first["copies"], *second["copies"])] == ["far", "far"]
    assert extract("kit") == second["copies"][0]["location"]
    assert (root / "kit/var/lib/rancher/k3s/server/token").read_text() == "rotated"
