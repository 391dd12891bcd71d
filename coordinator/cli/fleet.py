"""Prints the result of `coordinator status --fleet` for people."""

from datetime import datetime, timedelta

from coordinator.cli.output import print_lines, print_table
from coordinator.core.readable import readable_span
from coordinator.status.fleet.models import ClusterStatus, Fleet

_COLUMNS = ("Verdict", "Newest-Good", "Last-Drill", "Journal-Lag", "Kit", "Kubernetes", "Etcd")
_UNSEARCHED_SHOWN = 5


def show_fleet(fleet: Fleet) -> None:
    """Print a row for each cluster, then the reasons by cluster, and then the count of each verdict."""
    clusters = fleet.clusters
    if clusters:
        has_names = any(cluster.name for cluster in clusters)
        print_table(
            ("Folder", *["Name"] * has_names, *_COLUMNS),
            ((_folder(one), *[one.name or "-"] * has_names, *_cells(one, fleet.time)) for one in clusters),
        )
    for cluster in clusters:
        if cluster.reasons:
            is_shared = sum(other.folder == cluster.folder for other in clusters) > 1
            which = f" ({cluster.name or cluster.cluster_uid or ', '.join(cluster.nodes)})" * is_shared
            lines = ["", f"{_folder(cluster)}{which}:"]
            for reason in cluster.reasons:
                lines.append(f"  {reason.level}: {reason.text}")
                lines += [f"    remedy: {reason.remedy}"] if reason.remedy else []
            print_lines(lines)
    if clusters:
        verdicts = [cluster.verdict for cluster in clusters]
        counts = ", ".join(f"{verdicts.count(verdict)} {verdict}" for verdict in sorted(set(verdicts)))
        print_lines(["", f"Clusters in {fleet.location}: {counts}."])
    else:
        print_lines([f"No cluster saves to {fleet.location}. Check etcd-s3-bucket and etcd-s3-folder."])
    if unsearched := fleet.unsearched:
        more = len(unsearched[_UNSEARCHED_SHOWN:])
        shown = ", ".join(
            name or "/" for name in unsearched[:_UNSEARCHED_SHOWN]
        ) + f" and {more} more" * bool(more)
        print_lines([f"Clusters may be missing, since the search reached its limits in: {shown}."])
        print_lines(["Set etcd-s3-folder to the folder that holds the clusters."])


def _folder(cluster: ClusterStatus) -> str:
    return cluster.folder or "/"


def _cells(cluster: ClusterStatus, now: datetime) -> tuple[str, ...]:
    """Return the cells under `_COLUMNS`. What the bucket does not show is "?"."""
    absent = "none" if cluster.nodes else "?"
    good = _age(cluster.newest_good, now) if cluster.newest_good else absent
    drill = cluster.last_drill
    lag = {"on": "empty", "off": "off", None: "?"}[cluster.journal]
    if cluster.journal_lag_seconds is not None:
        lag = _short(timedelta(seconds=cluster.journal_lag_seconds))
    return (
        cluster.verdict,
        good + ",overdue" * cluster.overdue,
        f"{_age(drill.time, now)},{drill.result}/{drill.depth}" if drill else absent,
        lag,
        cluster.kit or "?",
        cluster.distribution_version or cluster.kubernetes_version or "?",
        "sqlite" if cluster.datastore == "sqlite" else cluster.etcd_version or "?",
    )


def _age(time: datetime, now: datetime) -> str:
    return _short(max(now - time, timedelta(0)))


def _short(span: timedelta) -> str:
    return readable_span(span).replace(" ", "")  # So that each cell is one word for awk.
