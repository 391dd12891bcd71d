"""`revert` against a real API server, with a running journal."""

import asyncio
import base64
import http.server
import json
import re
import shlex
import ssl
import threading
from datetime import timedelta
from functools import partial

import pytest

from coordinator.cli import revert as command
from coordinator.core.times import now
from coordinator.datastores import kube_schema, protobuf_documents
from coordinator.kube.errors import ApiUnreachableError
from coordinator.kube.objects import ObjectsApi
from coordinator.objects import source
from coordinator.objects.revert import rewrite
from tests.objects.scene import DATA, DEFINITIONS, JOB, POD, TEMPLATE, WORKLOAD, owned_by
from tests.support.restores import invoke
from tests.support.tcp_proxy import TcpProxy
from tests.support.waiting import wait_until

IMAGE = "spec.template.spec.containers[name=c].image"
OTHER_DATA = {"password": base64.b64encode(b"a-wrong-password").decode()}


def with_image(image):
    return {"template": {"spec": {"containers": [{"name": "c", "image": image}]}}}


def revert(scene, space, *args, code=0):
    """Runs it once the journal has everything, and gives each object's step by its name."""
    scene.settle()
    report = scene.result("revert", "-n", space.name, "--yes", *args, code=code)
    return {step["name"]: step for step in report["objects"]}


def paths(step, key="fields"):
    return [field["path"] for field in step[key]]


def revision_of(written):
    return int(written["metadata"]["resourceVersion"])


def follow(reason):
    """Runs the command at the end of a reason as it is printed, with no setting added."""
    return invoke(*shlex.split(reason.rpartition(" coordinator ")[2]), "--yes")


def recreate(space, item, metadata=None, **body):
    space.remove(item)
    return space.add(item, metadata, **body)


@pytest.fixture
def while_asking(monkeypatch):
    """Gives a function that sets what happens between the plan and the answer yes."""
    return lambda action: monkeypatch.setattr(command, "require_yes", lambda *_: action())


def test_the_last_edit_is_undone_after_its_difference_was_shown_and_the_answer_was_yes(scene, space):
    made = space.add("deployments/web", spec=WORKLOAD)
    edit = revision_of(space.patch("deployments/web", spec=with_image("c:bad")))
    space.patch("deployments/web/status", status={"replicas": 7})
    owner = owned_by(space.add("configmaps/owner"), controller=False)
    last = space.patch("deployments/web", metadata=owner | {"finalizers": ["example.com/hold"]})
    scene.settle()
    args = ("revert", "deploy/web", "-n", space.name)

    plan = scene.run(*args, "--dry-run").stdout
    assert (
        f"deployments/web in {space.name}: back to the version of revision {revision_of(made)}, written 20"
        in plan
    )
    assert f"  {IMAGE}\n    - c:bad\n    + c:1\n  undoes the edit of revision {edit} by " in plan
    assert "keeps metadata.finalizers: " in plan and "keeps metadata.ownerReferences: " in plan
    assert plan.endswith(f"would revert deployments/web in {space.name}\n")
    assert "+ c:1" in scene.run(*args, input="n\n", code=1).stderr
    assert "pass --yes or --dry-run" in scene.run(*args, input="", code=2).stderr
    assert space.get("deployments/web") == last

    assert scene.run(*args, input="y\n").stdout == f"reverted deployments/web in {space.name}\n"
    live = space.get("deployments/web")
    assert (live["spec"], live["status"]) == (made["spec"], last["status"])
    for key in ("uid", "creationTimestamp", "finalizers", "ownerReferences"):
        assert live["metadata"][key] == last["metadata"][key]


def test_the_version_before_the_edit_may_be_older_than_the_journal(scene, space):
    before = scene.kube.call("GET", path := "/api/v1/namespaces/kube-public")
    scene.kube.call("PATCH", path, {"metadata": {"labels": {"bad": "edit"}}})
    step = revert(scene, space, "ns/kube-public")["kube-public"]
    assert (step["revision"], step["time"]) == (revision_of(before), None)
    assert scene.kube.call("GET", path)["metadata"]["labels"] == before["metadata"]["labels"]


def test_a_second_revert_warns_that_it_makes_the_edit_again(scene, space):
    space.add("configmaps/app", data={"a": "good"})
    edit = revision_of(space.patch("configmaps/app", data={"a": "bad"}))
    assert revert(scene, space, "cm/app")["app"]["warnings"] == []
    [warning] = revert(scene, space, "cm/app", "--dry-run")["app"]["warnings"]
    assert warning.endswith(f"makes the edit of revision {edit} again")


def edited(space, *names):
    for name in names:
        space.add(f"configmaps/{name}", data={"a": "good"})
        space.patch(f"configmaps/{name}", data={"a": "bad"})
    return [f"cm/{name}" for name in names]


def intercept(monkeypatch, fault):
    """Routes each write of an object that is no dry run through `fault(name, send)`."""
    replace = ObjectsApi.replace

    async def replacing(self, live, *args, dry_run):
        send = partial(replace, self, live, *args, dry_run=dry_run)
        return await (send() if dry_run else fault(live["metadata"]["name"], send))

    monkeypatch.setattr(ObjectsApi, "replace", replacing)


def test_a_lost_answer_is_no_failure_and_a_signal_reports_what_was_done(scene, space, monkeypatch):
    async def fault(name, send):
        if name == "stopped":
            raise asyncio.CancelledError
        await send()
        raise ApiUnreachableError("timed out")

    intercept(monkeypatch, fault)
    steps = revert(scene, space, *edited(space, "lost", "stopped"), code=3)
    assert (steps["lost"]["action"], space.get("configmaps/lost")["data"]) == ("reverted", {"a": "good"})
    assert steps["stopped"]["reason"].startswith("stopped by a signal; it may have been written")


@pytest.mark.endurance
def test_after_a_write_with_no_answer_the_printed_command_never_undoes_the_revert(scene, space, monkeypatch):
    tried = []

    async def fault(name, send):
        tried.append(name)
        raise ApiUnreachableError("timed out")

    with monkeypatch.context() as patch:
        intercept(patch, fault)
        steps = revert(scene, space, *edited(space, "late", "next"), code=1)
    assert "may have been written" in steps["late"]["reason"]
    assert (tried, steps["next"]["reason"].startswith("not tried")) == (["late"], True)
    space.patch("configmaps/late", data={"a": "good"})  # The request arrives after all.
    scene.settle()
    assert "unchanged configmaps/late" in follow(steps["late"]["reason"]).stdout
    assert "reverted configmaps/next" in follow(steps["next"]["reason"]).stdout


def test_a_signal_between_the_two_writes_says_that_the_managers_are_not_back(scene, space, monkeypatch):
    async def stop(*_):
        raise asyncio.CancelledError

    monkeypatch.setattr(ObjectsApi, "patch", stop)
    step = revert(scene, space, *edited(space, "app"))["app"]
    assert step["action"] == "reverted" and "field managers are not back" in step["warnings"][0]


@pytest.mark.endurance
def test_an_edit_that_a_revert_passes_over_is_explained(scene, space):
    made = space.add("deployments/web", spec=WORKLOAD)
    writes = {
        "only metadata.finalizers, which a revert keeps": space.patch(
            "deployments/web", metadata={"finalizers": ["example.com/hold"]}
        ),
        "only metadata.ownerReferences, which a revert keeps": space.patch(
            "deployments/web", metadata=owned_by(space.add("configmaps/owner"))
        ),
        "only the status or bookkeeping": space.patch("deployments/web/status", status={"replicas": 1}),
        "is its oldest known version": made,
    }
    for text, write in writes.items():
        assert (
            text in revert(scene, space, "deploy/web", "--edit", revision_of(write), code=1)["web"]["reason"]
        )


def test_the_plan_warns_if_no_backup_has_seen_the_live_object(scene, space):
    space.add("configmaps/app", data={"a": "ours"})
    scene.settle()
    scene.instance.freeze()
    try:
        recreate(space, "configmaps/app", data={"a": "theirs"})
        [step] = scene.result("revert", "cm/app", "-n", space.name, "--dry-run")["objects"]
    finally:
        scene.instance.thaw()
    assert "kubeconfig names another cluster" in step["warnings"][0]
    assert revert(scene, space, "cm/app", "--dry-run")["app"]["warnings"] == []


def test_the_printed_commands_name_a_point_that_exists_for_a_version_older_than_the_journal(scene, space):
    before = scene.kube.call("GET", path := "/api/v1/namespaces/kube-node-lease")
    first, _ = (scene.kube.call("PATCH", path, {"metadata": {"labels": {"bad": one}}}) for one in "12")
    follow(
        revert(scene, space, "ns/kube-node-lease", "--edit", revision_of(first), code=1).popitem()[1][
            "reason"
        ]
    )
    assert scene.kube.call("GET", path)["metadata"]["labels"] == before["metadata"]["labels"]


@pytest.fixture
def admission(scene, space):
    """Gives a function that has a webhook answer each update of a ConfigMap with `patch(request)`."""
    path = f"/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/{space.name}"
    answers, seen = [lambda _: []], []

    class Webhook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            seen.append(request := review.pop("request"))
            patch = base64.b64encode(json.dumps(answers[-1](request)).encode()).decode()
            response = {"uid": request["uid"], "allowed": True, "patchType": "JSONPatch", "patch": patch}
            body = json.dumps(review | {"response": response}).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    identity, tls = scene.kube.identity, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(identity.cert, identity.key)
    with http.server.HTTPServer(("127.0.0.1", 0), Webhook) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        (thread := threading.Thread(target=server.serve_forever, args=(0.01,))).start()
        try:
            rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"]}
            webhook = {
                "name": "mutating.example.com",
                "clientConfig": {
                    "url": f"https://127.0.0.1:{server.server_port}",
                    "caBundle": base64.b64encode(identity.ca.read_bytes()).decode(),
                },
                "rules": [rule | {"resources": ["configmaps"]}],
                "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": space.name}},
                "sideEffects": "NoneOnDryRun",
                "admissionReviewVersions": ["v1"],
            }
            body = {"metadata": {"name": space.name}, "webhooks": [webhook]}
            scene.kube.call("POST", path.rpartition("/")[0], body)
            space.add("configmaps/probe")
            wait_until(lambda: space.patch("configmaps/probe") and seen, "the webhook")
            yield answers.append
        finally:
            scene.kube.call("DELETE", path)
            server.shutdown()
            thread.join()


def forcing(value):
    return [{"op": "add", "path": "/data/a", "value": value}]


def test_a_field_that_admission_sets_again_is_named_and_no_older_edit_is_undone_instead(
    scene, space, admission
):
    first = revision_of(space.add("configmaps/app", data={"a": "good", "b": "old"}))
    space.patch("configmaps/app", data={"b": "wanted"})
    live = space.patch("configmaps/app", data={"a": "bad"})
    admission(lambda _: forcing("bad"))

    step = revert(scene, space, "cm/app", code=1)["app"]
    assert paths(step, "kept") == ["data.a"] and "admission" in step["reason"]
    assert space.get("configmaps/app") == live
    step = revert(scene, space, "cm/app", "--at-revision", first)["app"]
    assert (paths(step), paths(step, "kept")) == (["data.b"], ["data.a"])


def test_a_write_that_ends_otherwise_than_its_dry_run_is_reported_as_it_ended(scene, space, admission):
    items = edited(space, "bad", "other")
    admission(lambda request: [] if request["dryRun"] else forcing(request["name"]))
    steps = revert(scene, space, *items, code=3)
    assert steps["bad"]["action"] == "failed" and "changed nothing" in steps["bad"]["reason"]
    assert steps["other"]["fields"][0]["new"] == "other"
    assert "differs from the plan in data.a" in steps["other"]["warnings"][0]


def test_a_write_goes_to_no_other_api_server_than_the_plan_did(scene, space, monkeypatch, tmp_path):
    edited(space, "app")
    space.add("configmaps/gone")
    space.remove("configmaps/gone")
    scene.settle()
    with TcpProxy(scene.kube.url) as other:
        for args in (("revert", "cm/app"), ("undelete", "cm/gone")):
            file = scene.kube.write_kubeconfig(tmp_path / "kubeconfig")
            switch = partial(scene.kube.write_kubeconfig, file, url=other.url)
            monkeypatch.setattr(f"coordinator.cli.{args[0]}.require_yes", lambda *_, switch=switch: switch())
            refusal = scene.run(*args, "-n", space.name, "--kubeconfig", file, code=2).stderr
            assert f"now names the API server {other.url}" in refusal
        assert other.connections == 0


@pytest.mark.endurance
def test_another_cluster_than_that_of_the_backups_is_named_before_the_question(scene, space, monkeypatch):
    async def as_another_cluster(self, api_version, kind, namespace, name):
        live = await get(self, api_version, kind, namespace, name)
        return live | {"metadata": live["metadata"] | {"uid": "another"}} if name == "kube-system" else live

    edited(space, "app")
    space.add("configmaps/gone")
    space.patch("configmaps/app", data={"a": "worse"})
    point = f"--at-revision={scene.settle() - 1}"
    space.remove("configmaps/gone")
    scene.settle()
    asking = [("undelete", "cm/gone"), ("undelete", "cm/gone", point), ("revert", "cm/app", point)]
    warning, get = f"the cluster at {scene.kube.url} is not the one that was backed up", ObjectsApi.get
    for is_another in (False, True):
        for args in asking:
            asked = scene.run(*args, "-n", space.name, input="n\n", code=1).stderr
            plan, question, _ = asked.partition(f" 1 object at {scene.kube.url}? [y/N]")
            assert question and (warning in plan) == is_another
        monkeypatch.setattr(ObjectsApi, "get", as_another_cluster)
    assert warning in scene.run("revert", "cm/app", "-n", space.name, "--yes", code=2).stderr


@pytest.mark.endurance
def test_a_custom_resource_goes_by_its_short_name_and_a_pruned_field_is_named(scene, space):
    def versions(*fields):
        spec = {"type": "object", "properties": {key: {"type": "integer"} for key in fields}}
        schema = {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}}
        return [{"name": "v1", "served": True, "storage": True, "schema": schema}]

    definition, item = f"{DEFINITIONS}/catalogues.shop.example", "catalogues/top"
    names = {"kind": "Catalogue", "plural": "catalogues", "shortNames": ["ctl"]}
    scene.create(
        definition,
        {"group": "shop.example", "scope": "Namespaced", "names": names, "versions": versions("a", "b")},
    )
    wait_until(lambda: scene.kube.call("GET", "/apis/shop.example/v1/catalogues"), "the CRD")
    space.add(item, apiVersion="shop.example/v1", kind="Catalogue", spec={"a": 1, "b": 1})
    scene.kube.call("PATCH", definition, {"spec": {"versions": versions("a")}})
    wait_until(lambda: "b" not in space.get(item)["spec"], "the new schema")
    space.patch(item, spec={"a": 2})

    step = revert(scene, space, "ctl/top")["top"]
    assert (paths(step), paths(step, "kept")) == (["spec.a"], ["spec.b"])
    assert "schema" in step["kept"][0]["reason"]
    space.remove(item)
    scene.undelete(space, "ctl/top")
    assert space.get(item)["spec"] == {"a": 1}


@pytest.mark.endurance
def test_a_point_undoes_all_later_edits_and_says_so_but_an_edit_can_be_undone_alone(scene, space):
    first = revision_of(space.add("configmaps/app", data={"a": "0", "b": "0"}))
    edits = [revision_of(space.patch("configmaps/app", data={"a": "1", "new": "1"}))]
    edits += [revision_of(space.patch("configmaps/app", data={"b": str(n)})) for n in range(1, 8)]
    scene.settle()

    plan = scene.run("revert", "cm/app", "-n", space.name, "--at-revision", first, "--dry-run").stdout
    assert "This undoes several edits" in plan
    assert [int(line.split()[5]) for line in plan.splitlines() if line.startswith("  undoes")] == edits
    unknown = revert(scene, space, "cm/app", "--edit", first, code=1)["app"]
    assert f"its last edits are at {edits[3]}, " in unknown["reason"]

    step = revert(scene, space, "cm/app", "--edit", edits[0])["app"]
    assert [edit["revision"] for edit in step["undoes"]] == edits[:1]
    assert space.get("configmaps/app")["data"] == {"a": "0", "b": "7"}

    reason = revert(scene, space, "cm/app", "--edit", edits[2], code=1)["app"]["reason"]
    assert "a later edit changed data.b again" in reason
    follow(reason)
    assert space.get("configmaps/app")["data"] == {"a": "1", "b": "1", "new": "1"}


def test_an_edit_that_the_journal_lacks_yet_is_the_one_that_is_undone(scene, space):
    for name in ("edited", "status"):
        space.add(f"deployments/{name}", spec=WORKLOAD)
        space.patch(f"deployments/{name}", spec=with_image("c:2"))
    scene.settle()
    scene.instance.freeze()
    try:
        space.patch("deployments/edited", spec=with_image("c:3"))
        space.patch("deployments/status/status", status={"replicas": 1})
        report = scene.result("revert", "deploy/edited", "deploy/status", "-n", space.name, "--yes")
    finally:
        scene.instance.thaw()
    outcomes = [(s["fields"][0]["new"], len(s["undoes"]), s["undoes_unrecorded"]) for s in report["objects"]]
    assert outcomes == [("c:2", 0, True), ("c:1", 1, False)]


def test_a_status_write_after_the_plan_does_no_harm_but_any_other_change_stops_the_write(
    scene, space, while_asking
):
    names = ("status", "edited", "replaced", "deleted")
    for name in names:
        space.add(f"deployments/{name}", spec=WORKLOAD)
        space.patch(f"deployments/{name}", spec=with_image("c:bad"))

    def meanwhile():
        space.patch("deployments/status/status", status={"replicas": 4})
        space.patch("deployments/edited", spec={"replicas": 9})
        recreate(
            space,
            "deployments/replaced",
            spec=WORKLOAD | {"template": space.get("deployments/replaced")["spec"]["template"]},
        )
        space.remove("deployments/deleted")

    while_asking(meanwhile)
    scene.settle()
    report = scene.result("revert", *(f"deploy/{name}" for name in names), "-n", space.name, code=3)
    reasons = {step["name"]: step["reason"] for step in report["objects"] if step["action"] == "failed"}
    assert reasons.keys() == {"edited", "replaced", "deleted"}
    assert "in spec.replicas" in reasons["edited"] and "metadata.uid" in reasons["replaced"]
    assert "undelete" in reasons["deleted"]
    live = [space.get(f"deployments/{name}") for name in names[:3]]
    assert [one["spec"]["template"]["spec"]["containers"][0]["image"] for one in live] == [
        "c:1",
        "c:bad",
        "c:bad",
    ]
    assert live[0]["status"]["replicas"] == 4


@pytest.mark.endurance
def test_fields_that_cannot_change_are_kept_and_named_and_all_others_go_back(scene, space):
    labels = {"matchLabels": {"a": "new"}}
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    service = {"ports": [{"port": 80}], "type": "NodePort", "externalTrafficPolicy": "Local"}
    old, new = {"labels": {"v": "old"}}, {"labels": {"v": "new"}}
    space.add("deployments/web", spec=WORKLOAD)
    space.add("pods/pod", spec=POD | {"hostname": "old"})
    space.add("persistentvolumeclaims/claim", old, spec=claim | {"storageClassName": "old"})
    space.add("secrets/secret", data=DATA, type="example.com/old")
    template = {"metadata": {"labels": {"a": "new"}}, "spec": POD | with_image("c:2")["template"]["spec"]}
    recreate(space, "deployments/web", spec={"selector": labels, "template": template})
    recreate(space, "pods/pod", spec=POD | with_image("c:2")["template"]["spec"] | {"hostname": "new"})
    recreate(
        space,
        "persistentvolumeclaims/claim",
        new,
        spec=claim | {"volumeName": "bound", "storageClassName": "new"},
    )
    recreate(space, "secrets/secret", data=OTHER_DATA)
    space.add("services/moved", spec=service)
    address = recreate(space, "services/moved", spec={"ports": [{"port": 81}]})["spec"]["clusterIP"]

    steps = revert(scene, space, "deploy/web", "svc/moved", "po/pod", "pvc/claim", "secret/secret")
    assert {name: paths(step, "kept") for name, step in steps.items()} == {
        "web": ["spec.selector.matchLabels.a", "spec.template.metadata.labels.a"],
        "moved": ["spec.clusterIP", "spec.clusterIPs"],
        "pod": ["spec.hostname"],
        "claim": ["spec.storageClassName", "spec.volumeName"],
        "secret": ["type"],
    }
    assert steps["web"]["kept"][0]["reason"] == "field is immutable"
    assert paths(steps["web"]) == [IMAGE]
    assert space.get("pods/pod")["spec"]["containers"][0]["image"] == "c:1"
    moved = space.get("services/moved")["spec"]
    assert (moved["clusterIP"], moved["externalTrafficPolicy"], moved["ports"][0]["port"]) == (
        address,
        "Local",
        80,
    )
    assert space.get("persistentvolumeclaims/claim")["metadata"]["labels"] == old["labels"]
    assert space.get("secrets/secret")["data"] == DATA


@pytest.mark.endurance
def test_the_search_for_fields_that_can_change_is_bounded(scene, space, monkeypatch):
    monkeypatch.setattr(rewrite, "_MAX_DRY_RUNS", 5)
    for age in ("old", "new"):
        data = {str(number): age for number in range(3000)}
        recreate(space, "configmaps/large", {"labels": {"age": age}}, data=data, immutable=True)
    step = revert(scene, space, "cm/large")["large"]
    assert (paths(step), len(step["kept"])) == (["metadata.labels.age"], 3000)


def test_a_job_keeps_the_labels_that_hold_its_uid(scene, space):
    for name, labels in (("bare", {}), ("labelled", {"a": "b"})):
        for count in (1, 2):
            spec = {"parallelism": count, "template": JOB["template"] | {"metadata": {"labels": labels}}}
            recreate(space, f"jobs/{name}", spec=spec | {"completions": 2})
    steps = revert(scene, space, "job/bare", "job/labelled")
    assert paths(steps["bare"]) == paths(steps["labelled"]) == ["spec.parallelism"]


def test_what_cannot_be_reverted_fails_with_a_command_that_helps(scene, space):
    space.add("configmaps/fixed", data={"a": "old"}, immutable=True)
    recreate(space, "configmaps/fixed", data={"a": "new"}, immutable=True)
    space.add("configmaps/gone", data={"a": "old"})
    space.remove("configmaps/gone")
    space.add("configmaps/untouched")

    steps = revert(scene, space, "cm/fixed", "cm/gone", "cm/untouched", code=1)
    assert "the journal has no edit of it" in steps["untouched"]["reason"]
    assert paths(steps["fixed"], "kept") == ["data.a"]
    space.remove("configmaps/fixed")
    for name in ("fixed", "gone"):
        follow(steps[name]["reason"])
        assert space.get(f"configmaps/{name}")["data"] == {"a": "old"}


def test_a_field_that_the_table_lacks_is_shown_and_goes_back_or_stays(scene, space, monkeypatch):
    def template(hostname, image):
        pod = POD | {"hostname": hostname} | with_image(image)["template"]["spec"]
        return WORKLOAD | {"template": TEMPLATE | {"spec": pod}}

    edits = {"itself": template("new", "c:1"), "another": template("old", "c:2")}
    for name, spec in edits.items():
        made = space.add(f"deployments/{name}", spec=template("old", "c:1"))
        space.patch(f"deployments/{name}", spec=spec)
    monkeypatch.setattr(
        protobuf_documents,
        "fields_of",
        lambda message: {n: f for n, f in kube_schema.fields_of(message).items() if f.name != "hostname"},
    )

    steps = revert(scene, space, "deploy/itself", "deploy/another")
    assert steps["itself"]["undoes"][0]["fields"] == ["spec.template.spec.#16"]
    assert (paths(steps["itself"]), paths(steps["another"])) == (["spec.template.spec.hostname"], [IMAGE])
    assert [space.get(f"deployments/{name}")["spec"] for name in edits] == [made["spec"]] * 2


@pytest.mark.endurance
def test_a_snapshot_is_the_source_if_it_is_named_or_there_is_no_journal(scene, space, tmp_path):
    space.add("configmaps/app", data={"a": "saved"})
    name = scene.save()
    assert revert(scene, space, "cm/app", "--from", name)["app"]["action"] == "unchanged"
    for value in "12":
        space.patch("configmaps/app", data={"a": value})
    step = revert(scene, space, "cm/app", "--from", name, "--dry-run")["app"]
    assert (step["fields"][0]["new"], len(step["undoes"])) == ("saved", 2)

    scene.run("fetch", name, "--to", tmp_path / name)
    flags = (
        "--kubeconfig",
        scene.kube.kubeconfig,
        "--etcd-snapshot-dir",
        tmp_path,
        "--data-dir",
        tmp_path / "none",
    )
    done = invoke("revert", "cm/app", "-n", space.name, "--yes", *flags)
    assert "there is no journal" in done.stderr and name in done.stderr
    assert "undoes all later changes that no journal has recorded" in done.stdout
    assert "no journal" in invoke("revert", "cm/app", "--edit", 5, *flags, code=2).stderr
    assert space.get("configmaps/app")["data"] == {"a": "saved"}


def test_the_plan_warns_of_an_autoscaler_only_if_it_changes_the_replicas_of_its_target(scene, space):
    edits = {"scaled": {"replicas": 5}, "image": with_image("c:2"), "free": {"replicas": 5}}
    for name, spec in edits.items():
        space.add(f"deployments/{name}", spec=WORKLOAD)
        space.patch(f"deployments/{name}", spec=spec)
    for name in ("scaled", "image"):
        target = {"apiVersion": "apps/v1", "kind": "Deployment", "name": name}
        scene.kube.call(
            "POST",
            f"/apis/autoscaling/v2/namespaces/{space.name}/horizontalpodautoscalers",
            {"metadata": {"name": "for-" + name}, "spec": {"scaleTargetRef": target, "maxReplicas": 9}},
        )
    steps = revert(scene, space, *(f"deploy/{name}" for name in edits), "--dry-run")
    assert {name: step["warnings"] for name, step in steps.items() if step["warnings"]} == {
        "scaled": ["the HorizontalPodAutoscaler for-scaled will set the replicas again"]
    }


@pytest.mark.parametrize(
    ("args", "code", "text"),
    [
        ((), 2, "name objects"),
        (("deploy",), 2, "expected KIND/NAME"),
        (("cm/a", "cm/b", "--edit", "5"), 2, "one edit of one object"),
        (("cm/a", "--edit", "5", "--at-revision", "4"), 2, "one edit of one object"),
        (("cm/misspelt",), 1, "cm/misspelt is not in the journal"),
        (("cm/misspelt", "--from=latest"), 1, "take a point at which it existed"),
        (("cm/a", "--kubeconfig=/dev/null"), 2, "name another with --kubeconfig"),
    ],
)
def test_bad_input_is_explained(scene, args, code, text):
    assert text in scene.run("revert", *args, code=code).stderr


def test_a_broken_kubeconfig_is_explained_without_being_quoted(scene, tmp_path):
    file = scene.kube.write_kubeconfig(tmp_path / "kubeconfig")
    text = file.read_text()
    for broken, told in (
        (text.replace("\n    token:", "\n\ttoken:"), f"broken at line {len(text.splitlines())}"),
        (re.sub("(authority-data: ).*", r"\1bm9uZQ==", text), "its certificate-authority"),
    ):
        file.write_text(broken)
        said = scene.run("revert", "cm/a", "--kubeconfig", file, code=2).stderr
        assert told in said and scene.kube.token not in said


@pytest.mark.endurance
def test_the_journals_lag_is_named_and_a_journal_that_ends_long_ago_is_warned_of(scene, space, monkeypatch):
    edited(space, "app")
    edit = space.get("configmaps/app")["metadata"]["resourceVersion"]
    scene.settle()
    runs = (("revert", "--dry-run"), 0), (("revert", "--dry-run", "--edit", edit), 0), (("undelete",), 1)
    for is_old in (False, True):
        for args, code in runs:
            said = scene.run(*args, "cm", "app", "-n", space.name, code=code).stderr
            assert said.count("check that 'serve' runs") == is_old
        monkeypatch.setattr(source, "now", lambda: now() + timedelta(hours=1))
    assert "the journal is up to 100ms behind" in said
