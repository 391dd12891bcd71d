import json
import re
from pathlib import Path

import pytest
import yaml

from coordinator.rig import binaries, process
from coordinator.service.metrics import Metrics

MONITORING = Path(__file__).parents[2] / "deploy" / "monitoring"
RULES = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"][0]["rules"]
QUERIES = [
    target["expr"]
    for panel in json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    for target in panel["targets"]
]

STEP, STEPS = 300, 900  # A little over three days.
COPY = 'node="n1",store="s3"'
STEADY, RISING, TICKING = f"+0x{STEPS}", f"0+1x{STEPS}", f"0+{STEP}x{STEPS}"
HEALTHY = {
    "up{}": "1" + STEADY,
    "coordinator_next_run_timestamp_seconds{}": TICKING,
    "coordinator_last_tick_timestamp_seconds{}": TICKING,
    f"coordinator_last_success_timestamp_seconds{{{COPY}}}": TICKING,
    f'coordinator_last_good_drill_timestamp_seconds{{{COPY},depth="boot"}}': TICKING,
    "coordinator_pending_uploads{}": "0" + STEADY,
}
SUCCESS = f"coordinator_last_success_timestamp_seconds{{{COPY}}}"
# For each alert, the one thing that goes wrong.
FAULTS = {
    "EtcdSnapshotCoordinatorDown": {**dict.fromkeys(HEALTHY, "1 stale"), "up{}": "1 0" + STEADY},
    "EtcdSnapshotMissed": {SUCCESS: "1" + STEADY},
    "EtcdSnapshotNone": {SUCCESS: "0" + STEADY},
    "EtcdSnapshotStale": {SUCCESS: "1" + STEADY, "coordinator_last_tick_timestamp_seconds{}": "0" + STEADY},
    "EtcdSnapshotFailed": {f"coordinator_snapshot_failures_total{{{COPY}}}": RISING},
    "EtcdSnapshotUploadsWaiting": {"coordinator_pending_uploads{}": "2" + STEADY},
    "EtcdSnapshotDamaged": {'coordinator_damaged_copies{store="s3"}': "1" + STEADY},
    "EtcdSnapshotDrillInconclusive": {'coordinator_drills_total{store="s3",result="inconclusive"}': RISING},
    "EtcdSnapshotUnproven": {
        f'coordinator_last_good_drill_timestamp_seconds{{{COPY},depth="boot"}}': "1" + STEADY
    },
    "EtcdSnapshotPruningFails": {'coordinator_delete_failures_total{store="s3"}': RISING},
    "EtcdSnapshotRetentionWarning": {"coordinator_retention_warnings{}": "1" + STEADY},
    "EtcdJournalBehind": {"coordinator_journal_lag_seconds{}": "600" + STEADY},
    "EtcdJournalNotRestorable": {"coordinator_journal_enabled{}": "1" + STEADY},
    "EtcdJournalDrillFailed": {'coordinator_journal_drills_total{result="damaged"}': RISING},
    "EtcdSnapshotCatalogBehind": {"coordinator_catalog_queue_depth{}": "3" + STEADY},
}


def promtool(*args):
    done = process.run([binaries.find("promtool"), *args], check=False)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.promtool
def test_each_fault_fires_its_own_alert_and_health_fires_none(tmp_path):
    """W2. Each fault has an instance of its own."""
    assert FAULTS.keys() == {rule["alert"] for rule in RULES}
    series = [
        {"series": name.replace("{", f'{{job="c",instance="{instance}",'), "values": values}
        for instance, fault in (FAULTS | {"healthy": {}}).items()
        for name, values in (HEALTHY | fault).items()
    ]
    firing = {
        "expr": 'count by (alertname, instance) (ALERTS{alertstate="firing"})',
        "eval_time": f"{STEP * STEPS}s",
        "exp_samples": [
            {"labels": f'{{alertname="{name}",instance="{name}"}}', "value": 1} for name in FAULTS
        ],
    }
    gone = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "1h"}
    gone["exp_samples"] = [{"labels": '{alertname="EtcdSnapshotCoordinatorDown"}', "value": 1}]
    cases = {
        "rule_files": [str(MONITORING / "alerts.yaml")],
        "evaluation_interval": f"{STEP}s",
        "tests": [
            {"interval": f"{STEP}s", "input_series": series, "promql_expr_test": [firing]},
            {"interval": f"{STEP}s", "input_series": [], "promql_expr_test": [gone]},
        ],
    }
    (tmp_path / "cases.yaml").write_text(yaml.safe_dump(cases))
    promtool("check", "rules", MONITORING / "alerts.yaml")
    promtool("test", "rules", tmp_path / "cases.yaml")


@pytest.mark.promtool
def test_the_dashboards_queries_are_valid(tmp_path):
    rules = [{"record": f"query:{number}", "expr": query} for number, query in enumerate(QUERIES)]
    (tmp_path / "queries.yaml").write_text(
        yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]})
    )
    promtool("check", "rules", tmp_path / "queries.yaml")


@pytest.mark.promtool
def test_the_metrics_follow_prometheus_conventions():
    process.run([binaries.find("promtool"), "check", "metrics"], input=Metrics().render().decode())


def test_rules_dashboard_and_docs_name_the_metrics_that_exist():
    declared = set(re.findall(r"^# TYPE (coordinator_\w+)", Metrics().render().decode(), re.M))
    declared = {name for name in declared if not name.endswith("_created")}
    used = set(re.findall(r"coordinator_\w+", " ".join([*QUERIES, *(rule["expr"] for rule in RULES)])))
    assert {re.sub("_(sum|count)$", "", name) for name in used} <= declared
    docs = (MONITORING.parents[1] / "docs" / "monitoring.md").read_text()
    assert [name for name in declared if f"`{name.removeprefix('coordinator_')}`" not in docs] == []
    assert [rule["alert"] for rule in RULES if rule["alert"] not in docs] == []
