"""The programs and keys that drills and restores need. Saving works without them."""

import asyncio
import os
from collections.abc import Sequence
from pathlib import Path

from coordinator.config.settings import Settings
from coordinator.model.errors import CoordinatorError
from coordinator.recovery.temporary.tools import find_etcd, find_restore_tool, minor_version
from coordinator.recovery.temporary.workspace import workspace
from coordinator.recovery.toolkit import Toolkit
from coordinator.service.check.findings import Finding, Status, Subject
from coordinator.service.check.keys import check_keys
from coordinator.stores.disks import disk_at

TOOLS = Subject("tools")


async def check_tools(settings: Settings, versions: Sequence[str]) -> list[Finding]:
    """`versions` are those of the members."""
    toolkit = await asyncio.to_thread(Toolkit.of, settings)
    needed = ".".join(map(str, max(map(minor_version, versions), default=())))
    # Whoever names a program counts on it.
    status: Status = "failed" if settings.etcd_binary else "warning"
    findings = []
    try:
        async with workspace(await disk_at(toolkit.work_directory).run(_existing_place, toolkit)) as space:
            try:
                path, version = await find_etcd(settings.etcd_binary, space, needed)
                findings.append(TOOLS.ok("etcd", f"{path}, version {version}"))
            except CoordinatorError as error:
                findings.append(TOOLS.error("etcd", error, "set etcd-binary", status))
            try:
                path = await find_restore_tool(settings.etcd_binary, space, needed)
                findings.append(TOOLS.ok("restore tool", str(path)))
            except CoordinatorError as error:
                findings.append(TOOLS.error("restore tool", error, "set etcd-binary", status))
    except CoordinatorError as error:
        findings.append(TOOLS.error("etcd", error, "set drill-dir to a writable directory", status))
    return findings + await check_keys(settings, toolkit)


def _existing_place(toolkit: Toolkit) -> Path:
    """Or the workspace would leave its parents behind."""
    return next(p for p in (toolkit.work_directory, *toolkit.work_directory.parents) if os.path.isdir(p))
