"""The unit, as far as it can be judged without a running systemd."""

from coordinator.app.coordinator import ABANDON_SECONDS, FLUSH_SECONDS
from coordinator.config.settings import Settings
from tests.deploy.chart import CHART, ROOT, render

LINES = (ROOT / "deploy" / "systemd" / f"{CHART.name}.service").read_text().splitlines()
UNIT = dict(line.split("=", 1) for line in LINES if "=" in line and not line.startswith("#"))


def test_it_may_write_where_each_distribution_keeps_snapshots():
    writable = {path.removeprefix("-") for path in UNIT["ReadWritePaths"].split()}
    assert writable == {
        str(Settings(distribution=name).snapshot_directory.parent) for name in ("k3s", "rke2")
    }


def test_the_unit_and_the_chart_leave_time_for_a_clean_stop():
    needed = Settings().shutdown_grace.total_seconds() + ABANDON_SECONDS + FLUSH_SECONDS
    (pod,) = [item["spec"]["template"]["spec"] for item in render() if item["kind"] == "DaemonSet"]
    assert min(int(UNIT["TimeoutStopSec"]), pod["terminationGracePeriodSeconds"]) > needed
