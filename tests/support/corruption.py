"""Corrupting one value on one etcd member, and raising etcd's alarms.

    damage = corrupt(etcd, "n2")    # n2 now serves damage.wrong for damage.key, and the others damage.right.
    damage.repair()

Use a cluster of your own. While an alarm is raised etcd fails its health check, so `start` would time out.
"""

import secrets
from dataclasses import dataclass

from aetcd import rpc

from coordinator.rig.etcd import LoopbackEtcd

_SECONDS = 30


@dataclass(frozen=True)
class Damage:
    """A key that one member serves with a wrong value, and the way to repair it."""

    etcd: LoopbackEtcd
    node: str
    key: bytes
    right: bytes
    wrong: bytes

    def repair(self):
        replace_value(self.etcd, self.node, self.wrong, self.right)


def corrupt(etcd, node, key="/corruption/value"):
    """Write a new value to all members, then change it on one. The member is restarted."""
    unique = secrets.token_hex(12)
    damage = Damage(etcd, node, key.encode(), f"right-{unique}".encode(), f"wrong-{unique}".encode())
    etcd.etcdctl("put", key, damage.right.decode())
    replace_value(etcd, node, damage.right, damage.wrong)
    return damage


def replace_value(etcd, node, old, new):
    """Stop a member, replace these bytes in its bbolt file with as many others, and start it again."""
    assert len(old) == len(new)
    member = etcd[node]
    etcd.etcdctl("get", "health", node=node)  # A linearizable read, so that it has applied every write.
    with etcd.channel(node) as channel:  # Hash commits, or the restart would take the value from the log.
        rpc.MaintenanceStub(channel).Hash(rpc.HashRequest(), timeout=_SECONDS)
    member.kill()
    path = member.data_dir / "member" / "snap" / "db"
    content = path.read_bytes()
    assert old in content, f"{old!r} is not in {path}"
    path.write_bytes(content.replace(old, new))
    member.start()


def member_id(etcd, node):
    with etcd.channel(node) as channel:
        return rpc.MaintenanceStub(channel).Status(rpc.StatusRequest(), timeout=_SECONDS).header.member_id


def raise_alarm(etcd, alarm, node=None):
    """Raise CORRUPT or NOSPACE for a node's member. With no node it names member 0, as etcd 3.4 does."""
    request = rpc.AlarmRequest(
        action=rpc.AlarmRequest.ACTIVATE, memberID=member_id(etcd, node) if node else 0, alarm=alarm
    )
    with etcd.channel(node) as channel:
        rpc.MaintenanceStub(channel).Alarm(request, timeout=_SECONDS)


def clear_alarms(etcd):
    with etcd.channel() as channel:
        stub = rpc.MaintenanceStub(channel)
        for alarm in stub.Alarm(rpc.AlarmRequest(action=rpc.AlarmRequest.GET), timeout=_SECONDS).alarms:
            request = rpc.AlarmRequest(
                action=rpc.AlarmRequest.DEACTIVATE, memberID=alarm.memberID, alarm=alarm.alarm
            )
            stub.Alarm(request, timeout=_SECONDS)
