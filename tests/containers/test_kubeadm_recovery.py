"""`coordinator recover` on a real kubeadm cluster, with the commands in docs/runbook.md.

The tests share one cluster, and each leaves it recovered and backed up. The last one leaves a single node.
"""

import re
import time

import pytest

from tests.containers.chart import SNAPSHOTS, STATE
from tests.containers.hosts import on_each
from tests.containers.kubeadm import BUCKET, ENCRYPTION, NODES
from tests.containers.recovery import DEADLINE, FOLDER, JOURNAL_INTERVAL, UNIT, Operator, documented
from tests.support import wait_until

pytestmark = [pytest.mark.containers, pytest.mark.timeout(3600)]

NEWEST_POINT = "recover plan --to plan.json\n"
# A write also waits for the upload of its segment, and the three hosts do not die in the same instant.
UPLOAD_SECONDS = 3
# Each kind of place that is searched for secrets, and a text that shows that it was read.
SIGNS = {
    "bucket": "age-encryption.org",
    "commands": "Step 1 of",
    "journald": "kubelet",
    "pod logs": "snapshot saved",
    "plan files": "start_revision",
    "progress records": "start_revision",
    "process arguments": "apply\0",
}


@pytest.fixture(scope="module")
def operator(cluster, bundle):
    operator = Operator(cluster, bundle)
    operator.set_up()
    return operator


def steps_in(output):
    return int(re.search(r"^Step \d+ of (\d+):", output, re.MULTILINE)[1])


def local_files(host):
    """The local snapshots and their sidecars, by inode, and the directory of the coordinator's state."""
    files = host.sh(f"find {SNAPSHOTS} -type f -name 'etcd-snapshot-*' -printf '%i %p\\n'").splitlines()
    assert files
    return {*files, host.sh(f"stat --format=%i {STATE}/.coordinator {STATE}/.metadata")}


def test_a_rollback_survives_a_kill_at_each_step_and_can_be_undone(operator, request):
    nodes = operator.cluster.nodes
    first = nodes[0]
    operator.kubectl("create configmap deleted-by-mistake")
    operator.wait_for_journal()
    point, really_waits = int(time.time()) + 1, request.config.option.exhaustive
    time.sleep(60 if really_waits else 2)  # "10 minutes ago" counts from whenever the command has started.
    operator.kubectl("delete configmap deleted-by-mistake --ignore-not-found")
    operator.kubectl("create configmap made-by-mistake")
    operator.wait_for_journal()
    command = documented("--at-time '10 minutes ago'")
    if really_waits:
        time.sleep(point + 600 - time.time())
    else:
        command = command.replace("10 minutes ago", time.strftime("%FT%TZ", time.gmtime(point)))
    files = on_each(nodes, local_files)

    output = operator.plan(command, "rollback.json")
    assert "deleted-by-mistake" in output and "made-by-mistake" in output

    def apply(host):
        return (operator.apply_with_kills if host is first else operator.apply)(host, "rollback.json")

    killed, output, _ = on_each(nodes, apply)
    # A step that takes a few milliseconds can end before the signal arrives.
    assert len(killed) > steps_in(output) // 2, killed
    assert operator.names("configmaps") == {"kube-root-ca.crt", "deleted-by-mistake"}
    operator.assert_recovered()
    operator.kubectl("create configmap after-the-rollback")

    on_each(nodes, operator.undo)
    assert operator.names("configmaps") == {"kube-root-ca.crt", "made-by-mistake"}
    operator.assert_recovered()
    assert all(before <= now for before, now in zip(files, on_each(nodes, local_files), strict=True))


def control_plane(host):
    """The process ids of etcd and the API server, and the checksums of their files."""
    return host.sh(
        "grep -lsxE 'etcd|kube-apiserver' /proc/[0-9]*/comm || true\n"
        "find /etc/kubernetes -type f -exec sha256sum {} +; ls -A /var/lib/etcd"
    )


def test_one_lost_member_needs_no_restore_and_the_printed_steps_replace_it(operator):
    cluster = operator.cluster
    first, second, lost = cluster.nodes
    address = cluster.addresses[lost.name]
    operator.destroy(lost)
    cluster.wait_for_api()
    before = on_each([first, second], control_plane)
    output = operator.succeed(first, documented(NEWEST_POINT))
    assert "no restore is needed" in output.lower()
    assert first.run("ls plan.json").returncode
    assert on_each([first, second], control_plane) == before

    (new,) = operator.empty_hosts({lost.name: address})
    operator.prepare(new)
    steps = output[output.index("# 1. ") :]
    join = first.sh(steps, timeout=DEADLINE).splitlines()[-1]
    new.write(f"{ENCRYPTION}/enc.yaml", first.sh(f"cat {ENCRYPTION}/enc.yaml"))
    new.sh(f"systemctl enable kubelet\n{join} --skip-phases=preflight", timeout=DEADLINE)
    operator.assert_recovered()


def destroy_while_writing(operator):
    """Destroy every node. Returns a namespace, and when each ConfigMap in it was acknowledged."""
    cluster, namespace = operator.cluster, f"writes-{int(time.time())}"
    operator.kubectl(f"create namespace {namespace}")
    on_each(cluster.nodes, operator.search.read)
    desk = cluster.workstation
    desk.sh(f"touch {namespace}; write-configmaps {namespace} >> {namespace} 2> writer.log &")
    enough = 3 * JOURNAL_INTERVAL * 5
    wait_until(lambda: int(desk.sh(f"wc -l < {namespace}")) > enough, "writes", DEADLINE, interval=1)
    cluster.destroy(*cluster.nodes)
    return namespace, {
        name: float(at) for name, at in map(str.split, desk.sh(f"cat {namespace}").splitlines())
    }


def assert_little_is_lost(operator, namespace, acknowledged):
    kept = operator.names(f"configmaps --namespace={namespace}")
    lost = [name for name in acknowledged if name not in kept]
    assert lost == list(acknowledged)[len(acknowledged) - len(lost) :]
    seconds = max(acknowledged.values()) - acknowledged[lost[0]] if lost else 0
    assert seconds <= JOURNAL_INTERVAL + UPLOAD_SECONDS
    return (
        f"{len(lost)} of {len(acknowledged)} acknowledged writes were lost, those of the last {seconds:.1f} s"
    )


def one_after_another(operator):
    *_, output = [operator.apply(host, "plan.json") for host in operator.cluster.nodes]
    return output


def all_at_once(operator):
    on_each(operator.cluster.nodes, lambda host: operator.apply(host, "plan.json"))


def with_kills(operator):
    for host in operator.cluster.nodes:
        assert operator.apply_with_kills(host, "plan.json")


def recover(operator, addresses, plan_command, apply, capsys):
    """Destroy the cluster and recover it on new hosts. Returns what `apply` returns.

    It prints the figures of docs/performance.md.
    """
    namespace, acknowledged = destroy_while_writing(operator)
    hosts = operator.empty_hosts(addresses)
    times = [time.monotonic()]
    on_each(hosts, operator.prepare)
    times.append(time.monotonic())
    operator.plan(plan_command, "plan.json")
    times.append(time.monotonic())
    output = apply(operator)
    operator.kubectl("get --raw=/readyz")
    times.append(time.monotonic())
    loss = assert_little_is_lost(operator, namespace, acknowledged)
    operator.assert_recovered()
    began, prepared, planned, ready = times
    with capsys.disabled():
        print(
            f"\n{len(hosts)} empty, {apply.__name__}: the API was ready after {ready - began:.0f} s (bundle "
            f"{prepared - began:.0f} s, plan {planned - prepared:.0f} s, apply {ready - planned:.0f} s), "
            f"the status protected after {time.monotonic() - began:.0f} s; {loss}"
        )
    return output


@pytest.mark.parametrize(
    "apply",
    [
        one_after_another,
        pytest.param(all_at_once, marks=pytest.mark.exhaustive),
        pytest.param(with_kills, marks=pytest.mark.exhaustive),
    ],
)
def test_three_empty_hosts_bring_the_cluster_back(operator, apply, capsys):
    recover(operator, dict(operator.cluster.addresses), documented(NEWEST_POINT), apply, capsys)


def test_one_empty_host_with_a_new_address_brings_the_cluster_back(operator, capsys):
    node, address = NODES[0], operator.cluster.address(21)
    command = f"NODE={node} NEW_ADDRESS={address}\n" + documented("$NEW_ADDRESS")
    output = recover(operator, {node: address}, command, one_after_another, capsys)
    assert operator.names("nodes") == set(NODES)
    operator.cluster.nodes[0].sh("set -o pipefail\n" + output[output.index("\n# ") :])  # What is left to do.
    assert operator.names("nodes") == {node}


@pytest.mark.exhaustive
def test_the_kit_brings_the_coordinators_own_unit_back(operator):
    cluster = operator.cluster
    (host,) = cluster.nodes
    cluster.kubectl("delete daemonset coordinator --cascade=foreground")
    operator.install_unit(host)
    operator.wait_for_backups(cluster.keys(FOLDER))
    addresses = dict(cluster.addresses)
    operator.destroy(host)
    (host,) = operator.empty_hosts(addresses)
    operator.prepare(host)
    operator.plan(documented(NEWEST_POINT), "plan.json")
    operator.apply(host, "plan.json")
    assert host.sh(f"systemctl is-enabled {UNIT}") == "enabled"
    operator.assert_recovered()


def texts_in_bucket(cluster, planted=""):
    """Every run of text in the bucket that is long enough to be a secret. Most other bytes are ciphertext."""
    return cluster.workstation.sh(
        f"set -o pipefail; dump-bucket {BUCKET} {planted} | LC_ALL=C grep -aoE '[ -~]{{12,}}'"
    )


def test_no_token_or_key_is_in_the_bucket_a_log_a_plan_or_a_command_line(operator):
    cluster, search = operator.cluster, operator.search
    host = cluster.nodes[0]
    on_each(cluster.nodes, search.read)
    search.add_text("bucket", texts_in_bucket(cluster))
    for place, sign in SIGNS.items():
        assert sign in search.texts[place], f"the search did not read the {place}"
        assert search.found_in(search.texts[place]) == set(), f"in the {place}"

    # The search does find each secret: in a kit that was opened, and in texts that are given one on purpose.
    operator.succeed(host, f"coordinator kit extract --node {host.name} --to opened")
    opened = search.found_in(host.sh("tar -c opened | base64 --wrap=0"))
    assert opened >= {"the at-rest key", f"a private key of {host.name}", "any PRIVATE KEY-----"}
    host.sh(
        f"logger {operator.password}\n"
        f"echo {operator.password} | tee leak.json {STATE}/recovery/leak /var/log/pods/leak\n"
        f"bash -c 'until grep -q $0 arguments; do sleep 1; done' {operator.password}\n"
        "journalctl --sync"
    )
    operator.succeed(host, "cat leak.json")
    search.read(host)
    search.add_text("bucket", texts_in_bucket(cluster, operator.password))
    search.secrets = {operator.password: "the workload's password"}
    for place in SIGNS:
        assert "the workload's password" in search.found_in(search.texts[place]), place
