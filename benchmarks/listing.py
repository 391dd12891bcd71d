"""`ls` and an idle reconcile over a full bucket and catalog, against plainly listing both."""

import asyncio
import contextlib
import json
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks import plain_listing
from benchmarks.history import fill_bucket, fill_catalog
from benchmarks.measure import Case, InvalidRunError, Options, interleaved, say
from benchmarks.plain_listing import PlainListing, Target
from benchmarks.report import Figure, Report, times_table
from coordinator.api.in_process import open_coordinator
from coordinator.app.coordinator import Coordinator
from coordinator.catalog.config_map_entries import SIZE_LIMIT
from coordinator.config.settings import load
from coordinator.core.logs import configure_logs
from coordinator.rig import process
from coordinator.rig.cluster import Rig
from coordinator.rig.instance import Instance
from coordinator.rig.kube import CONFIG_MAPS, RECORDS

MOST_TIMES = 3


def run(options: Options, directory: Path) -> Report:
    copies = options.copies
    with Rig(directory) as rig, asyncio.Runner() as loop, _in_process(rig, loop) as coordinator:
        loop.run(fill_bucket(rig, coordinator, copies))
        loop.run(fill_catalog(coordinator))
        configmap = _describe_configmap(rig, copies)
        service = _idle_service(rig, coordinator.settings.state_directory / "cache")
        target = _target(rig)
        plain = PlainListing(target)
        script = [sys.executable, "-P", plain_listing.__file__]
        reconciler = coordinator.reconciler
        assert reconciler
        counted = _expect("objects and records", [2 * copies, copies])
        locations = {record["spec"]["location"] for record in plain.records()}
        cases = [
            both_apart := Case(
                "Plain listing, as a process",
                lambda: json.loads(process.run(script, input=json.dumps(target), timeout=180).stdout),
                counted,
            ),
            alone := _ls("ls, no service", rig.instance("n1"), locations),
            served := _ls("ls, through a service", service, locations),
            both := Case("Plain listing, in process", plain.counts, counted),
            idle := Case(
                "Idle reconcile", lambda: loop.run(reconciler.reconcile()), _expect("differences", 0)
            ),
            objects := Case(
                "Objects alone, in process", lambda: len(plain.objects()), _expect("objects", 2 * copies)
            ),
        ]
        before = _versions(rig, plain)
        say("warming up")
        for case in cases:
            case.after(case.run())
        timings = interleaved(cases, options.runs)
        assert coordinator.catalog
        loop.run(coordinator.catalog.queue.flush())
        if changed := sorted({name for name, _ in before ^ _versions(rig, plain)}):
            raise InvalidRunError(f"{len(changed)} things were written while nothing changed: {changed[:3]}")

    ratio = timings.ratio
    return Report(
        f"{copies} copies, sidecars and records, {configmap}, medians of {options.runs} interleaved runs",
        [times_table(timings)],
        [
            Figure("ls, no service: against the process", ratio(alone, both_apart), at_most=MOST_TIMES),
            Figure("ls, service: against the process", ratio(served, both_apart), at_most=MOST_TIMES),
            Figure("Idle reconcile: against in process", ratio(idle, both), at_most=MOST_TIMES),
            Figure("ls, no service: against objects alone", ratio(alone, objects)),
            Figure("ls, service: against objects alone", ratio(served, objects)),
        ],
    )


@contextlib.contextmanager
def _in_process(rig: Rig, loop: asyncio.Runner) -> Iterator[Coordinator]:
    settings = rig.settings("n1", catalog="on")
    flags = {name: value if isinstance(value, bool) else str(value) for name, value in settings.items()}
    configure_logs("warning")
    stack = contextlib.AsyncExitStack()
    try:
        yield loop.run(stack.enter_async_context(open_coordinator(load(flags, {}).settings)))
    finally:
        loop.run(stack.aclose())


def _idle_service(rig: Rig, cache: Path) -> Instance:
    """On another node, so that n1's commands find no service.

    Its first reconcile is over, its next far off.
    """
    service = rig.instance("n2", etcd_snapshot_reconcile_interval="24h")
    shutil.copytree(cache, Path(service.settings["state-dir"], "cache"))
    service.start()
    process.wait_until(
        lambda: re.search(r"last_reconcile_timestamp_seconds [1-9]", service.get("/metrics").text),
        "the service's first reconcile",
        180,
        interval=0.5,
    )
    return service


def _target(rig: Rig) -> Target:
    s3, kube = rig.minio, rig.kube
    return Target(
        s3.url,
        s3.access_key,
        s3.secret_key,
        rig.bucket,
        f"{rig.folder}/",
        f"{kube.host}:{kube.port}",
        str(kube.identity.ca),
        kube.token,
        RECORDS,
    )


def _ls(name: str, instance: Instance, locations: set[str]) -> Case:
    def after(done: subprocess.CompletedProcess[str]) -> None:
        shown = [row.split()[1] for row in done.stdout.splitlines()[1:]]
        if done.returncode or sorted(shown) != sorted(locations):
            raise InvalidRunError(
                f"{name} showed {len(shown)} of {len(locations)} copies and exited with {done.returncode}: "
                f"{done.stderr}"
            )

    return Case(name, lambda: instance.run("ls"), after)


def _expect(what: str, wanted: object) -> Callable[[Any], None]:
    def check(found: object) -> None:
        if found != wanted:
            raise InvalidRunError(f"found {found} {what}, not {wanted}")

    return check


def _describe_configmap(rig: Rig, copies: int) -> str:
    """Raises unless it has every copy, or no room for two more."""
    sizes = [len(value.encode()) for value in rig.kube.config_map().values()]
    if len(sizes) != copies and sum(sizes) + 2 * max(sizes, default=0) <= SIZE_LIMIT:
        raise InvalidRunError(f"the ConfigMap has {len(sizes)} of {copies} entries, and room for more")
    return f"a ConfigMap of {len(sizes)} entries at {sum(sizes) / SIZE_LIMIT:.1%} of its limit"


def _versions(rig: Rig, plain: PlainListing) -> set[tuple[str, str]]:
    """Any write to the bucket, a record, the ConfigMap or an Event changes this."""
    configmap = rig.kube.call("GET", f"{CONFIG_MAPS}/k3s-etcd-snapshots")
    metadata = [item["metadata"] for item in (configmap, *plain.records(), *rig.kube.events())]
    return {(meta["name"], meta["resourceVersion"]) for meta in metadata} | {
        (item["Key"], str(item["LastModified"])) for item in plain.objects()
    }
