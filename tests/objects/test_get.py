"""`coordinator get`, as users type it."""

import json
import shlex
from datetime import timedelta
from random import Random

import pytest
import yaml

from coordinator.cli.output import to_yaml
from coordinator.core.times import now
from coordinator.datastores.protobuf_documents import same
from coordinator.objects import source
from coordinator.objects.masking import MASK
from coordinator.rig.instance import write_config
from tests.objects.scene import DATA, DEFINITIONS, PASSWORD, WORKLOAD
from tests.support.restores import invoke
from tests.support.waiting import wait_until

AWKWARD = [
    *("yes", "No", "y", "N", "on", "OFF", "true", "null", "NULL", "~", "=", "<<", "-.inf", ".NaN", "1:20"),
    *("1e3", "1E-3", "0777", "089", "0o17", "0x1F", "0_x1", "0b-1", "1_000", "1e_3", "-_1", ".5", "1.", "+1"),
    *("2026-03-01", "2026-3-1", "2026-03-01T10:20:30Z", "---", "...", "{}", "[]", *"-?:#&*!%@`|>"),
    *("", " ", " a", "a ", "a: b", "a #b", "'", '"', "\\", "a\n", "a\n\n", "\n", "\na", " a\nb", "a \nb"),
    *("a\n---\nb", "\ta\nb", "a\r\nb", "\0", "\x1b[31m", "\x7f", "\x85", "a\u2028b\n", "\ufeff", "🌷"),
    "é" * 200,
]


@pytest.fixture(scope="module")
def shop(scene):
    """A namespace with a few objects. Another one has a ConfigMap of the same name."""
    space, other = scene.space(), scene.space()
    space.add("deployments/web", spec=WORKLOAD)
    for holder, name in ((space, "b"), (space, "shared"), (other, "shared")):
        holder.add(f"configmaps/{name}", data={"of": holder.name})
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "db"}}
    space.items["secrets/db"] = None
    applied = json.dumps(secret | {"stringData": {"password": PASSWORD}})
    scene.kube.kubectl("apply", "--namespace", space.name, "--filename=-", input=applied)
    space.other = other.name
    scene.settle()
    return space


def names(document):
    return [f"{one['kind']}/{one['metadata']['name']}" for one in document.get("items", [document])]


@pytest.mark.parametrize(
    "words",
    [
        "deploy/web",
        "Deployment web",
        "deployments.apps",
        "cm b shared",
        "cm,deploy",
        "cm/b deploy/web",
        "all",
    ],
)
def test_it_prints_what_kubectl_prints_for_the_same_words(scene, shop, words):
    args = (*shlex.split(words), "-n", shop.name)
    shown = json.loads(scene.kube.kubectl("get", *args, "-o", "json"))
    assert yaml.safe_load(scene.run("get", *args).stdout) == shown


def test_a_name_needs_a_namespace_only_if_it_is_in_several(scene, shop):
    assert scene.result("get", "cm/b")["data"] == {"of": shop.name}
    assert "pick one with -n" in scene.run("get", "cm/shared", code=2).stderr
    found = scene.result("get", "cm", "shared", "-A")["items"]
    assert {one["data"]["of"] for one in found} == {shop.name, shop.other}


def test_a_kind_without_objects_gives_an_empty_list_and_a_note(scene, shop):
    done = scene.run("get", "netpol")
    assert yaml.safe_load(done.stdout)["items"] == []
    assert "there is none in the namespace default" in done.stderr


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ("", 2, "name an object"),
        ("cm/b/c", 2, "expected KIND/NAME"),
        ("cm/b --from live --at-revision 5", 2, "'live' is now"),
        ("cm/b --from 20:20", 2, "use --at-time 20:20"),
        ("cm/missing", 1, "cm/missing is not at the newest backed-up point"),
        ("cm/missing --from latest", 1, "cm/missing is not at that point"),
        ("cm/a;b -n shop", 1, "shows deletions: coordinator history 'cm/a;b' -n shop\n"),
        ("deploymnet", 1, "no kind 'deploymnet' at that point; did you mean deployments?"),
        ("confgmap/b", 1, "did you mean configmaps?"),
    ],
)
def test_a_mistake_gives_an_error_and_no_output(scene, shop, words, code, message):
    done = scene.run("get", *words.split(), code=code)
    assert message in done.stderr and not done.stdout


def define(scene, group, plural, kind, short):
    """Create a CRD without a namespace, and one object of it named `top`. Return that object's path."""
    schema = {"openAPIV3Schema": {"type": "object"}}
    version = {"name": "v1", "served": True, "storage": True, "schema": schema}
    its_names = {"plural": plural, "kind": kind, "shortNames": [short]}
    spec = {"group": group, "scope": "Cluster", "names": its_names, "versions": [version]}
    scene.create(f"{DEFINITIONS}/{plural}.{group}", spec)
    top = {"apiVersion": f"{group}/v1", "kind": kind, "metadata": {"name": "top"}}
    wait_until(lambda: scene.kube.call("POST", f"/apis/{group}/v1/{plural}", top), "the new kind")
    scene.settle()
    return f"/apis/{group}/v1/{plural}/top"


def kinds(rows):
    return [row["kind"] for row in rows]


@pytest.mark.endurance
def test_a_custom_resource_is_found_by_the_names_in_its_definition(scene):
    before = scene.save()
    top, shelves = define(scene, "get.example", "shelves", "Shelf", "shf"), ["shelves.get.example"]
    for word in ("shelves", "Shelf/top", "shf.get.example"):
        assert names(scene.result("get", word)) == ["Shelf/top"]
    assert "no kind" in scene.run("get", "shf.other.example", code=1).stderr
    assert kinds(scene.result("history", "shf/top")["changes"]) == shelves
    for sides in ((before, "live"), ("live", before)):  # Only one of them has the CRD.
        assert kinds(scene.result("diff", *sides, "--kind=shf")["changes"]) == shelves

    scene.kube.call("DELETE", top)
    scene.settle()
    assert scene.result("get", "shelves")["items"] == []
    scene.kube.call("DELETE", f"{DEFINITIONS}/{shelves[0]}")
    wait_until(lambda: not scene.kube.call("GET", f"{DEFINITIONS}/{shelves[0]}"), "the CRD to go")
    scene.settle()
    assert kinds(scene.result("history", "shelf/top")["changes"]) == 2 * shelves


@pytest.mark.endurance
def test_a_short_name_of_two_definitions_needs_its_group(scene):
    define(scene, "one.example", "gates", "Gate", "gt")
    define(scene, "two.example", "goats", "Goat", "gt")
    assert "gt could be gates.one.example or goats.two.example" in scene.run("get", "gt", code=2).stderr
    assert names(scene.result("get", "gt.two.example")) == ["Goat/top"]


@pytest.mark.parametrize("words", ["diff latest --kind", "objects --kind", "history"])
def test_a_mistyped_kind_is_not_passed_off_as_one_without_objects(scene, shop, words):
    assert "did you mean configmaps?" in scene.run(*words.split(), "confgmap").stderr
    assert "no kind" not in scene.run(*words.split(), "netpol").stderr


@pytest.mark.parametrize("words", ["diff latest", "history cm/b", "get cm/b"])
def test_a_bad_encryption_config_stops_no_reading_of_plain_objects(scene, shop, words, tmp_path):
    (config := tmp_path / "encryption.yaml").write_text("resources: 5")
    done = scene.run(*words.split(), "-n", shop.name, "--encryption-config", config)
    assert "is not the API server's EncryptionConfiguration" in done.stderr and done.stdout


def test_a_secret_is_masked_unless_its_values_are_asked_for(scene, shop):
    done = scene.run("get", "secret/db")  # This also searches the output for the password.
    assert yaml.safe_load(done.stdout)["data"] == {"password": MASK}
    assert "last-applied-configuration" in done.stdout and "--show-secrets" in done.stderr
    done = invoke(
        "get", "--config", scene.instance.config_file, "secret/db", "--show-secrets", "--log-level=debug"
    )
    assert yaml.safe_load(done.stdout)["data"] == DATA and PASSWORD in done.stdout
    assert not any(text in done.stderr for text in (PASSWORD, DATA["password"], "masked"))


def test_the_default_point_is_the_journals_end_or_else_the_latest_snapshot(scene, space, tmp_path):
    space.add("configmaps/a", data={"at": "snapshot"})
    flags = (
        "--config",
        write_config(tmp_path / "config.yaml", scene.rig.settings("n2", s3=False, kube=False)),
    )
    invoke("save", *flags)
    space.patch("configmaps/a", data={"at": "end"})
    scene.settle()
    args = ("cm/a", "-n", space.name, "-o", "json")
    assert json.loads(scene.run("get", *args).stdout)["data"] == {"at": "end"}
    done = invoke("get", *flags, *args)
    assert json.loads(done.stdout)["data"] == {"at": "snapshot"} and "there is no journal" in done.stderr
    live = json.loads(invoke("get", *flags, *args, "--from=live", "--show-managed-fields").stdout)
    assert live == space.get("configmaps/a")


@pytest.mark.parametrize("command", ["get", "history"])
def test_a_journal_that_ends_long_ago_gets_a_warning_unless_a_point_is_named(
    scene, shop, command, monkeypatch
):
    args, revision = (command, "cm/b", "-n", shop.name), scene.settle()
    assert "no later writes" not in scene.run(*args).stderr
    monkeypatch.setattr(source, "now", lambda: now() + timedelta(minutes=5))
    assert "no later writes" in scene.run(*args).stderr
    assert "no later writes" not in scene.run(*args, "--at-revision", revision).stderr


def test_a_secret_without_its_key_is_reported_and_the_others_are_printed(scene, space):
    space.add("secrets/plain", data=DATA)
    key = f"/registry/secrets/{space.name}/locked"
    put = scene.rig.etcdctl("put", key, "k8s:enc:aescbc:v1:lost:" + "x" * 32, "--write-out=json")
    scene.rig.etcdctl("del", key)  # The API server cannot list Secrets while it is there.
    scene.settle()
    point = ("-n", space.name, "--at-revision", json.loads(put)["header"]["revision"])
    done = scene.run("get", "secrets", *point, code=3)
    assert names(yaml.safe_load(done.stdout)) == ["Secret/plain"]
    assert f"error: secrets/locked in {space.name}: " in done.stderr and "encryption-config" in done.stderr
    assert not scene.run("get", "secret/locked", *point, code=1).stdout


def test_kubectl_reads_the_yaml_as_the_same_object(scene):
    random = Random(1)
    texts = AWKWARD + ["".join(random.choices(AWKWARD[:-1], k=2)) for _ in range(1000)]
    texts += ["".join(random.choices("01_.+-ebox:", k=random.randint(1, 5))) for _ in range(3000)]
    numbers = [0, -1, 2**63 - 1, 0.5, 1e21, 1e-7, True, None]
    spec = {"texts": texts, "keys": dict.fromkeys(texts, 1), "numbers": numbers, "zlast": "a\n\n"}
    document = {"apiVersion": "a.example/v1", "kind": "A", "metadata": {"name": "a"}, "spec": spec}
    text = to_yaml(document)
    assert "".join(text.splitlines()).isprintable()
    read = json.loads(scene.kube.kubectl("label", "--local", "--filename=-", "a=b", "-o", "json", input=text))
    assert [pair for pair in zip(texts, read["spec"]["texts"], strict=True) if not same(*pair)] == []
    assert same(read["spec"], spec)
