"""Builds the steps that follow a restore or a rescue, as lines for a shell. No line ever holds a secret.

docs/restore-by-hand.md shows the same lines and gives the reasons, and a test keeps the two equal. Commands
that must not go on after a failure are printed in a subshell with `set -e`, which also holds when pasted.
"""

import shlex
import textwrap
from collections.abc import Sequence
from pathlib import Path

from coordinator.config.directory import unlisted_beside
from coordinator.core.errors import UsageError
from coordinator.core.names import Distribution
from coordinator.core.sqlite_files import SIDE_SUFFIXES
from coordinator.host.installation import KUBEADM_MANIFESTS, KubeadmMember, ServerService
from coordinator.restore.data_directory import DataDirectoryLayout

UNITS = {"k3s": "k3s", "rke2": "rke2-server"}
JOIN_PORTS = {"k3s": 6443, "rke2": 9345}
# Where the installers put a unit's own environment file. RKE2's place depends on the way it was installed.
_UNIT_DIRECTORIES = {
    "k3s": ("/etc/systemd/system",),
    "rke2": ("/usr/lib/systemd/system", "/usr/local/lib/systemd/system", "/opt/rke2/lib/systemd/system"),
}
_DROP_IN = "zz-restore.yaml"  # Drop-ins count in the order of their names, and the last one wins.
_OUR_UNIT = "etcd-snapshot-coordinator"
_RESTART_COORDINATOR = (
    f"systemctl restart {_OUR_UNIT} || true",
    "# With the Helm chart, run: kubectl -n kube-system rollout restart daemonset/coordinator",
)
# Moves the SQLite database $db, and the files that SQLite keeps beside it, into a new directory.
_MOVE_SQLITE_ASIDE = (
    'old=$(mktemp -d "$db.before-restore-XXXXXX")',
    f'for file in "$db"{{,{",".join(SIDE_SUFFIXES)}}}; '
    'do if [ -e "$file" ]; then mv "$file" "$old"; fi; done',
)


def require_outside_etcd_data(path: Path, server_directory: Path) -> None:
    """Raise `UsageError` if `path`, the file to restore to, is inside the server's `db/etcd`. Blocking.

    The k3s or RKE2 server moves that directory away before it reads the snapshot, so it would not find the
    file.
    """
    if path.resolve().is_relative_to((moved := server_directory / "db" / "etcd").resolve()):
        raise UsageError(
            f"{path} is inside {moved}, which the server moves away before it reads the snapshot",
            "name a file elsewhere, like /root/restored.db",
        )


def steps_for_file(
    path: Path,
    distribution: Distribution,
    server_directory: Path,
    token_file: Path | None,
    *,
    config: Path | None = None,
    own_directories: Sequence[Path] = (),
    service: ServerService | None = None,
    sqlite_file: Path | None = None,
) -> list[str]:
    """Return the shell lines that restore a k3s or RKE2 cluster from the snapshot of etcd at `path`.

    `server_directory` is like /var/lib/rancher/k3s/server. `token_file` holds the server token, if such a
    file is known. `config` is the server's config.yaml, and `service` its systemd unit; the usual ones are
    assumed if they are None. `own_directories` hold the coordinator's snapshots and state, which must stay in
    place when the steps move a server's old data away. `sqlite_file` is its database, if it is on SQLite.
    """
    service = service or ServerService(UNITS[distribution])
    unit, data = _quote(service.name), server_directory.parent
    drop_in = Path(f"{config or f'/etc/rancher/{distribution}/config.yaml'}.d", _DROP_IN)
    custom = data != Path("/var/lib/rancher", distribution)
    if distribution == "k3s":
        stop_pods = comment(
            "If the coordinator runs as a pod, k3s-killall.sh stops it, with every other pod there."
        )
    else:
        stop_pods = [
            *comment("etcd's static pod outlives the unit. This stops it, and every other pod there."),
            f"RKE2_DATA_DIR={_quote(data)} rke2-killall.sh" if custom else "rke2-killall.sh",
        ]
    return [
        *comment(
            f"Run these steps as root, in bash. A new host needs {distribution} installed but not started, "
            "in the cluster's minor version or a later one, with the cluster's "
            f"configuration{f' and data-dir {_quote(data)}' if custom else ''}. Wherever a server's "
            "configuration, unit or environment file gives a token, it must be the one from the time of "
            "the snapshot."
        ),
        *step(f"1. On every server, stop the coordinator and {distribution}."),
        f"systemctl stop {_OUR_UNIT} || true",
        f"systemctl stop {unit}",
        *stop_pods,
        *_command_step(distribution, service),
        *_reset_steps(path, distribution, service, server_directory, token_file, drop_in, sqlite_file),
        *_join_steps(distribution, unit, server_directory, own_directories, drop_in),
        *step(
            "6. On every server, once all are Ready, remove the temporary settings and restart the "
            "coordinator, whose mounts still lead to the directories that were moved."
        ),
        f"rm {_quote(drop_in)}",
        *_RESTART_COORDINATOR,
        *step(
            f"7. Restart {distribution}-agent on each agent, and delete the Nodes that no longer exist. "
            f"Remove {_quote(path)}, which holds every Secret."
        ),
    ]


def _command_step(distribution: Distribution, service: ServerService) -> list[str]:
    """Return the step that sets SERVER to the command with which the unit starts the server."""
    why = "The reset needs the unit's flags: without --node-ip, for example, it records a wrong peer URL."
    show = f"systemctl cat {_quote(service.name)}"
    if service.command:
        text = f"2. On this server, which must run etcd, set SERVER to the unit's command. {why}"
        return [
            *step(f"{text} If '{show}' shows Environment= variables, export them."),
            f"SERVER=({shlex.join(service.command)})",
        ]
    return [
        *step(
            f"2. Choose one etcd server, which has the restored file. {why} Show the unit, export its "
            "Environment= variables and those of any EnvironmentFile= that step 3 does not name, and set "
            "SERVER to its whole ExecStart, like this:"
        ),
        f"#   SERVER=(/usr/local/bin/{distribution} server --node-ip 10.0.0.1)",
        show,
    ]


def _reset_steps(
    path: Path,
    distribution: Distribution,
    service: ServerService,
    server: Path,
    token_file: Path | None,
    drop_in: Path,
    sqlite_file: Path | None,
) -> list[str]:
    """Return steps 3 and 4, which reset one server to the restored file and start it."""
    variable, token = f"{distribution.upper()}_TOKEN", server / "token"
    # The reset ignores token-file, and the service that starts after it reads the file in the data directory.
    give_token = [f'export {variable}="$(cat {_quote(token)})"']
    if not token_file:  # On a new host the reset would make up a token, and write it over that file.
        give_token = [
            f'if [ -z "${{{variable}:-}}" ] && [ -s {_quote(token)} ]; then',
            f"  {give_token[0]}",
            "fi",
        ]
    give_token[:0] = _install_token(token_file, server)
    reset = "3. On that server, restore the file. The reset refuses a server URL, so this blanks it."
    if not token_file:
        reset += (
            f" It needs the token in 'token:', --token, {variable} or {_quote(token)}; token-file does not "
            "count. On a new host, write the token to that file first."
        )
    if distribution == "rke2":
        reset += (
            " It starts etcd's pod, so RKE2's images must be at hand. A hardened profile needs the user etcd."
        )
    leave_sqlite, no_endpoint = [], ""
    if sqlite_file:
        reset += (
            " This server is on SQLite and the snapshot is of etcd, so this also moves the SQLite database "
            "aside, which the server might copy over the restored data. Remove any datastore-endpoint from "
            "its settings."
        )
        leave_sqlite = [f"db={_quote(sqlite_file)}", 'mkdir -p "${db%/*}"', *_MOVE_SQLITE_ASIDE]
        no_endpoint = " --datastore-endpoint="
    return [
        *step(reset),
        *stopping_at_failure(
            ': "${SERVER[@]:?set it as step 2 says}"',
            f"mkdir -p {_quote(drop_in.parent)}",
            f"echo 'server: \"\"' > {_quote(drop_in)}",
            f"for file in {' '.join(_environment_files(distribution, service))}; do",
            '  if [ -e "$file" ]; then set -a; . "$file"; set +a; fi',
            "done",
            *give_token,
            *leave_sqlite,
            f'"${{SERVER[@]}}" --server={no_endpoint} --cluster-reset --etcd-s3=false \\',
            f"  --cluster-reset-restore-path={_quote(path.absolute())}",
        ),
        *step(
            "4. Go on only if it logged that the cluster membership has been reset; its exit code does not "
            "tell. Start that server, and wait until 'kubectl get nodes' answers."
        ),
        f"systemctl start {_quote(service.name)}",
    ]


def _install_token(token_file: Path | None, server: Path) -> list[str]:
    """Return the commands that put the token into the server's directory, unless it is there or not known."""
    if not token_file or token_file.absolute() == server / "token":
        return []
    return [
        f"mkdir -p -m 700 {_quote(server)}",
        f"install -m 600 --backup=numbered {_quote(token_file.absolute())} {_quote(server / 'token')}",
    ]


def _environment_files(distribution: Distribution, service: ServerService) -> list[str]:
    """Return the unit's environment files, or else the usual places, quoted for the shell."""
    if service.environment_files:
        return [_quote(file) for file in service.environment_files]
    unit = _quote(service.name)
    return [
        f"/etc/default/{unit}",
        f"/etc/sysconfig/{unit}",
        *(
            f"{folder}/{unit}{'.service' if distribution == 'k3s' else ''}.env"
            for folder in _UNIT_DIRECTORIES[distribution]
        ),
    ]


def _join_steps(
    distribution: Distribution, unit: str, server: Path, own_directories: Sequence[Path], drop_in: Path
) -> list[str]:
    """Return step 5, in which each other server moves its old data away and joins the restored one."""
    database = server / "db"
    inside = [path.relative_to(database).parts[0] for path in own_directories if database in path.parents]
    usual = ["snapshots", unlisted_beside(Path("snapshots")).name, ".metadata", ".coordinator"]
    kept = [name for name in dict.fromkeys([*usual, *inside]) if name != "etcd"]
    settings = [
        f'"server: https://${{RESTORED:?set it as step 5 says}}:{JOIN_PORTS[distribution]}"',
        *(["'cluster-init: false'"] if distribution == "k3s" else []),
        '"token-file: $PWD/token"',
    ]
    return [
        *step(
            "5. On each other server in turn, those with etcd first: set RESTORED to the restored server's "
            f"address, and copy its {_quote(server / 'token')} to the same place here. Remove any --server "
            "or --cluster-init from the unit's ExecStart. This moves the old data and certificates aside, "
            "and keeps the local snapshots and the coordinator's state. Wait until the Node is Ready and, "
            "if it runs etcd, has the condition EtcdIsVoter."
        ),
        *stopping_at_failure(
            f"cd {_quote(server)}",
            "[ -s token ] || { echo 'copy the token first' >&2; exit 1; }",
            f"mkdir -p {_quote(drop_in.parent)}",
            f"printf '%s\\n' {settings[0]} \\",
            f"  {' '.join(settings[1:])} > {_quote(drop_in)}",
            "old=$(mktemp -d before-restore-XXXXXX)",
            'for name in db tls cred; do if [ -e "$name" ]; then mv "$name" "$old"; fi; done',
            "mkdir -m 700 db",
            f"for name in {shlex.join(kept)}; do",
            '  if [ -e "$old/db/$name" ]; then mv "$old/db/$name" db; fi',
            "done",
            "systemctl daemon-reload",
            f"systemctl start {unit}",
        ),
    ]


def steps_for_sqlite(
    path: Path,
    distribution: Distribution,
    server_directory: Path,
    token_file: Path | None,
    *,
    service: ServerService | None = None,
    sqlite_file: Path | None = None,
) -> list[str]:
    """Return the shell lines that start a server on the copy of SQLite at `path`.

    The arguments are those of `steps_for_file`. The server may be on etcd now, and then leaves it.
    """
    unit, token = _quote(service.name if service else UNITS[distribution]), server_directory / "token"
    database = sqlite_file or server_directory / "db" / "state.db"
    ask_for_token = (
        f" First write the token of the snapshot's time to {_quote(token)}; on a new host, create that "
        "directory with mode 700. If there is a recovery kit, 'coordinator kit extract' gives the token."
    ) * (token_file is None)
    return [
        *comment(
            f"This is a SQLite database. Run these steps on the server as root, in bash. A new host needs "
            f"{distribution} installed but not started, in the cluster's minor version or a later one, with "
            "the old host's name, configuration and /etc/rancher/node/password. Wherever the configuration, "
            "the unit or an environment file gives a token, it must be the one from the time of the snapshot."
        ),
        *step(
            f"1. Stop the coordinator and {distribution}. If the cluster has moved to etcd since, stop its "
            "other servers too, and keep them from starting on their old data."
        ),
        f"systemctl stop {_OUR_UNIT} || true",
        f"systemctl stop {unit}",
        *step(
            f"2. Remove cluster-init, server and {distribution.upper()}_URL from the configuration, the unit "
            "and its environment files, or the server would use etcd. If it has a datastore-endpoint, that "
            "must name the file that step 3 calls db."
        ),
        "systemctl daemon-reload",
        *step(
            "3. Move the old database aside together with its -wal and -shm, which would corrupt the "
            "restored one, and put that in its place. This also moves any data of etcd, and the "
            "certificates, which the server writes anew from the snapshot. Copy back any file of your own "
            "in tls or cred."
            f"{ask_for_token}"
        ),
        *stopping_at_failure(
            *_install_token(token_file, server_directory),
            f"[ -s {_quote(token)} ] || {{ echo 'write the token first' >&2; exit 1; }}",
            f"db={_quote(database)}",
            f'install -D -m 600 {_quote(path.absolute())} "$db.restored"',
            *_MOVE_SQLITE_ASIDE,
            'mv "$db.restored" "$db"',
            f"cd {_quote(server_directory)}",
            "old=$(mktemp -d before-restore-XXXXXX)",
            'for name in db/etcd tls cred; do if [ -e "$name" ]; then mv "$name" "$old"; fi; done',
        ),
        *step("4. Start the server, and wait until 'kubectl get nodes' answers."),
        f"systemctl start {unit}",
        *step("5. Restart the coordinator, whose mounts may still lead to what was moved."),
        *_RESTART_COORDINATOR,
        *step(
            f"6. Restart {distribution}-agent on each agent, and delete the Nodes that no longer exist."
            + f" Remove {_quote(path)}, which holds every Secret." * (path.resolve() != database.resolve())
        ),
    ]


def steps_under_rancher(path: Path, server_directory: Path, name: str) -> list[str]:
    """Return the steps that have Rancher restore its cluster from the snapshot file at `path`.

    They copy the file into the server's `db/snapshots` as `name`, which the user then picks in Rancher.
    """
    database = server_directory / "db"
    return [
        *comment(
            "Rancher manages this cluster and runs the restore itself, so do not run --cluster-reset by "
            "hand. It deletes db/etcd before it opens the snapshot, and looks for a local one only in "
            "db/snapshots."
        ),
        *step("1. As root on one etcd node, which has the restored file, put it where Rancher looks."),
        f"mkdir -p -m 700 {_quote(database / 'snapshots')}",
        f"install -m 600 {_quote(path)} {_quote(database / 'snapshots' / name)}",
        *step(
            f"2. In Rancher, open Cluster Management, the cluster and Snapshots, and restore {name}, etcd "
            "only. A cluster that is down cannot list a new file. Then edit the cluster's YAML instead: "
            "under spec.rkeConfig.etcdSnapshotRestore, set name to that name, and raise generation by one. "
            "Rancher accepts a name without a record only if this node is the cluster's only etcd node."
        ),
        *step(
            f"3. Restart the coordinator on every server. Remove {_quote(path)}, which holds every Secret."
        ),
        *_RESTART_COORDINATOR,
        *step(
            "If Rancher itself is lost, or refuses the name because there are several etcd nodes, stop "
            "rancher-system-agent on every node, and run this command "
            "again with --without-rancher and another --to. It then prints the steps for a restore by hand."
        ),
    ]


def steps_for_directories(layout: DataDirectoryLayout, kubeadm: KubeadmMember | None = None) -> list[str]:
    """Return the steps that start a cluster on restored directories. `kubeadm` is this host's member."""
    steps = _kubeadm_steps(layout, kubeadm or KubeadmMember())
    if kubeadm:
        return steps
    steps += step(
        "Without kubeadm, do this instead. Stop every API server and every old member. Start each new member "
        "with its usual flags and these, and then the API servers. Restart the controllers and kubelets."
    )
    for subdirectory, member in layout.members.items():
        flags = [f"--name={member.name}", f"--data-dir={layout.directory / subdirectory}"]
        steps.append(shlex.join(["etcd", *flags, f"--initial-advertise-peer-urls={member.peer_urls}"]))
    return steps


def _kubeadm_steps(layout: DataDirectoryLayout, own: KubeadmMember) -> list[str]:
    manifests, stopped = KUBEADM_MANIFESTS, KUBEADM_MANIFESTS.with_name("manifests.stopped")
    others = "{kube-apiserver,kube-controller-manager,kube-scheduler}.yaml"
    return [
        *comment(
            "With kubeadm, run these steps as root, in bash, on every control-plane host. Finish each step "
            "on all hosts before the next. Each host needs its own restored directory, made from the same "
            "snapshot with the same members, cluster token and revision. A new host first needs "
            "/etc/kubernetes and the kubelet's configuration from the old one."
        ),
        *_mismatch_warning(layout, own),
        *step(
            "1. Stop the control plane. An API server that is left running can crash on the restored data."
        ),
        f"mkdir -p {stopped}",
        f"mv {manifests}/{others} \\",
        f"  {manifests}/etcd.yaml {stopped}",
        "until left=$(crictl ps -q --name '^(etcd|kube-apiserver)$') && [ -z \"$left\" ]; do sleep 1; done",
        *_swap_steps(layout, own.data_directory),
        *step("3. Start etcd."),
        f"mv {stopped}/etcd.yaml {manifests}",
        "systemctl start kubelet",
        *step("4. Wait for quorum, and start the rest. Restart the kubelet on the workers too."),
        f"until curl -fsS -m 5 --noproxy '*' {_quote(own.metrics_url + '/health')}; do sleep 1; done",
        f"mv {stopped}/{others} \\",
        f"  {manifests}",
        "systemctl restart kubelet",
        *_RESTART_COORDINATOR,
    ]


def _mismatch_warning(layout: DataDirectoryLayout, own: KubeadmMember) -> list[str]:
    """Return a warning, as shell comments, if no restored directory is for `own`, this host's member."""
    made = {(member.name, member.peer_urls) for member in layout.members.values()}
    if not (own.name and own.peer_urls) or (own.name, own.peer_urls) in made:
        return []
    flags = shlex.join(["--name", own.name, "--initial-cluster", f"{own.name}={own.peer_urls}"])
    warning = comment(
        f"WARNING: this host's etcd.yaml has the member {own.name} at {own.peer_urls}, and what was "
        "restored is not for that member. For this host, restore again with these flags, adding any other "
        "members:"
    )
    return [*warning, f"#   {flags}"]


def _swap_steps(layout: DataDirectoryLayout, data: Path) -> list[str]:
    """Return step 2 for kubeadm, which puts the restored data into etcd's data directory `data`."""
    if "" in layout.members and layout.directory == data:
        return step("2. The restored data is already in etcd's data directory.")
    text = "2. Move the old data aside, and the restored data into its place."
    restored = _quote(layout.directory / "member")
    if "" not in layout.members:
        text += (
            f" First copy {_quote(layout.directory)} to each host, and set NAME to that host's member: "
            f"{', '.join(layout.members)}."
        )
        restored = f'{_quote(layout.directory)}/"${{NAME:?set it as step 2 says}}"/member'
    # Only `member` moves, since the directory may be a mount point, or hold snapshots or the restored data.
    return step(text) + stopping_at_failure(
        f"ls -d {restored}",
        f"mkdir -p -m 700 {_quote(data)}",
        f"if [ -e {_quote(data / 'member')} ]; then",
        f'  mv {_quote(data / "member")} "$(mktemp -d {_quote(f"{data}.before-restore-XXXXXX")})"',
        "fi",
        f"mv {restored} {_quote(data)}",
    )


def steps_after_rescue(path: Path, source: Path, revision: int, kubeadm: KubeadmMember | None) -> list[str]:
    """Return the shell lines that run `restore` on the file at `path`, which `rescue` has written.

    `source` is the etcd data directory that was rescued, and its path tells k3s and RKE2 from other setups.
    `revision` is printed as --bump-to, so that every host starts at the same revision. `kubeadm` is this
    host's member, if known.
    """
    restore = ["coordinator", "restore", str(path)]
    to_file = [*restore, "--to", str(path.with_name("restored.db"))]
    if source.parent.parts[-2:] == ("server", "db"):
        data = source.parents[2]
        kind = ["--distribution", data.name] if data.name in UNITS else []
        place = [] if kind and data.parent == Path("/var/lib/rancher") else ["--data-dir", str(data)]
        return [shlex.join([*to_file, *kind, *place])]
    own = kubeadm or KubeadmMember()
    name = _quote(own.name) if own.name else '"${NAME:?}"'
    to_directory = [
        *comment(
            "With kubeadm or plain etcd, copy the file to every etcd host. Run this on each, with that "
            "host's member as --name, and CLUSTER set to all members, like "
            "cp1=https://10.0.0.1:2380,cp2=https://…:"
        ),
        f"{shlex.join([*restore, '--to-data-dir', f'{own.data_directory}.new'])} --name {name} \\",
        f'  --initial-cluster "${{CLUSTER:?}}" --bump-to {revision} '
        f"--initial-cluster-token restore-{revision}",
    ]
    if kubeadm:
        return to_directory
    return [*to_directory, "# With k3s or RKE2, run this instead:", shlex.join(to_file)]


def step(text: str) -> list[str]:
    """Begin a step: an empty line, and its explanation as a comment."""
    return ["", *comment(text)]


def comment(text: str) -> list[str]:
    """Return the text as lines of a shell comment."""
    lines = textwrap.wrap(text, 108, break_long_words=False, break_on_hyphens=False)
    return [f"# {line}" for line in lines]


def stopping_at_failure(*commands: str) -> list[str]:
    """Wrap commands in a subshell that ends at the first one that fails."""
    return ["(", "  set -e", *(f"  {command}" for command in commands), ")"]


def _quote(value: Path | str) -> str:
    return shlex.quote(str(value))
