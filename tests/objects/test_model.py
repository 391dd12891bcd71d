"""Naming and selecting objects, choosing what to undelete, and editing their protobuf."""

import random

import pytest

from coordinator.core.errors import PermanentError
from coordinator.datastores.protobuf import Message
from coordinator.datastores.stored_objects import decode
from coordinator.objects.selection import OTHER, Ref, Selection, is_kind
from coordinator.objects.undelete_plan import When, deleted_with_namespace


@pytest.mark.parametrize(
    ("key", "ref"),
    [
        (b"/registry/secrets/shop/a.b", ("shop", "secrets", "a.b")),
        (b"/registry/namespaces/shop", ("", "namespaces", "shop")),
        (b"/registry/services/specs/shop/web", ("shop", "services", "web")),
        (b"/registry/services/endpoints/shop/web", ("shop", "endpoints", "web")),
        (b"/registry/minions/n1", ("", "nodes", "n1")),
        (b"/registry/ingress/shop/web", ("shop", "ingresses", "web")),
        (b"/registry/a.example/widgets/shop/w", ("shop", "widgets.a.example", "w")),
        (b"/registry/a.example/widgets/w", ("", "widgets.a.example", "w")),
        (b"/bootstrap/abc", ("", OTHER, "/bootstrap/abc")),
        (b"/registry/health", ("", OTHER, "/registry/health")),
        (b"\xff", ("", OTHER, "\\xff")),
    ],
)
def test_a_key_names_its_object(key, ref):
    assert Ref.of_key(key) == Ref(*ref)


@pytest.mark.parametrize(
    ("kind", "resource", "fits"),
    [
        ("deploy", "deployments", True),
        ("deployments.apps", "deployments", True),
        ("ingress.networking.k8s.io", "ingresses", True),
        ("networkpolicy", "networkpolicies", True),
        ("widget", "widgets.a.example", True),
        ("widgets.v1beta1.a.example", "widgets.a.example", True),
        ("widgets.b.example", "widgets.a.example", False),
        ("services.serving.knative.dev", "services", False),
        ("service", "serviceaccounts", False),
    ],
)
def test_kinds_are_written_as_in_kubectl(kind, resource, fits):
    assert is_kind(kind, resource) == fits


def test_a_built_in_kind_and_a_custom_one_of_the_same_name_can_each_be_named():
    refs = [Ref("a", "services", "web"), Ref("a", "services.serving.knative.dev", "web")]
    assert Selection("a").meant_by(("service", "web"), refs) == refs[:1]
    assert Selection("a").meant_by(("service.serving.knative.dev", "web"), refs) == refs[1:]


@pytest.mark.parametrize(
    ("seconds", "back", "expected"),
    [
        ({"old": 99, "ns": 100, "a": 101, "b": 900}, None, "ns a b"),
        ({"old": 1, "a": 100, "b": 150, "c": 200}, None, "a b c"),
        ({"old": 1, "a": 100, "ns": 110, "kube-root-ca.crt": 111}, None, "a ns kube-root-ca.crt"),
        ({"old": 1, "ns": 100}, None, "ns"),
        ({"a": 100, "pod": 900}, None, "a pod"),
        ({"old": 99, "ns": 100, "a": 101}, 200, "ns a"),
        ({"ns": 100, "old": 101, "a": 900}, 200, "a"),
    ],
    ids=["whole", "burst", "emptied first", "empty", "churn", "second run", "second accident"],
)
def test_only_the_last_mass_deletion_is_undone(seconds, back, expected):
    special = {"ns": Ref.of_namespace("ns"), "pod": Ref("ns", "pods", "pod")}
    began = {
        special.get(name, Ref("ns", "configmaps", name)): When(s * 1000, s) for name, s in seconds.items()
    }
    chosen = deleted_with_namespace("ns", began, back and When(back * 1000, back))
    assert {ref.name for ref in chosen} == set(expected.split())


def test_changing_a_field_keeps_all_others_byte_for_byte():
    first, rest = bytes.fromhex("089601"), bytes.fromhex("190102030405060708 2501020304 a2060162 a2060161")
    message = Message(first + b"\x12\x03old" + rest)
    assert (message.integer(1), message.text(2), message.all(100)) == (150, "old", [b"b", b"a"])
    assert bytes(message.set(2, 200 * "x")) == first + b"\x12\xc8\x01" + 200 * b"x" + rest
    assert bytes(message.set(2)) == first + rest


@pytest.mark.parametrize("data", [b"\x08", b"\x12\x05abc", b"\x0b", b"\x19\x01", 11 * b"\x80"])
def test_broken_protobuf_is_refused(data):
    with pytest.raises(PermanentError, match="not valid protobuf"):
        Message(data)


def test_a_damaged_value_is_refused_or_usable_and_never_quoted():
    meta = Message().set(5, "uid").set(13, Message().set(1, "Kind").set(4, "owner").set(6, 1))
    envelope = (
        Message()
        .set(1, Message().set(1, "v1").set(2, "Secret"))
        .set(2, Message().set(1, meta).set(2, "hidden"))
    )
    generator, refused = random.Random(6), 0
    for whole in (b"k8s\0" + bytes(envelope), b'{"apiVersion":"v1","kind":"K","metadata":{},"a":"hidden"}'):
        for _ in range(500):
            value = bytearray(whole)
            value[generator.randrange(len(value))] = generator.randrange(256)
            try:
                stored = decode(bytes(value))
            except PermanentError as error:
                refused += 1
                assert "hidden" not in str(error)
            else:
                stored.for_creation({owner.uid: "new" for owner in stored.owners})
    assert 100 < refused < 900
