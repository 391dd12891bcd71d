"""Looks at a k3s or RKE2 host before a recovery changes it, and records what the steps must know of it."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import PurePosixPath

from coordinator.config.server.discovery import DataDirectory
from coordinator.core.errors import CoordinatorError, PermanentError, UsageError, WarningText
from coordinator.core.names import node_of_member, token_hash
from coordinator.core.threads import in_thread
from coordinator.datastores.etcd.members import Member
from coordinator.recover.common import api_is_ready, is_below
from coordinator.recover.k3s import overrides
from coordinator.recover.k3s.instructions import install_command, not_tried, version_in
from coordinator.recover.k3s.server import KEYS, MANIFESTS, Server
from coordinator.recover.k3s.setup import ServerSetup, Values, items_in
from coordinator.recover.kubeadm.addresses import as_address
from coordinator.recover.plan import address_in, usable_urls
from coordinator.recover.procedure import HostState
from coordinator.recover.steps import JOIN_PORTS

_VERSION_SECONDS = 120  # k3s unpacks itself when it first runs.
# k3s 1.33.7 has etcd 3.5. Which release up to 1.33.13 was the first with 3.6 is not known.
_KNOWN_TO_HAVE_ETCD_3_6 = {"k3s": (1, 33, 13), "rke2": (1, 33, 11)}
_RANCHER_AGENT = "rancher-system-agent"
# A hardened server exits unless the kernel has these.
_KERNEL_SETTINGS = {
    "vm.overcommit_memory": "1",
    "vm.panic_on_oom": "0",
    "kernel.panic": "10",
    "kernel.panic_on_oops": "1",
}


async def inspect(server: Server) -> HostState:
    """Check the host and fill in the facts. An error that leaves nothing else to check is raised."""
    job, facts = server.job, server.facts
    setup = await find_server(server)
    peers = await in_thread(server.peers)
    own = None if server.is_empty else await peers.ask(job.host.address)
    facts["had-quorum"] = "yes" * bool(own and own.quorum)
    facts["left-out"] = json.dumps(left_out(server, own.members if own else ()))

    state = await check_host(server, setup)
    problems = [*await in_thread(list, _datastore_problems(server, setup)), *state.problems]
    warnings = list(state.warnings)
    if server.is_first:
        warnings += [
            WarningText(
                f"the plan leaves out {server.left_out[address]} at {address}, which still runs",
                "stop it for good, since the restore waits for that",
            )
            for address in await peers.answering(server.left_out)
        ]
    elif not peers.accesses:
        problems.append(
            PermanentError(
                "neither this host nor its kit has a client certificate for etcd in tls/etcd",
                "leave it out of the plan with --host, and join it as a new server afterwards",
            )
        )
    database = server.path("db/etcd/member/snap/db")
    return replace(
        state,
        database=database if await in_thread(database.exists) else None,
        is_empty=None if job.host.member else state.is_empty,
        etcd_access=next(iter(peers.accesses), None),
        etcd_port=peers.etcd_port,
        problems=problems,
        warnings=warnings,
    )


async def find_server(server: Server) -> ServerSetup:
    """Record where the server is and whether it runs, and return the settings that it will have."""
    facts = server.facts
    setup = await in_thread(_find_server, server)
    facts["was-active"] = "yes" * await server.is_started(facts["old-unit"])
    facts["was-enabled"] = "yes" * await server.job.machine.unit_is("enabled", facts["old-unit"])
    has_api = not server.is_empty and server.kubeconfig and await api_is_ready(server.kubeconfig)
    facts["had-api"] = "yes" * bool(has_api)
    return setup


async def check_host(server: Server, setup: ServerSetup) -> HostState:
    """Run the checks that are the same for every datastore. The result tells nothing of the database."""
    plan, state = server.job.plan, await in_thread(_check_files, server, setup)
    problems, warnings = list(state.problems), [not_tried(plan), *state.warnings]
    if plan.without_rancher and await server.is_started(_RANCHER_AGENT):
        problems.append(
            PermanentError(
                f"{_RANCHER_AGENT} runs here, and could start {server.kind} in the middle of the recovery",
                f"run on every node: systemctl disable --now {_RANCHER_AGENT}",
            )
        )
    etcd_version = ""
    try:
        etcd_version = await _check_version(server, setup, warnings)
    except CoordinatorError as error:
        problems.append(error)
    return replace(state, etcd_version=etcd_version, problems=problems, warnings=warnings)


def _find_server(server: Server) -> ServerSetup:
    """Decide whether the host is empty, and return the settings that its server will have. Blocking."""
    job, facts = server.job, server.facts
    setup = installed = server.read_setup()
    if job.kit and (job.replaces_cluster or not _data_of(server, installed).has_server_data):
        facts["empty"] = "yes"
        setup = server.read_setup(server.kit_files())
        setup = setup.with_settings(server.lost_flags(setup))
    ports = (setup.value("supervisor-port"), setup.value("https-listen-port")) if server.kind == "k3s" else ()
    facts["join-port"] = next((p for p in ports if p.isdigit() and int(p)), str(JOIN_PORTS[server.kind]))
    facts["api-server"] = "" if setup.is_on("disable-apiserver") else "yes"
    facts |= {"unit": setup.unit, "old-unit": installed.unit}
    facts |= {"config": setup.config, "data-dir": setup.data_directory}
    facts["old-data-dir"] = installed.data_directory
    if server.kind == "rke2":
        facts["killall"] = server.find_killall(installed.program) or ""
    return setup


def _data_of(server: Server, setup: ServerSetup) -> DataDirectory:
    return DataDirectory(server.job.machine.path(setup.data_directory))


def left_out(server: Server, listed: Iterable[Member]) -> dict[str, str]:
    """Return the old servers' nodes by the addresses that the plan does not use. `listed` are the members."""
    job, nodes = server.job, {m.hosts[0]: node_of_member(m.name) for m in listed if m.hosts and m.name}
    for member in job.kit.manifest.members if job.kit else ():
        nodes |= dict.fromkeys(map(address_in, usable_urls(member.peer_urls)), member.node)
    nodes |= job.plan.left_out | {host.old_address: host.node for host in job.plan.hosts if host.old_address}
    planned = {host.address for host in job.plan.hosts}
    return {address: node for address, node in nodes.items() if address not in planned}


def _check_files(server: Server, setup: ServerSetup) -> HostState:
    """Return the host's state as far as its files tell it. Blocking."""
    job, tokens, warnings = server.job, server.tokens(setup), list[str]()
    token = next(filter(server.opens_the_data, tokens), tokens[0] if tokens else "")
    lasting = server.lasting_settings(setup, token)
    own = server.configured_token(setup) or (server.read(server.path("token")) or b"").decode(
        errors="replace"
    )
    if own and token and token_hash(own) != token_hash(token) and not server.is_empty:
        warnings.append(
            WarningText(
                "this server's token is not the snapshot's, and the recovery goes back to the snapshot's",
                "give that to the agents too, or rotate it again afterwards",
            )
        )
    if lasting:
        path = overrides.drop_in_paths(setup.config, setup.unit, overrides.LASTING)[0]
        warnings.append(f"{path} will set {', '.join(lasting)}")
    if server.kind == "rke2" and server.is_empty:
        archives = job.machine.path(f"{setup.data_directory}/agent/images")
        if not (archives.is_dir() and any(archives.iterdir())):
            warnings.append(f"RKE2 must pull its images, since {setup.data_directory}/agent/images has none")
    problems = [*_settings_problems(server, setup, lasting), *_address_problems(server, setup, lasting)]
    problems += _host_problems(server, setup)
    try:
        if encryption := server.own_encryption(setup):
            warnings.append(f"{encryption[0]} gets {', '.join(encryption[2])} back, for reading only")
    except PermanentError as error:
        problems.append(error)
    if not token:
        problems.append(
            UsageError("neither this host nor its kit has the token", "give it with --token-file")
        )
    return HostState(
        database=None,
        is_empty=not _data_of(server, setup).has_server_data,
        disk=server.path("db"),
        token_hash=token_hash(token) if token else "",
        problems=problems,
        warnings=warnings,
        kit_paths=list(server.kit_files()) if server.is_empty else [],
        moves=[*server.database_paths, *map(server.path, (*KEYS, "token", *[MANIFESTS] * server.is_empty))],
    )


def _datastore_problems(server: Server, setup: ServerSetup) -> Iterator[CoordinatorError]:
    job, kind, data = server.job, server.kind, _data_of(server, setup)
    # A server that finds its embedded etcd on disk ignores datastore-endpoint, but not once that has moved.
    if setup.value("datastore-endpoint"):
        yield PermanentError(
            f"this {kind} has a datastore-endpoint, and a snapshot of etcd fits only its embedded etcd",
            "remove that setting if it is left over, or else restore that database from a backup of its own",
        )
    elif data.has_only_sqlite and not job.replaces_cluster:
        yield PermanentError(
            f"the plan is for etcd, and this {kind} runs on SQLite, as a new installation does once started",
            "if that data is not needed, add --replace-other-cluster, which moves it aside",
        )
    if bool(job.host.member) == setup.is_on("disable-etcd"):
        yield PermanentError(
            f"the plan has {job.host.node} {'with' if job.host.member else 'without'} an etcd member, "
            f"but its disable-etcd is {'on' if job.host.member else 'off'}",
            "correct that setting, or leave this host out of the plan with --host",
        )


def _settings_problems(server: Server, setup: ServerSetup, lasting: Values) -> Iterator[CoordinatorError]:
    job, temporary = server.job, overrides.drop_in_paths(setup.config, setup.unit, overrides.TEMPORARY)[0]
    ours = {*overrides.temporary_settings(setup, "", server.join_url), *lasting}
    for path, settings in setup.files.items():
        is_late = path.startswith(f"{setup.config}.d/") and PurePosixPath(path).stem > overrides.LASTING
        if is_late and path != temporary and (shared := ours & {key.removesuffix("+") for key in settings}):
            yield PermanentError(
                f"{path} sets {', '.join(sorted(shared))}, and would override the recovery's settings",
                "remove it, or give it a name that sorts earlier",
            )
    kit_config = job.kit.manifest.paths.get("server-config") if job.kit and server.is_empty else None
    if kit_config not in (None, setup.config):
        yield PermanentError(
            f"the old server read {kit_config}, but the unit here reads {setup.config}",
            f"add '--config {kit_config}' to the unit's ExecStart",
        )


def _address_problems(server: Server, setup: ServerSetup, lasting: Values) -> Iterator[CoordinatorError]:
    host, setup = server.job.host, setup.with_settings(server.lost_flags(setup))
    addresses = items_in(lasting.get("node-ip") or setup.settings.get("node-ip", []))
    if host.member and addresses and (addresses[0] != host.address or not as_address(addresses[0])):
        yield UsageError(
            f"the server's node-ip would be {addresses[0]}, but the plan has it at {host.address}",
            f"correct node-ip, or plan again with --host {host.node}=IP",
        )
    is_dual_stack = len({":" in network for network in items_in(setup.settings.get("cluster-cidr", []))}) > 1
    if is_dual_stack and "node-ip" in lasting and not any(map(server.job.machine.has_address, addresses[1:])):
        yield UsageError(
            f"the cluster is dual-stack, and node-ip would have no address of this host but {host.address}",
            f"write 'node-ip: {host.address},<the other address>' into {setup.config}.d/zz-node-ip.yaml",
        )


def _host_problems(server: Server, setup: ServerSetup) -> Iterator[CoordinatorError]:
    settings = server.job.settings
    moved = [*server.database_paths, *map(server.path, KEYS)]
    for directory in (settings.snapshot_directory, settings.state_directory):
        if is_below(str(server.job.machine.path(directory)), moved):
            yield UsageError(f"{directory} is in a directory that must be moved aside", "move it elsewhere")
    if server.facts.get("killall") == "":
        yield server.not_installed("rke2-killall.sh is neither beside rke2 nor on PATH")
    if server.kind == "rke2" and setup.value("profile") and not _has_user(server, "etcd"):
        yield PermanentError(
            f"RKE2's profile {setup.value('profile')} needs the user etcd, which this host lacks",
            "run: useradd -r -c 'etcd user' -s /sbin/nologin -M etcd -U",
        )
    if setup.value("profile").startswith("cis") or setup.is_on("protect-kernel-defaults"):
        found = {name: server.read(f"/proc/sys/{name.replace('.', '/')}") for name in _KERNEL_SETTINGS}
        wrong = [f"{k}={v}" for k, v in _KERNEL_SETTINGS.items() if found[k] not in (None, f"{v}\n".encode())]
        if wrong:
            yield PermanentError(
                f"this {server.kind} is hardened, and does not start with this host's kernel settings",
                f"run 'sysctl -w {' '.join(wrong)}', and keep them in /etc/sysctl.d",
            )


async def _check_version(server: Server, setup: ServerSetup, warnings: list[str]) -> str:
    """Refuse a server that is missing or too old. Return its etcd's version, if that may be too old.

    `--version` does not name the embedded etcd. A release that is not older than the cluster's has no older
    one.
    """
    plan, program = server.job.plan, server.job.machine.path(setup.program)
    if not await in_thread(os.access, program, os.X_OK):
        raise server.not_installed(f"its unit runs {setup.program}, which is not there")
    done = await server.job.machine.run([program, "--version"], timeout=_VERSION_SECONDS)
    if done.code or not (installed := version_in(done.output)):
        raise server.not_installed(f"'{setup.program} --version' gives no version")
    name, have = plan.distribution_version or plan.kubernetes_version, ".".join(map(str, installed))
    cluster = version_in(name)
    if installed[:2] < cluster[:2]:
        raise PermanentError(
            f"this host has {server.kind} {have}, and the data is from {name}",
            f"install the same minor version or a later one: {install_command(plan)}",
        )
    if cluster and installed >= cluster:
        return ""
    if cluster:
        its_etcd = ", and so may its etcd be" * (plan.datastore == "etcd")
        warnings.append(f"{server.kind} {have} is older than the cluster's {name}{its_etcd}")
    return "3.5" if installed < _KNOWN_TO_HAVE_ETCD_3_6[server.kind] else ""


def _has_user(server: Server, name: str) -> bool:
    """Whether /etc/passwd has the user."""
    return any(
        line.startswith(f"{name}:".encode()) for line in (server.read("/etc/passwd") or b"").split(b"\n")
    )
