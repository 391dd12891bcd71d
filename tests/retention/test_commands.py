"""Prune, delete, hold and release as users meet them: commands, routes and status codes."""

import time

import pytest

from tests.support import wait_until
from tests.support.catalog import assert_agreement, wait_for_agreement
from tests.support.drills import events
from tests.support.metrics import metric
from tests.support.retention import left, plant
from tests.support.services import DAILY, ask, run

OLD = 1_700_000_000
MISSING = f"missing-n1-{OLD}"


def verdicts(report):
    return [(c["store"], c["name"], c["action"], c["reason"]) for c in report["copies"]]


@pytest.mark.endurance
def test_prune_says_what_it_matched_and_does_what_its_dry_run_said(rig, ids, monkeypatch):
    """With a nested folder, a custom name, k3s's copies and no service."""
    monkeypatch.setattr(rig, "folder", "a b/c")
    old, new = (plant(rig, "my-name", "n1", OLD + age, uid=ids["cluster_uid"]) for age in (0, 100))
    instance = rig.instance(etcd_snapshot_retention=1)
    nothing = run(instance, "prune")
    assert "0 copies with the prefix on-demand: see --name and --scheduled" in nothing.stderr

    def expected(action):
        fates = [(old, action, "older than the newest 1 round"), (new, "kept", "round 1 of the newest 1")]
        return [(store, *fate) for store in ("local", "s3") for fate in fates]

    keys, command = rig.minio.keys(rig.bucket), ("prune", "--name", "my-name")
    assert verdicts(ask(instance, *command, "--dry-run")) == expected("would-remove")
    assert (rig.minio.keys(rig.bucket), left(rig, "local")) == (keys, {old, new})
    assert verdicts(ask(instance, *command)) == expected("removed")
    assert left(rig, "local") == left(rig, "s3") == {new}


@pytest.mark.endurance
def test_delete_hold_and_release_through_commands_and_routes(rig):
    first, second = (plant(rig, "50% #1?", "n1", OLD + age, {}) for age in (0, 100))
    plain = plant(rig, "plain", "n1", OLD, {})
    service, path = rig.serve(), f"/v1/snapshots/{plain}"
    wait_for_agreement(rig, 6)

    for status, method, target, body in [
        (404, "DELETE", f"/v1/snapshots/{MISSING}", None),
        (404, "PUT", f"/v1/snapshots/{MISSING}/hold", None),
        (404, "DELETE", f"/v1/snapshots/{MISSING}/hold", None),
        (400, "DELETE", "/v1/snapshots/no-time", None),
        (400, "DELETE", f"/v1/snapshots/..%2F{plain}", None),
        (400, "DELETE", f"{path}?store=disk", None),
        (400, "DELETE", f"{path}?stores=s3", None),
        (400, "DELETE", path, {"store": "s3"}),
        (400, "PUT", f"{path}/hold", {"duration": "0"}),
        (400, "PUT", f"{path}/hold", {"duration": "soon"}),
        (400, "POST", "/v1/prune?dry_run=true", None),
        (400, "POST", "/v1/prune", {"dry-run": True}),
        (400, "POST", "/v1/prune", {"name": "plain", "scheduled": True}),
        (400, "POST", "/v1/snapshots", {"round": f"scheduled-{OLD}"}),
        (200, "POST", "/v1/prune", None),
        (200, "PUT", f"{path}/hold", {"duration": "30d"}),
        (409, "DELETE", path, None),
        (200, "DELETE", f"{path}/hold", None),
    ]:
        assert service.request(method, target, body).status == status, (method, target, body)
    assert service.request("DELETE", path, headers={"Authorization": "Bearer wrong"}).status == 401
    assert service.run("delete", plain, "../x").returncode == 2
    assert_agreement(rig, 6)
    assert service.request("DELETE", path).json()["catalog"] == "published"
    assert_agreement(rig, 4)

    assert service.run("hold", first, "--for", "2d").returncode == 0
    annotations = [
        item["metadata"].get("annotations", {}) for item in service.get("/v1/snapshots").json()["items"]
    ]
    assert ["coordinator.etcd/held-until" in found for found in annotations] == [True, True, False, False]
    mixed = run(service, "delete", first, MISSING, second, "--store", "s3", code=3)
    assert "held until" in mixed.stderr
    assert f"no snapshot named '{MISSING}'" in mixed.stderr
    assert (left(rig, "local"), left(rig, "s3")) == ({first, second}, {first})
    assert service.run("release", first).returncode == 0
    assert len(verdicts(ask(service, "delete", first, "--store", "local"))) == 1
    assert (left(rig, "local"), left(rig, "s3")) == ({second}, {first})
    assert_agreement(rig, 2)


@pytest.mark.endurance
def test_a_denied_delete_shows_in_reply_exit_code_event_and_metric(rig, ids, proxy):
    """The old scheduled copy makes the service catch up on its schedule, which runs retention."""
    name = plant(rig, "auto", "n1", time.time() - 2 * 86400, ids, stores=["s3"])
    proxy.answer(403, "AccessDenied", when=lambda request: request.method == "DELETE")
    service = rig.serve(
        etcd_s3_endpoint=proxy.endpoint, etcd_snapshot_retention=1, etcd_snapshot_schedule_cron=DAILY
    )
    event = wait_until(lambda: events(rig, "ETCDSnapshotDeleteFailed"))[0]
    assert event["type"] == "Warning"
    assert name in event["message"]
    assert metric(service, "delete_failures_total", store="s3") == 1

    for reply in (
        service.post("/v1/prune", {"scheduled": True}),
        service.request("DELETE", f"/v1/snapshots/{name}"),
    ):
        [failure] = [copy for copy in reply.json()["copies"] if copy["action"] == "failed"]
        assert (reply.status, failure["name"]) == (500, name)
    result = run(service, "delete", name, code=1)
    assert "DeleteObject" in result.stderr
    wait_for_agreement(rig, 7)


@pytest.mark.endurance
def test_a_hold_needs_no_zip_suffix_and_its_answers_fit_the_request(rig):
    service = rig.serve(etcd_snapshot_compress=True)
    name = service.post(body={"nodes": ["n1"]}).json()["snapshots"][0]["name"]
    short = f"/v1/snapshots/{name.removesuffix('.zip')}"

    held = service.request("PUT", f"{short}/hold", {}).json()
    assert [(copy["name"], copy["action"]) for copy in held["copies"]] == [(name, "held")] * 2
    refused = service.request("DELETE", f"/v1/snapshots/{name}?store=s3").json()
    assert [copy["store"] for copy in refused["copies"]] == ["s3"]
    released = service.request("DELETE", f"{short}/hold").json()
    assert [copy["reason"].startswith("it was held") for copy in released["copies"]] == [True, True]
    assert {answer["catalog"] for answer in (held, refused, released)} == {"published"}
    assert service.request("DELETE", short).status == 404
