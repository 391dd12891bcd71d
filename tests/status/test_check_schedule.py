"""The checks of the schedule: its next runs, and the history that retention keeps."""

from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from coordinator.config.repositories import Policy
from coordinator.core.cron import parse_schedule
from coordinator.retention.policy import rounds_to_keep
from coordinator.status.check.schedule import check_schedules, shortest_history
from tests.support.checks import configured, having

NOW = datetime(2025, 3, 10, 13, 30, tzinfo=UTC)


def findings_for(cron, **more):
    flags = {"etcd-snapshot-schedule-cron": cron} | {name.replace("_", "-"): v for name, v in more.items()}
    findings, kept = check_schedules(configured(flags).settings, NOW)
    return having(findings, "ok", "warning"), kept


def test_a_cron_meant_as_every_five_hours_is_shown_for_what_it_is():
    found, _ = findings_for("TZ=Europe/Berlin * */5 * * *")
    assert (
        "Europe/Berlin runs next at 2025-03-10 15:00:00+01:00, 2025-03-10 15:01:00+01:00"
        in found["schedule: snapshots"].detail
    )
    warning = found["schedule: snapshots cron"]
    assert warning.status == "warning" and "'TZ=Europe/Berlin 0 */5 * * *'" in warning.remedy
    assert found["schedule: local history"].detail.endswith("5 rounds that span 4m")


def test_each_store_has_its_own_history():
    found, kept = findings_for("TZ=UTC 0 */12 * * *", etcd_s3_bucket="b", etcd_s3_retention=15)
    assert found["schedule: local history"].detail.endswith("5 rounds that span 2d") and kept == 5
    assert found["schedule: s3 history"].detail.endswith("15 rounds that span 7d")
    assert {finding.status for finding in found.values()} == {"ok"}


def test_no_schedule_and_no_retention_are_said():
    assert findings_for("off")[0]["schedule: snapshots"].status == "warning"
    assert findings_for("@daily", etcd_snapshot_retention=0)[1] is None


@pytest.mark.parametrize("cron", ["@every 1s", "@yearly"])
def test_a_huge_count_is_not_walked_to_its_end(cron):
    found, _ = findings_for(cron, etcd_snapshot_retention=10**9)
    assert "more than" in found["schedule: local history"].detail


@pytest.mark.parametrize("cron", ["0 */12 * * *", "30 2 * * 1-5", "@every 7h"])
@pytest.mark.parametrize("policy", [Policy(3, daily=7), Policy(2, 6, 3, 4), Policy(1, weekly=2, monthly=3)])
def test_the_history_is_what_retention_would_keep(cron, policy):
    schedule = parse_schedule(cron, UTC)
    ticks = [NOW - timedelta(days=100)]
    while len([tick for tick in ticks[-6:] if tick > NOW]) < 6:
        ticks.append(schedule.next_after(ticks[-1]))
    outcomes = []
    for end in range(len(ticks) - 6, len(ticks)):
        newest_first = ticks[end:0:-1]
        kept = rounds_to_keep([[SimpleNamespace(created=tick)] for tick in newest_first], policy)
        outcomes.append((ticks[end] - newest_first[max(kept)], len(kept)))
    history = shortest_history(schedule, policy, NOW)
    assert (history.span, history.rounds) == min(outcomes, key=lambda outcome: outcome[0])
