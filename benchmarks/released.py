"""Saving with the present code, against saving with the released commit on the same servers."""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path

from benchmarks.data import cache_databases, grow_to
from benchmarks.measure import MB, Options, Timing, interleaved, say
from benchmarks.report import Figure, Report, table, times_table
from benchmarks.savers import Service
from coordinator.rig.cluster import Rig
from tests.released.versions import PRESENT, released

# Many short runs resolve a small difference better than a few long ones.
MEGABYTES = 50
RUNS = 20
MOST_TIME = 1.05
# What a service does after its reply must not be timed as part of the other version's save.
_REST_SECONDS = 0.5
# The services share a node, so a reconcile by one would remove the records of the others.
_NO_RECONCILE = {"etcd_snapshot_reconcile_interval": "24h"}
_CASES = {
    "One member, zip": (["n1"], True),
    "One member, no zip": (["n1"], False),
    "Three members, zip": (["n1", "n2", "n3"], True),
}


def run(options: Options, directory: Path) -> Report:
    old = released()
    with Rig(directory) as rig:
        size = grow_to(rig.etcd, options.megabytes)
        # With a service for each case, none is timed while it waits to patch the ConfigMap again.
        pairs = {
            name: [
                Service(rig, "n1", size, compress=compress, version=version, **_NO_RECONCILE).case(
                    f"{name}, {version.name}", nodes
                )
                for version in (old, PRESENT)
            ]
            for name, (nodes, compress) in _CASES.items()
        }
        spans: dict[str, list[tuple[float, float]]] = {c.name: [] for pair in pairs.values() for c in pair}
        for number in range(options.runs + 1):
            say(f"pass {number}/{options.runs}" if number else "a pass to warm up")
            cases = [case for pair in pairs.values() for case in (pair if number % 2 else pair[::-1])]
            timed = interleaved(cases, 1, rest=_REST_SECONDS, before=lambda: cache_databases(rig.etcd))
            for name, timing in timed.items() if number else ():
                spans[name] += timing.spans

    timings = {name: Timing(values) for name, values in spans.items()}
    ratios = {
        name: [a / b for a, b in zip(timings[new.name].seconds, timings[before.name].seconds, strict=True)]
        for name, (before, new) in pairs.items()
    }
    ratios["All cases"] = [ratio for values in ratios.values() for ratio in values]
    rows = [
        [name, str(len(values)), f"{statistics.median(values):.3f}", _interval(values)]
        for name, values in ratios.items()
    ]
    return Report(
        f"a database of {size / MB:.0f} MB, {options.runs} passes",
        [times_table(timings), table(["Case", "Pairs", "Median ratio", "95% confidence interval"], rows)],
        [
            Figure(f"{name}: time against {old.name}", statistics.median(values), at_most=MOST_TIME)
            for name, values in ratios.items()
        ],
    )


def _interval(values: Sequence[float]) -> str:
    """The range that holds the true median with at least 95% confidence, by the sign test."""
    count, rank = len(values), 0
    while 2 * sum(math.comb(count, below) for below in range(rank + 1)) <= 0.05 * 2**count:
        rank += 1
    ordered = sorted(values)
    return f"{ordered[rank - 1]:.3f} to {ordered[-rank]:.3f}" if rank else "too few pairs"
