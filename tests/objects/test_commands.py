"""objects, diff, history and undelete, against the real API server."""

import importlib

import pytest

from coordinator.kube.objects import ObjectsApi
from coordinator.rig.shop import Shop
from tests.objects.scene import DEFINITIONS, JOB, PASSWORD, POD, WORKLOAD, actions, owned_by, reasons
from tests.support.waiting import wait_until


def changes(report):
    return [(row["change"], row["name"]) for row in report["changes"]]


@pytest.mark.endurance
def test_a_deleted_namespace_comes_back_the_same_and_nothing_else_is_touched(scene):
    space = scene.space(create=False)
    resources = ("deployments", "services", "configmaps", "secrets", "catalogues")
    space.items = {f"{resource}/web": None for resource in resources}
    scene.cluster_wide.append(f"{DEFINITIONS}/catalogues.shop.example")
    shop = Shop(scene.kube, space.name)
    shop.create()
    space.add("configmaps/obsolete")
    space.remove("configmaps/obsolete")
    contents, whole = shop.contents(), scene.revisions()
    shop.delete()
    scene.settle()

    story = scene.result("history", f"namespace/{space.name}")["changes"]
    assert [story[0]["change"], story[1]["change"], story[-1]["change"]] == ["created", "deleting", "deleted"]
    lost = scene.result("diff", f"rev:{story[1]['revision'] - 1}", "-n", space.name)
    assert sorted(changes(lost)) == [("removed", space.name)] + 5 * [("removed", "web")]

    before = scene.revisions()
    report = scene.undelete(space)
    after = scene.revisions()
    assert list(actions(report).items()) == [
        (f"namespaces/{space.name}", "created"),
        *(
            (f"{kind}/web", "created")
            for kind in ("secrets", "configmaps", "services", "catalogues", "deployments")
        ),
    ]
    assert len(contents) == 5
    assert shop.contents() == contents
    assert after.keys() == whole.keys()
    assert {key: after[key] for key in before} == before

    # A second run must not reach back for what was deleted on purpose.
    assert set(actions(scene.undelete(space)).values()) == {"exists"}
    assert scene.revisions() == after


@pytest.mark.endurance
def test_a_secret_is_listed_compared_and_brought_back_without_showing_its_value(scene, space):
    here = ("-n", space.name)
    secret = space.add("secrets/db", stringData={"password": PASSWORD})
    space.add("configmaps/big", data={"a": 5000 * "x"})
    space.add("configmaps/same")
    snapshot, time = scene.save(), scene.moment()
    space.patch("configmaps/big", data={"a": "y"})
    space.remove("secrets/db")
    space.add("configmaps/new")
    revision = scene.settle()

    groups = scene.result("objects", snapshot, *here)["groups"]
    assert [(group["kind"], group["count"]) for group in groups[:1]] == [("configmaps", 2)]
    assert sorted(group["kind"] for group in groups) == ["configmaps", "namespaces", "secrets"]
    assert 5000 < groups[0]["size"] < 6000
    table = scene.run("objects", "--at-time", time, *here, "--kind", "secret", "-o", "wide").stdout
    _, row = map(str.split, table.splitlines())
    assert row[:3] + row[4:] == ["secrets", space.name, "db", secret["metadata"]["resourceVersion"]]

    expected = [("changed", "big"), ("added", "new"), ("removed", "db")]
    for sides in ((snapshot,), (time, f"rev:{revision}"), ("--at-time", time, "live")):
        assert changes(scene.result("diff", *sides, *here)) == expected
    assert changes(scene.result("history", "secret/db", *here)) == [("created", "db"), ("deleted", "db")]
    assert changes(scene.result("history", "secret/db", *here, "--at-time", time)) == [("created", "db")]

    assert actions(scene.undelete(space, "secret/db", "--from", snapshot))["secrets/db"] == "created"
    assert space.get("secrets/db")["data"] == secret["data"]


def test_the_version_is_from_before_the_deletion_began_or_from_the_time_given(scene, space):
    for item in ("configmaps/a", "configmaps/b", "configmaps/c"):
        space.add(item, {"finalizers": ["example.com/hold"]}, data={"v": "first"})
    time = scene.moment()
    for item in space.items:
        space.patch(item, data={"v": "last"})
        scene.kube.call("DELETE", space.path(item))
        space.patch(item, data={"v": "torn down"})
    space.remove("configmaps/a", "configmaps/b")

    report = scene.undelete(space, "cm/a", "cm/c", code=3)
    assert actions(report) == {"configmaps/a": "created", "configmaps/c": "failed"}
    assert "still being deleted" in reasons(report)["configmaps/c"]
    back = space.get("configmaps/a")
    assert (back["data"], back["metadata"]["finalizers"]) == ({"v": "last"}, ["example.com/hold"])
    assert space.get("configmaps/b") is None
    scene.undelete(space, "cm/b", "--at-time", time)
    assert space.get("configmaps/b")["data"] == {"v": "first"}


def test_what_is_changed_while_its_namespace_is_being_deleted_comes_back_as_it_was_before(scene, space):
    space.add("serviceaccounts/ci", secrets=[{"name": "ci"}, {"name": "ci-token-lost1"}])
    scene.kube.call("DELETE", space.itself)
    space.patch("serviceaccounts/ci", secrets=None)  # As the token controller does.
    space.delete()
    scene.undelete(space)
    assert space.get("serviceaccounts/ci")["secrets"] == [{"name": "ci"}]


def test_undelete_shows_the_plan_and_creates_only_after_a_yes(scene, space):
    space.add("secrets/db", stringData={"password": PASSWORD})
    space.remove("secrets/db")
    scene.settle()
    command = ("undelete", "secret/db", "-n", space.name)
    assert "create secrets" in scene.run(*command, "--dry-run", "--yes").stdout
    assert "create secrets" in scene.run(*command, input="\n", code=1).stderr
    assert "pass --yes" in scene.run(*command, input="", code=2).stderr
    assert space.get("secrets/db") is None
    assert "created secrets" in scene.run(*command, input="y\n").stdout
    assert space.get("secrets/db")


def test_nothing_is_overwritten_not_even_what_appears_during_the_question(scene, monkeypatch):
    space, theirs = scene.space(), {}
    for item in ("configmaps/early", "configmaps/late"):
        space.add(item, data={"v": "old"})
        space.remove(item)

    def make_again(item):
        theirs[item] = space.add(item, data={"v": "theirs"})

    make_again("configmaps/early")
    module = importlib.import_module("coordinator.cli.undelete")
    monkeypatch.setattr(module, "confirm", lambda *_: make_again("configmaps/late"))
    scene.settle()
    report = scene.result("undelete", "-n", space.name)
    assert actions(report) == {"configmaps/early": "exists", "configmaps/late": "exists"}
    assert {item: space.get(item) for item in space.items} == theirs


def test_a_default_account_that_somebody_has_already_filled_is_left_as_it_is(scene, space, monkeypatch):
    space.add("serviceaccounts/default", imagePullSecrets=[{"name": "old"}])
    space.delete()
    create = ObjectsApi.post

    async def with_a_rival(self, api_version, kind, *args, **options):
        if kind == "ServiceAccount":
            space.add("serviceaccounts/default", imagePullSecrets=[{"name": "new"}])
        return await create(self, api_version, kind, *args, **options)

    monkeypatch.setattr(ObjectsApi, "post", with_a_rival)
    assert actions(scene.undelete(space))["serviceaccounts/default"] == "exists"
    assert space.get("serviceaccounts/default")["imagePullSecrets"] == [{"name": "new"}]


def test_what_would_run_or_be_made_again_is_left_out_and_cronjobs_are_suspended(scene, space):
    deployment = space.add("deployments/web", spec=WORKLOAD)
    replicas = space.add("replicasets/web-1", owned_by(deployment), spec=WORKLOAD)
    space.add("pods/web-1-a", owned_by(replicas), spec=POD)
    cron = space.add("cronjobs/nightly", spec={"schedule": "0 0 * * *", "jobTemplate": {"spec": JOB}})
    job = space.add("jobs/nightly-1", owned_by(cron), spec=JOB)
    space.add("pods/nightly-1-a", owned_by(job), spec=POD)
    space.add("pods/alone", spec=POD)
    scene.kube.call(
        "POST", space.path("pods/alone/binding"), {"metadata": {"name": "alone"}, "target": {"name": "w1"}}
    )
    space.add("pods/pinned", spec=POD | {"nodeName": "w1"})
    space.add("pods/stranded", spec=POD | {"nodeName": "gone"})
    space.add("pods/finished", spec=POD)
    space.patch("pods/finished/status", status={"phase": "Succeeded"})
    space.add("events/e", involvedObject={"namespace": space.name})
    space.add("configmaps/kube-root-ca.crt")
    space.delete()

    report = actions(scene.undelete(space))
    created = {"deployments/web", "cronjobs/nightly", "pods/alone", "pods/pinned", "pods/stranded"}
    assert report == {f"namespaces/{space.name}": "created"} | {
        item: "created" if item in created else "left-out" for item in space.items
    }
    assert set(filter(space.get, space.items)) == created
    assert space.get("cronjobs/nightly")["spec"] == cron["spec"] | {"suspend": True}
    nodes = [space.get(f"pods/{name}")["spec"].get("nodeName") for name in ("alone", "pinned", "stranded")]
    assert nodes == [None, "w1", None]


def test_owner_references_follow_a_restored_owner_and_never_dangle(scene, space):
    owners = {name: space.add(f"configmaps/{name}") for name in ("restored", "living", "gone", "replaced")}
    for name, owner in owners.items():
        space.add(f"secrets/of-{name}", owned_by(owner))
    space.remove(*(item for item in space.items if item != "configmaps/living"))
    space.add("configmaps/replaced")

    named = ("cm/restored", *(f"secret/of-{name}" for name in owners))
    plan = reasons(scene.undelete(space, *named, "--dry-run"))
    assert {item: reason for item, reason in plan.items() if reason} == {
        "secrets/of-gone": "no longer owned by ConfigMap gone",
        "secrets/of-replaced": "no longer owned by ConfigMap replaced",
    }
    assert reasons(scene.undelete(space, *named)) == plan
    assert {name: space.get(f"secrets/of-{name}")["metadata"].get("ownerReferences") for name in owners} == {
        "restored": owned_by(space.get("configmaps/restored"))["ownerReferences"],
        "living": owned_by(owners["living"])["ownerReferences"],
        "gone": None,
        "replaced": None,
    }


@pytest.mark.endurance
def test_a_service_gives_up_only_what_another_has_taken(scene, space):
    spec = {"type": "NodePort", "ports": [{"name": "a", "port": 80}, {"name": "b", "port": 81}]}

    def addresses(name):
        found = space.get(f"services/{name}")["spec"]
        return [found["clusterIP"], *(port["nodePort"] for port in found["ports"])]

    space.add("services/one", spec=spec)
    space.add("services/two", spec=spec)
    one, two = addresses("one"), addresses("two")
    space.remove("services/one", "services/two")
    taken = {"type": "NodePort", "clusterIP": one[0], "ports": [{"port": 80, "nodePort": two[2]}]}
    space.add("services/taker", spec=taken)

    assert reasons(scene.undelete(space, "svc/one", "svc/two")) == {
        "services/one": f"its address {one[0]} was taken, so it has a new one",
        "services/two": f"its node port {two[2]} was taken, so it has a new one",
    }
    assert (addresses("one")[1:], addresses("two")[:2]) == (one[1:], two[:2])


@pytest.mark.endurance
def test_a_claim_and_its_volume_come_back_ready_to_bind_again(scene, space):
    size, access = {"storage": "1Gi"}, {"accessModes": ["ReadWriteOnce"]}
    marks = {"annotations": {"pv.kubernetes.io/bind-completed": "yes", "mine": "stays"}}
    spec = access | {"resources": {"requests": size}, "volumeName": space.name}
    claim = space.add("persistentvolumeclaims/data", marks, spec=spec)
    reference = {"namespace": space.name, "name": "data"}
    spec = access | {"capacity": size, "hostPath": {"path": "/data"}}
    spec["claimRef"] = reference | {"uid": claim["metadata"]["uid"]}
    scene.create(volume := f"/api/v1/persistentvolumes/{space.name}", spec)
    space.remove("persistentvolumeclaims/data")
    scene.kube.call("DELETE", volume)
    scene.kube.call("PATCH", volume, {"metadata": {"finalizers": None}})

    (note,) = scene.undelete(space, "pvc/data", f"pv/{space.name}")["notes"]
    assert "not in etcd" in note
    back = space.get("persistentvolumeclaims/data")
    assert (back["spec"], back["metadata"]["annotations"]) == (claim["spec"], {"mine": "stays"})
    assert scene.kube.call("GET", volume)["spec"]["claimRef"] == reference


@pytest.mark.endurance
def test_a_deleted_definition_is_served_again_before_its_resources_are_created(scene, space):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": "undelete.example",
        "scope": "Namespaced",
        "names": {"kind": "Widget", "plural": "widgets"},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
    }
    name = "widgets.undelete.example"
    scene.create(definition := f"{DEFINITIONS}/{name}", spec)
    wait_until(lambda: space.get("widgets"), "the definition")
    widget = {"apiVersion": "undelete.example/v1", "kind": "Widget", "spec": {"big": 2**53 + 1, "text": "é"}}
    space.add("widgets/a", owned_by(space.add("widgets/z", **widget), controller=False), **widget)
    scene.kube.call("DELETE", definition)
    wait_until(lambda: not scene.kube.call("GET", definition), "the definition to go")
    wait_until(lambda: not scene.kube.call("GET", "/apis/undelete.example/v1"), "its kind to go")

    assert "CRD first" in reasons(scene.undelete(space, "widget/a", "--dry-run", code=1))["widgets/a"]
    report = scene.undelete(space, "widget/a", "widget/z", f"crd/{name}")
    assert [row["name"] for row in report["objects"]] == [name, "z", "a"]
    back = space.get("widgets/a")
    assert back["spec"] == widget["spec"]
    assert back["metadata"]["ownerReferences"][0]["uid"] == space.get("widgets/z")["metadata"]["uid"]


@pytest.mark.endurance
def test_kinds_that_are_stored_in_a_version_no_longer_served_come_back_the_same(scene):
    def version(name, field):
        properties = {field: {"type": "string"}}
        return {
            "name": name,
            "served": False,
            "storage": name == "v1",
            "schema": {"openAPIV3Schema": {"type": "object", "properties": properties}},
            "subresources": {"status": {}},
            "additionalPrinterColumns": [{"name": field, "type": "string", "jsonPath": f".{field}"}],
            "selectableFields": [{"jsonPath": f".{field}"}],
        }

    client = {"service": {"namespace": "default", "name": "none"}}
    conversion = {
        "strategy": "Webhook",
        "webhook": {"clientConfig": client, "conversionReviewVersions": ["v1"]},
    }
    specs = {
        f"{DEFINITIONS}/{kind.lower()}s.old.example": {
            "group": "old.example",
            "scope": "Cluster",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [version("v1", "a"), version("v2", field)],
            "conversion": conversion,
        }
        for kind, field in (("Alike", "a"), ("Unlike", "b"))
    }
    service = {"group": "api.example", "version": "v1", "groupPriorityMinimum": 1, "versionPriority": 1}
    specs["/apis/apiregistration.k8s.io/v1/apiservices/v1.api.example"] = service
    for path, spec in specs.items():
        specs[path] = scene.create(path, spec)["spec"]
        scene.kube.call("DELETE", path)
    wait_until(lambda: not any(scene.kube.call("GET", path) for path in specs), "them to go")
    scene.settle()
    scene.run("undelete", "--yes", *(path.split("/", 4)[4] for path in specs))
    assert {path: scene.kube.call("GET", path)["spec"] for path in specs} == specs


@pytest.mark.endurance
def test_a_namespace_that_is_stuck_in_deletion_is_named_as_the_cause(scene, space):
    space.add("configmaps/gone")
    space.add("configmaps/next", {"finalizers": ["example.com/hold"]})
    scene.kube.call("DELETE", space.itself)
    space.remove("configmaps/gone")
    scene.kube.call("DELETE", space.path("configmaps/next"))
    report = scene.undelete(space, code=1)
    assert set(reasons(report)) == {f"namespaces/{space.name}", *space.items}
    assert all("still being deleted" in reason for reason in reasons(report).values())
    assert "configmaps/next has the finalizer example.com/hold" in reasons(report)[f"namespaces/{space.name}"]


@pytest.mark.endurance
def test_a_policy_that_quotes_a_secret_does_not_get_it_printed(scene, space):
    space.add("secrets/db", stringData={"password": PASSWORD})
    space.remove("secrets/db")
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["secrets"]}
    here = {"matchLabels": {"kubernetes.io/metadata.name": space.name}}
    refusal = {
        "expression": "false",
        "reason": "Forbidden",
        "messageExpression": "string(object.data.password)",
    }
    for resource, spec in {
        "policies": {
            "matchConstraints": {"resourceRules": [rule], "namespaceSelector": here},
            "validations": [refusal],
        },
        "policybindings": {"policyName": space.name, "validationActions": ["Deny"]},
    }.items():
        path = f"/apis/admissionregistration.k8s.io/v1/validatingadmission{resource}"
        scene.create(f"{path}/{space.name}", spec)
    probe = {"metadata": {"name": "probe"}, "data": {"password": "cXVvdGVk"}}
    wait_until(
        lambda: (
            "cXVvdGVk" in (reply := scene.kube.request("POST", space.path("secrets?dryRun=All"), probe)).text
            and reply.status == 403
        ),
        "the policy",
    )
    assert "refuses it" in reasons(scene.undelete(space, "secret/db", code=1))["secrets/db"]


@pytest.mark.endurance
def test_a_name_that_fits_nothing_or_several_is_refused(scene):
    spaces = scene.space(), scene.space()
    for space in spaces:
        space.add("configmaps/twin")
        space.remove("configmaps/twin")
    scene.settle()
    assert "pick one with -n" in scene.run("undelete", "cm/twin", "--yes", code=2).stderr
    assert (
        "cm/typo is not deleted"
        in scene.run("undelete", "cm/twin", "cm/typo", "-yn", space.name, code=1).stderr
    )
    assert not any(space.get("configmaps/twin") for space in spaces)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("undelete", "name objects"),
        ("undelete secret", "expected KIND/NAME"),
        ("undelete -n a --with-resources", "needs a CRD"),
        ("undelete ns/a ns/b", "name it alone"),
        ("undelete ns/a -n b", "name it alone"),
        ("undelete -n a --from=", "--from is empty"),
        ("undelete -n a --at-time 2001-01-01T00:00:00Z", "nearest that work"),
        ("history", "name an object"),
        ("history a/b/c", "expected KIND/NAME"),
        ("objects --at-time yesterday", "is not a time"),
        ("objects live --at-time now", "'live' is now"),
        ("diff", "two things"),
        ("diff a b c", "two things"),
        ("diff rev:0", "nearest that work"),
    ],
)
def test_bad_input_is_named(scene, command, message):
    assert message in scene.run(*command.split(), code=2).stderr
