"""`coordinator status`, with and without a service."""

import os

import pytest

from tests.support.commands import ask, problems
from tests.support.schedules import YEARLY
from tests.support.services import coordinator_on, local_copies


@pytest.fixture
def instance(etcd, minio, tmp_path):
    made = coordinator_on(etcd, tmp_path, minio.settings(minio.create_bucket()))
    yield made
    made.kill()


def running(instance):
    [finding] = (f for f in ask(instance, "check")["findings"] if f["check"] == "running")
    return finding


@pytest.mark.endurance
def test_the_exit_code_is_the_verdict_and_a_schedule_that_nothing_runs_is_a_risk(instance, tmp_path):
    instance.settings["etcd-snapshot-schedule-cron"] = YEARLY
    assert ask(instance, "status", code=1)["verdict"] == "unprotected"
    assert not (tmp_path / ".coordinator").exists()

    ask(instance, "save")
    alone = ask(instance, "status", code=3)
    assert (alone["verdict"], alone["serving"], alone["next_run"]) == ("at-risk", False, None)
    assert "Nothing is running the schedule" in instance.run("status").stdout
    assert running(instance)["status"] == "warning"
    assert "nothing is running the schedule" in running(instance)["detail"]

    instance.start()
    served = ask(instance, "status")
    assert (served["verdict"], served["serving"]) == ("protected", True)
    assert served["stores"] == alone["stores"] == instance.get("/v1/status").json()["stores"]
    assert running(instance)["status"] == "ok"
    assert ask(instance, "status", "--api-url", instance.url)["serving"]

    instance.stop()
    unreachable = instance.run("status", "--api-url", instance.url)
    assert unreachable.returncode == 1 and "cannot reach" in unreachable.stderr


@pytest.mark.endurance
@pytest.mark.parametrize("compress", [False, True], ids=["plain", "zipped"])
def test_a_newest_copy_that_was_cut_short_is_named(instance, compress):
    instance.settings["etcd-snapshot-compress"] = compress
    instance.start()
    instance.post()
    instance.post()
    assert ask(instance, "status")["verdict"] == "protected"

    newest = instance.settings["etcd-snapshot-dir"] / local_copies(instance)[-1]
    os.truncate(newest, newest.stat().st_size // 20)
    said = problems(ask(instance, "status", code=3))
    assert newest.name in said and "not the size that its sidecar states" in said
    assert b"not the size" in instance.get("/").body
