"""The alert rules and the dashboard, checked with promtool against a running service's metrics."""

import json
import re
from pathlib import Path

import pytest
import yaml

from coordinator.rig import binaries, process
from tests.support.services import coordinator_on

MONITORING = Path(__file__).parents[2] / "deploy" / "monitoring"
RULES = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"][0]["rules"]
QUERIES = [
    target["expr"]
    for panel in json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    for target in panel["targets"]
]

GONE = "EtcdSnapshotClusterGone"
STEP, STEPS = 300, 900  # A little over three days.
COPY = 'node="n1",store="s3"'
STEADY, RISING, TICKING = f"+0x{STEPS}", f"0+1x{STEPS}", f"0+{STEP}x{STEPS}"
LOST = f"1+0x{STEPS - 20} 0+0x20"
HEALTHY = {
    'coordinator_store_up{store="s3"}': "1" + STEADY,
    'coordinator_store_can_rebuild{store="s3"}': "0" + STEADY,  # The kit is off.
    'coordinator_store_kit_problems{store="s3"}': "0" + STEADY,
    "up{}": "1" + STEADY,
    "coordinator_next_run_timestamp_seconds{}": TICKING,
    "coordinator_last_tick_timestamp_seconds{}": TICKING,
    f"coordinator_last_success_timestamp_seconds{{{COPY}}}": TICKING,
    f'coordinator_last_good_drill_timestamp_seconds{{{COPY},depth="boot"}}': TICKING,
    "coordinator_pending_uploads{}": "0" + STEADY,
    'coordinator_drill_not_booted{cause="program"}': "0" + STEADY,
    'coordinator_etcd_member_up{node="n1"}': "1" + STEADY,
    'coordinator_etcd_database_bytes{node="n1"}': "79" + STEADY,
    'coordinator_etcd_quota_bytes{node="n1"}': "100" + STEADY,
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
    "EtcdSnapshotDrillNotBooted": {'coordinator_drill_not_booted{cause="program"}': "1" + STEADY},
    "EtcdSnapshotUnproven": {
        f'coordinator_last_good_drill_timestamp_seconds{{{COPY},depth="boot"}}': "1" + STEADY
    },
    "EtcdSnapshotPruningFails": {'coordinator_delete_failures_total{store="s3"}': RISING},
    "EtcdSnapshotRetentionWarning": {"coordinator_retention_warnings{}": "1" + STEADY},
    "EtcdJournalBehind": {"coordinator_journal_lag_seconds{}": "600" + STEADY},
    "EtcdJournalNotRestorable": {"coordinator_journal_enabled{}": "1" + STEADY},
    "EtcdJournalDrillFailed": {'coordinator_journal_drills_total{result="damaged"}': RISING},
    "EtcdSnapshotCatalogBehind": {"coordinator_catalog_queue_depth{}": "3" + STEADY},
    "EtcdClusterLooksEmptied": {"coordinator_cluster_looks_emptied{}": "1" + STEADY},
    "EtcdMemberDisagrees": {'coordinator_etcd_member_disagrees{node="n1"}': "1" + STEADY},
    "EtcdAlarmRaised": {'coordinator_etcd_alarm{alarm="NOSPACE"}': "1" + STEADY},
    "EtcdMemberUnavailable": {'coordinator_etcd_member_up{node="n1"}': "0" + STEADY},
    "EtcdQuotaNearlyFull": {'coordinator_etcd_database_bytes{node="n1"}': "80" + STEADY},
    "EtcdDefragFailed": {
        "coordinator_defrag_failing{}": "1" + STEADY,
        'coordinator_defrag_runs_total{status="failed"}': "1" + STEADY,
    },
    "EtcdSnapshotKeyUnproven": {"coordinator_encryption_key_unproven{}": "1" + STEADY},
    "EtcdSnapshotUploadGivenUp": {"coordinator_given_up_uploads_total{}": RISING},
    "EtcdSnapshotJobFailing": {'coordinator_background_job_failing{name="journal"}': "1" + STEADY},
    "EtcdSnapshotStoreUnreachable": {'coordinator_store_up{store="s3"}': "0" + STEADY},
    "EtcdSnapshotCopiesHidden": {'coordinator_store_hidden_copies{store="s3"}': "57" + STEADY},
    "EtcdRecoveryKitProblem": {'coordinator_store_kit_problems{store="s3"}': "1" + STEADY},
    "EtcdSnapshotStoreProtectionLost": {'coordinator_store_versioned{store="s3"}': LOST},
}
# On SQLite there are no members, and a drill's full depth is pages.
HEALTHY_SQLITE = {
    **{name.replace('"boot"', '"pages"'): values for name, values in HEALTHY.items() if "_etcd_" not in name},
    'coordinator_sqlite_up{node="n1"}': "1" + STEADY,
}
SQLITE_FAULTS = {
    None: {},
    "SqliteDatabaseUnavailable": {'coordinator_sqlite_up{node="n1"}': "0" + STEADY},
    "EtcdSnapshotMissed": FAULTS["EtcdSnapshotMissed"],
    "EtcdSnapshotUnproven": {
        f'coordinator_last_good_drill_timestamp_seconds{{{COPY},depth="pages"}}': "1" + STEADY
    },
}
# The same for a destination: what goes wrong, and the alert if it is required and if it is not.
FAR, FAR_COPY = 'store="far"', 'node="n1",store="far"'
FAR_SUCCESS = f"coordinator_last_success_timestamp_seconds{{{FAR_COPY}}}"
AT_RISK, FAILING = "EtcdSnapshotOptionalStoreAtRisk", "EtcdSnapshotOptionalStoreFailing"
JOURNAL = "EtcdJournalDestinationFailing"
HEALTHY_DESTINATION = {
    FAR_SUCCESS: TICKING,
    f"coordinator_store_up{{{FAR}}}": "1" + STEADY,
    f"coordinator_store_locked{{{FAR}}}": "1" + STEADY,
    f"coordinator_store_versioned{{{FAR}}}": "0" + STEADY,
}
DESTINATION_FAULTS = [
    ({}, None, None),
    ({FAR_SUCCESS: "1" + STEADY}, "EtcdSnapshotMissed", AT_RISK),
    ({FAR_SUCCESS: "0" + STEADY}, "EtcdSnapshotNone", AT_RISK),
    (
        {FAR_SUCCESS: "1" + STEADY, "coordinator_last_tick_timestamp_seconds{}": "0" + STEADY},
        "EtcdSnapshotStale",
        AT_RISK,
    ),
    ({f"coordinator_damaged_copies{{{FAR}}}": "1" + STEADY}, "EtcdSnapshotDamaged", AT_RISK),
    ({f"coordinator_snapshot_failures_total{{{FAR_COPY}}}": RISING}, "EtcdSnapshotFailed", FAILING),
    ({f"coordinator_delete_failures_total{{{FAR}}}": RISING}, "EtcdSnapshotPruningFails", FAILING),
    ({f"coordinator_store_hidden_copies{{{FAR}}}": "57" + STEADY}, "EtcdSnapshotCopiesHidden", AT_RISK),
    ({f"coordinator_store_kit_problems{{{FAR}}}": "1" + STEADY}, "EtcdRecoveryKitProblem", FAILING),
    ({f"coordinator_store_locked{{{FAR}}}": LOST}, "EtcdSnapshotStoreProtectionLost", FAILING),
    ({f"coordinator_store_up{{{FAR}}}": "0" + STEADY}, "EtcdSnapshotStoreUnreachable", FAILING),
    (
        {f'coordinator_drills_total{{{FAR},result="inconclusive"}}': RISING},
        "EtcdSnapshotDrillInconclusive",
        FAILING,
    ),
    (
        {
            f"coordinator_store_pending_uploads{{{FAR}}}": "2" + STEADY,
            "coordinator_pending_uploads{}": "2" + STEADY,
        },
        "EtcdSnapshotUploadsWaiting",
        FAILING,
    ),
    (
        {
            f"coordinator_store_key_unproven{{{FAR}}}": "1" + STEADY,
            "coordinator_encryption_key_unproven{}": "1" + STEADY,
        },
        "EtcdSnapshotKeyUnproven",
        FAILING,
    ),
    (
        {'coordinator_background_job_failing{name="late-work-far"}': "1" + STEADY},
        "EtcdSnapshotJobFailing",
        None,
    ),
    ({'coordinator_background_job_failing{name="kit-far"}': "1" + STEADY}, "EtcdSnapshotJobFailing", None),
    ({'coordinator_background_job_failing{name="ledger-far"}': "1" + STEADY}, "EtcdSnapshotJobFailing", None),
    ({f"coordinator_journal_store_lag_seconds{{{FAR}}}": "600" + STEADY}, JOURNAL, FAILING),
    ({f'coordinator_journal_store_drills_total{{{FAR},result="damaged"}}': RISING}, JOURNAL, FAILING),
    ({f"coordinator_journal_store_windows{{{FAR}}}": "0" + STEADY}, JOURNAL, FAILING),
]


@pytest.fixture
def exported(etcd, tmp_path):
    """A running service's metrics, since its parts each declare their own."""
    with coordinator_on(etcd, tmp_path) as instance:
        return instance.get("/metrics").text


def without_annotations(tmp_path):
    """Write the rules without their templates, which promtool would expand for each alert at each step."""
    rules = [{key: value for key, value in rule.items() if key != "annotations"} for rule in RULES]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [{"name": "all", "rules": rules}]}))
    return tmp_path / "rules.yaml"


def promtool(*args):
    done = process.run([binaries.find("promtool"), *args], check=False, timeout=220)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.promtool
def test_each_fault_fires_its_own_alert_and_health_fires_none(tmp_path):
    """Each fault is simulated on an instance of its own."""
    instances = {name: (HEALTHY | fault, name) for name, fault in FAULTS.items()} | {
        "healthy": (HEALTHY, None),
        "defrag-follower": (HEALTHY | {"coordinator_defrag_failing{}": "1" + STEADY}, None),
    }
    instances |= {f"sqlite-{name}": (HEALTHY_SQLITE | fault, name) for name, fault in SQLITE_FAULTS.items()}
    for number, (fault, *alerts) in enumerate(DESTINATION_FAULTS):
        for required, alert in zip("10", alerts, strict=True):
            flag = {f"coordinator_store_required{{{FAR}}}": required + STEADY}
            instances[f"far-{number}-{required}"] = (HEALTHY | HEALTHY_DESTINATION | flag | fault, alert)
    assert {GONE, *(alert for _, alert in instances.values() if alert)} == {rule["alert"] for rule in RULES}
    series = [
        {"series": name.replace("{", f'{{job="c",instance="{instance}",'), "values": values}
        for instance, (metrics, _) in instances.items()
        for name, values in metrics.items()
    ]
    firing = {
        "expr": 'count by (alertname, instance) (ALERTS{alertstate="firing"})',
        "eval_time": f"{STEP * STEPS}s",
        "exp_samples": [
            {"labels": f'{{alertname="{alert}",instance="{instance}"}}', "value": 1}
            for instance, (_, alert) in instances.items()
            if alert
        ],
    }
    gone = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "1h"}
    gone["exp_samples"] = [{"labels": '{alertname="EtcdSnapshotCoordinatorDown"}', "value": 1}]
    cases = {
        "rule_files": [str(without_annotations(tmp_path))],
        "evaluation_interval": f"{STEP}s",
        "tests": [
            {"interval": f"{STEP}s", "input_series": series, "promql_expr_test": [firing]},
            {"interval": f"{STEP}s", "input_series": [], "promql_expr_test": [gone]},
        ],
    }
    (tmp_path / "cases.yaml").write_text(yaml.safe_dump(cases))
    promtool("check", "rules", MONITORING / "alerts.yaml")
    promtool("test", "rules", tmp_path / "cases.yaml")


def in_cluster(name, labels, metrics, info="1" + STEADY):
    """Return the input series of an instance in the cluster `name`, which has these target labels."""
    metrics = metrics | {f'coordinator_cluster_info{{cluster_name="{name}"}}': info}
    return [{"series": key.replace("{", f'{{job="c",{labels},'), "values": v} for key, v in metrics.items()]


def run_cases(tmp_path, *tests, rules=MONITORING / "alerts.yaml"):
    cases = {"rule_files": [str(rules)], "evaluation_interval": f"{STEP}s"}
    cases["tests"] = [{"interval": f"{STEP}s", **test} for test in tests]
    (tmp_path / "cases.yaml").write_text(yaml.safe_dump(cases))
    promtool("test", "rules", tmp_path / "cases.yaml")


def expect(expr, *labels, at=f"{STEP * STEPS}s", value=1):
    return {"expr": expr, "eval_time": at, "exp_samples": [{"labels": one, "value": value} for one in labels]}


@pytest.mark.promtool
def test_clusters_with_the_same_job_instance_and_name_do_not_mask_each_other(tmp_path):
    """So it is when each cluster's Prometheus writes to a central one, with the external label `cluster`."""
    journal = {
        "coordinator_journal_windows{}": "1" + STEADY,
        'coordinator_store_required{store="s3"}': "0" + STEADY,
    }
    series = in_cluster("etcd", 'instance="i",cluster="healthy"', HEALTHY | journal)
    for name, fault in FAULTS.items():
        info = "1 stale" if "up{}" in fault else "1" + STEADY
        series += in_cluster("etcd", f'instance="i",cluster="{name}"', HEALTHY | fault, info)
    firing = expect(
        'count by (alertname, cluster) (ALERTS{alertstate="firing"})',
        *(f'{{alertname="{name}",cluster="{name}"}}' for name in FAULTS),
    )
    test = {"input_series": series, "promql_expr_test": [firing]}
    run_cases(tmp_path, test, rules=without_annotations(tmp_path))


@pytest.mark.promtool
def test_clusters_in_one_job_are_told_apart_by_their_names(tmp_path):
    def journal(windows, required="1"):
        metrics = {"coordinator_journal_enabled{}": "1", f"coordinator_store_required{{{FAR}}}": required}
        metrics |= {
            "coordinator_journal_windows{}": windows,
            f"coordinator_journal_store_windows{{{FAR}}}": windows,
        }
        return HEALTHY | {name: value + STEADY for name, value in metrics.items()}

    left = dict.fromkeys(HEALTHY, "1 stale")
    series = [
        *in_cluster("good", 'instance="writer"', journal("1")),
        *in_cluster("good", 'instance="standby"', journal("0")),
        *in_cluster("good", 'instance="replaced"', left, "1 stale"),
        *in_cluster("bad", 'instance="bad"', journal("0")),
        *in_cluster("optional", 'instance="optional"', journal("0", required="0")),
        *in_cluster("federated", 'instance="federated"', {}),  # Its `up` is not passed on.
        *in_cluster("gone", 'instance="gone"', left, "1 stale"),
    ]
    firing = expect(
        'count by (alertname, instance) (ALERTS{alertstate="firing"})',
        *(f'{{alertname="EtcdJournalNotRestorable",instance="{one}"}}' for one in ("bad", "optional")),
        f'{{alertname="{JOURNAL}",instance="bad"}}',
        f'{{alertname="{FAILING}",instance="optional"}}',
        f'{{alertname="{GONE}"}}',
        at="1h",
    )
    [rule] = [rule for rule in RULES if rule["alert"] == JOURNAL]
    labels = {"job": "c", "instance": "bad", "store": "far", "cluster_name": "bad"}
    texts = {"cluster_name": "bad", "summary": "The journal in far is empty, lags, or failed a drill."}
    alert = {"exp_labels": rule["labels"] | labels, "exp_annotations": rule["annotations"] | texts}
    named = {"eval_time": "1h", "alertname": JOURNAL, "exp_alerts": [alert]}
    run_cases(tmp_path, {"input_series": series, "promql_expr_test": [firing], "alert_rule_test": [named]})


@pytest.mark.promtool
def test_the_dashboard_shows_only_the_chosen_cluster(tmp_path):
    used = set(re.findall(r"coordinator_\w+", " ".join(QUERIES))) - {"coordinator_cluster_info"}
    series = in_cluster("other", 'instance="i"', {f"{name}{{}}": RISING for name in used})

    def counts(cluster, *labels):
        chosen = (query.replace("$instance", ".+").replace("$cluster", cluster) for query in QUERIES)
        return [expect(f"count({query})", *labels, at="1h") for query in chosen]

    run_cases(tmp_path, {"input_series": series, "promql_expr_test": counts("mine") + counts("other", "{}")})


@pytest.mark.promtool
def test_the_dashboards_queries_are_valid(tmp_path):
    rules = [{"record": f"query:{number}", "expr": query} for number, query in enumerate(QUERIES)]
    (tmp_path / "queries.yaml").write_text(
        yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]})
    )
    promtool("check", "rules", tmp_path / "queries.yaml")


@pytest.mark.promtool
def test_the_metrics_follow_prometheus_conventions(exported):
    process.run([binaries.find("promtool"), "check", "metrics"], input=exported)


def test_rules_dashboard_and_docs_name_the_metrics_that_exist(exported):
    declared = set(re.findall(r"^# TYPE (coordinator_\w+)", exported, re.M))
    declared = {name for name in declared if not name.endswith("_created")}
    assert 'coordinator_cluster_info{cluster_name="n1"} 1.0' in exported
    used = set(re.findall(r"coordinator_\w+", " ".join([*QUERIES, *(rule["expr"] for rule in RULES)])))
    assert {re.sub("_(sum|count)$", "", name) for name in used} <= declared
    docs = (MONITORING.parents[1] / "docs" / "monitoring.md").read_text()
    assert [name for name in declared if f"`{name.removeprefix('coordinator_')}`" not in docs] == []
    assert [rule["alert"] for rule in RULES if rule["alert"] not in docs] == []
