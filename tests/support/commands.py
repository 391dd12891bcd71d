"""Drives a coordinator as an operator does, by its commands and routes."""

import json

from tests.support.retention import metric
from tests.support.waiting import wait_until

EVERY_SECOND = "@every 1s"


def ask(instance, command, *args, code=0):
    """Run a command, and return the JSON that it prints."""
    done = instance.run(command, *args, "-o", "json")
    assert done.returncode == code, done.stdout + done.stderr
    return json.loads(done.stdout)


def sidecars(instance):
    """Return the sidecar of each stored copy, without the keys' prefix, by its store and name."""
    listing = instance.get("/v1/snapshots").json() if instance.running else ask(instance, "ls")
    return {
        ("s3" if "s3" in item["spec"] else "local", item["spec"]["snapshotName"]): {
            key.removeprefix("coordinator."): value for key, value in item["spec"].get("metadata", {}).items()
        }
        for item in listing["items"]
    }


def measured(instance, name, /, **labels):
    """Return the value of one of a running instance's metrics."""
    return metric(instance.get("/metrics").text, name, **labels)


def run_ticks(instance, count):
    """Serve until that many scheduled rounds were good and pruned after, then stop."""
    instance.settings["etcd-snapshot-schedule-cron"] = EVERY_SECOND
    instance.start()
    wait_until(
        lambda: measured(instance, "rounds_total", trigger="scheduled", status="ok") >= count,
        f"{count} scheduled rounds",
        timeout=120,
    )
    instance.stop()
    instance.settings["etcd-snapshot-schedule-cron"] = "off"
    ask(instance, "prune", "--scheduled")


def problems(status):
    """Return the texts of a status's problems, joined into one string."""
    return " ".join(reason["text"] for reason in status["reasons"] if reason["level"] == "problem")
