"""The routes of a real service: who may call them, what they reply, and the OpenAPI document."""

import base64
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import pytest

from coordinator.api.handlers import HANDLERS
from coordinator.api.routes import ROUTES
from tests.support import FaultProxy, wait_until
from tests.support.metrics import metric
from tests.support.services import coordinator_on, is_put, local_copies, s3_behind

SAVE_TOKEN = "save-only-token"


def validate(document, schema, value):
    jsonschema.Draft202012Validator(schema | {"components": document["components"]}).validate(value)


def checked(instance):
    """From now on each reply must have a status, a media type and a body that its route lists."""
    document, send = instance.get("/openapi.json").json(), instance.request

    def request(method, path, body=None, **options):
        reply = send(method, path, body, **options)
        for pattern, operations in document["paths"].items():
            operation = operations.get(method.lower())
            if operation and re.fullmatch(re.sub(r"{\w+}", "[^/]+", pattern), path.partition("?")[0]):
                content = operation["responses"][str(reply.status)]["content"]
                if schema := content[reply.headers.get_content_type()].get("schema"):
                    validate(document, schema, reply.json())
                if isinstance(body, dict) and reply.status < 300:
                    validate(
                        document, operation["requestBody"]["content"]["application/json"]["schema"], body
                    )
                return reply
        assert reply.status in (404, 405)
        return reply

    instance.request = request
    return instance


@pytest.fixture(scope="module")
def shared_proxy(minio):
    with FaultProxy(minio.url) as proxy:
        yield proxy


@pytest.fixture
def s3(shared_proxy):
    yield shared_proxy
    shared_proxy.clear()


@pytest.fixture(scope="module")
def service(etcd, minio, shared_proxy, tmp_path_factory):
    """Every reply that it gives to these tests is checked against its OpenAPI document."""
    directory, s3 = tmp_path_factory.mktemp("api"), s3_behind(shared_proxy, minio)
    with coordinator_on(etcd, directory, s3, api_save_token=SAVE_TOKEN) as instance:
        yield checked(instance)
        assert "Traceback" not in instance.log
        assert instance.token not in instance.log


def detail(reply, status):
    assert (reply.status, reply.headers.get_content_type()) == (status, "application/problem+json")
    return reply.json()["detail"]


def basic(password):
    return "Basic " + base64.b64encode(f"anyone:{password}".encode()).decode()


def test_the_token_goes_as_bearer_or_as_the_basic_password(service):
    for header in (f"Bearer {service.token}", f"bearer  {service.token}", basic(service.token)):
        assert service.get("/v1/snapshots", headers={"Authorization": header}).status == 200


@pytest.mark.parametrize(
    "header", ["", "Bearer", "Bearer wrong", "Bearer é", "Basic é", "Basic x", basic("")]
)
def test_without_the_token_nothing_is_read_or_saved(service, header):
    before = local_copies(service)
    for method, path in (
        ("POST", "/v1/snapshots"),
        ("GET", "/v1/snapshots"),
        ("GET", "/v1/rounds/x"),
        ("GET", "/v1/status"),
        ("GET", "/"),
    ):
        assert "api-token" in detail(service.request(method, path, headers={"Authorization": header}), 401)
    assert local_copies(service) == before


def test_health_and_metrics_need_neither_a_token_nor_s3(service, s3):
    s3.refuse()
    for path in ("/healthz", "/readyz", "/metrics", "/openapi.json"):
        assert service.get(path, headers={"Authorization": ""}).status == 200


SCRIPT = {"X-Requested-With": "x"}


@pytest.mark.parametrize(
    ("headers", "status", "cause"),
    [
        (SCRIPT | {"Sec-Fetch-Site": "cross-site"}, 403, "other sites"),
        (SCRIPT | {"Sec-Fetch-Site": "same-site"}, 403, "other sites"),
        (SCRIPT | {"Origin": "http://other.invalid"}, 403, "other sites"),
        (SCRIPT | {"Origin": "null"}, 403, "other sites"),
        ({"Sec-Fetch-Site": "same-origin"}, 403, "X-Requested-With"),
        ({"Referer": "http://other.invalid/"}, 403, "X-Requested-With"),
        # These get as far as the body.
        ({}, 400, "JSON"),
        (SCRIPT | {"Origin": "http://backup.invalid:1", "Host": "backup.invalid:1"}, 400, "JSON"),
        (SCRIPT | {"Origin": "https://proxy.invalid", "Sec-Fetch-Site": "same-origin"}, 400, "JSON"),
    ],
)
def test_a_browser_may_save_only_from_the_page_itself(service, headers, status, cause):
    reply = service.post(body=b"?", headers=headers | {"Authorization": basic(service.token)})
    assert cause in detail(reply, status)


def test_the_save_token_saves_and_reads_and_the_rest_needs_the_full_one(service):
    limited = {"Authorization": f"Bearer {SAVE_TOKEN}"}
    saved = service.post(body={"name": "limited", "nodes": ["n1"]}, headers=limited)
    snapshot = f"/v1/snapshots/{saved.json()['snapshots'][0]['name']}"
    for path in ("/", "/v1/status", "/v1/snapshots", saved.headers["Location"]):
        assert service.get(path, headers=limited).status == 200
    for method, path, body, status in (
        ("POST", "/v1/prune", {"name": "limited"}, 200),
        ("PUT", f"{snapshot}/hold", None, 200),
        ("DELETE", snapshot, None, 409),
        ("DELETE", f"{snapshot}/hold", None, 200),
        ("DELETE", snapshot, None, 200),
    ):
        assert "send api-token" in detail(service.request(method, path, body, headers=limited), 403)
        assert len(local_copies(service, "limited-")) == 1
        assert service.request(method, path, body).status == status
    assert service.request("DELETE", snapshot).status == 404
    for path in ("/v1/defrag", "/v1/member/defrag"):
        assert "defragment, send api-token" in detail(service.post(path, {}, headers=limited), 403)


def test_each_declared_route_has_one_handler_and_each_handler_a_declared_route():
    handled = [(handler.method, re.sub(r":.*?}", "}", handler.path)) for handler in HANDLERS]
    assert sorted(handled) == sorted({(route.method, route.path) for route in ROUTES})


def test_the_openapi_document_has_every_route_and_can_refuse_a_reply(service):
    document = service.get("/openapi.json").json()
    described = {(method.upper(), path) for path, methods in document["paths"].items() for method in methods}
    assert described == {(route.method, route.path) for route in ROUTES}
    for schema in document["components"]["schemas"].values():
        jsonschema.Draft202012Validator.check_schema(schema)
    assert set(re.findall(r'schemas/(\w+)"', service.get("/openapi.json").text)) == set(
        document["components"]["schemas"]
    )
    status = service.get("/v1/status").json()
    with pytest.raises(jsonschema.ValidationError):
        validate(document, {"$ref": "#/components/schemas/Status"}, status | {"verdict": "fine"})


@pytest.mark.endurance
def test_the_status_follows_failures_and_is_the_same_after_a_restart(service, s3):
    # An upload that an earlier test left waiting would change the status when it got through.
    home = Path(service.settings["etcd-snapshot-dir"]).parent
    wait_until(lambda: not list(home.rglob("pending/*.json")), "late uploads", 90)
    service.post()
    s3.answer(403, "AccessDenied", lambda request: is_put(request) and "-n2-" in request.path)
    service.post(body={"name": "refused", "nodes": ["n2"]})
    before = service.get("/v1/status").json()
    assert before["verdict"] == "at-risk"
    failure = before["failures"][0]
    assert (failure["node"], failure["store"], failure["resolved"]) == ("n2", "s3", False)
    assert failure["cause"] in before["reasons"][0]["text"]
    service.restart()
    after = service.get("/v1/status").json()
    for key in ("verdict", "rounds", "failures", "sizes", "stores"):
        assert after[key] == before[key]
    s3.clear()
    service.post()
    wait_until(lambda: service.get("/v1/status").json()["verdict"] == "protected")


def test_the_status_answers_while_s3_hangs(service, s3):
    service.post(body={"nodes": ["n1"]})
    s3.hold()
    status = service.get("/v1/status", timeout=30).json()
    assert status["verdict"] == "at-risk"
    assert "in S3 cannot be listed: no answer" in status["reasons"][0]["text"]


def test_a_prune_that_cannot_list_s3_gives_500_with_the_report(service, s3):
    s3.answer(403, "AccessDenied")
    reply = service.post("/v1/prune", {"dry_run": True})
    assert reply.status == 500 and reply.json()["errors"]


def test_a_bare_post_saves_every_member_to_both_stores(service):
    rounds = metric(service, "rounds_total", trigger="on-demand", status="ok")
    reply = service.post()
    round_ = reply.json()
    assert (reply.status, round_["status"], round_["catalog"]) == (201, "ok", "off")
    copies = round_["snapshots"]
    assert [(c["node"], c["store"]) for c in copies] == [
        (node, store) for node in ("n1", "n2", "n3") for store in ("local", "s3")
    ]
    assert {c["name"] for c in copies} <= set(local_copies(service, "on-demand-"))
    assert service.get(reply.headers["Location"]).json() == round_
    listed = {item["spec"]["location"] for item in service.get("/v1/snapshots").json()["items"]}
    assert {c["location"] for c in copies} <= listed
    assert metric(service, "rounds_total", trigger="on-demand", status="ok") == rounds + 1
    assert metric(service, "snapshot_size_bytes", node="n3", store="s3") == copies[-1]["size"] > 0


def test_a_body_picks_prefix_and_nodes_whatever_its_content_type(service):
    body = '\ufeff{"name": "före upgrade", "nodes": ["N2"]}\r\n'.encode()
    reply = service.post(body=body, headers={"Content-Type": "application/x-www-form-urlencoded"})
    assert reply.status == 201
    assert [c["name"].rpartition("-")[0] for c in reply.json()["snapshots"]] == ["före upgrade-n2"] * 2


BAD_BODIES = {
    "form": (b"name=x", 400, "JSON"),
    "cut short": (b'{"name": "x"', 400, "JSON"),
    "not UTF-8": (b"\xff\xfe", 400, "JSON"),
    "deep": (b"[" * 50_000, 400, "JSON"),
    "list": ([], 400, "object"),
    "unknown field": ({"dir": "x"}, 400, "dir"),
    "wait as text": ({"wait": "false"}, 400, "wait"),
    "nodes as text": ({"nodes": "n1"}, 400, "nodes"),
    "unknown node": ({"nodes": ["n1", "n9"]}, 400, "'n9'; the nodes are n1, n2, n3"),
    "empty name": ({"name": ""}, 400, "empty"),
    "path as name": ({"name": "a/../b"}, 400, "slash"),
    "parent as name": ({"name": "../x"}, 400, "starts with a dot"),
    "newline in name": ({"name": "a\nb"}, 400, "control"),
    "long name": ({"name": "a" * 300}, 400, "too long"),
    "oversized": (b" " * 70_000, 413, "64 KiB"),
}


@pytest.mark.parametrize(("body", "status", "cause"), BAD_BODIES.values(), ids=BAD_BODIES)
def test_a_bad_body_is_explained_and_saves_nothing(service, body, status, cause):
    before = local_copies(service)
    assert cause in detail(service.post(body=body), status)
    assert local_copies(service) == before


@pytest.mark.parametrize(
    ("method", "path", "status", "cause"),
    [
        ("POST", "/v1/snapshots?name=x", 400, "JSON body"),
        ("PUT", "/v1/snapshots", 405, "Allow"),
        ("DELETE", "/v1/snapshots/..%2Fx", 400, "../x"),
        ("PUT", "/v1/snapshots/..%2Fx/hold", 400, "../x"),
        ("DELETE", "/v1/snapshots/..%2Fx/hold", 400, "../x"),
        ("GET", "/v2", 404, "no such route"),
        ("GET", "/v1/rounds/nope", 404, "no such round"),
        ("GET", "/v1/rounds/nope?wait=nan", 400, "0 to 60"),
    ],
)
def test_other_mistakes_are_problem_documents(service, method, path, status, cause):
    assert cause in detail(service.request(method, path), status)


def test_without_waiting_the_location_follows_the_round(service, s3):
    hold = s3.hold(is_put)
    reply = service.post(body={"wait": False})
    assert reply.status == 202
    wait_until(lambda: hold.hits)
    running = service.get(reply.headers["Location"]).json()
    assert (running["status"], len(running["progress"])) == ("running", 3)
    assert metric(service, "running_rounds") == 1
    hold.release()
    assert service.get(reply.headers["Location"] + "?wait=60").json()["status"] == "ok"


def test_a_store_without_a_copy_gives_500_with_the_round(service, s3):
    s3.answer(403, "AccessDenied")
    failures = metric(service, "snapshot_failures_total", node="n1", store="s3")
    reply = service.post(body={"nodes": ["n1"]})
    assert (reply.status, reply.json()["status"]) == (500, "partial")
    assert {c["store"]: bool(c["error"]) for c in reply.json()["snapshots"]} == {"local": False, "s3": True}
    assert metric(service, "snapshot_failures_total", node="n1", store="s3") == failures + 1


def test_one_failed_upload_still_gives_201(service, s3):
    s3.answer(403, "AccessDenied", lambda request: "-n2-" in request.path)
    reply = service.post()
    assert (reply.status, reply.json()["status"]) == (201, "partial")


def test_with_s3_down_the_list_is_marked_as_incomplete(service, s3):
    service.post(body={"nodes": ["n1"]})
    s3.refuse()
    reply = service.get("/v1/snapshots")
    assert s3.endpoint in detail(reply, 502)
    assert sorted(item["spec"]["snapshotName"] for item in reply.json()["items"]) == local_copies(service)


def test_a_client_that_hangs_up_cancels_nothing(service, s3):
    hold = s3.hold(lambda request: is_put(request) and "hung-up" in request.path)  # Not a late upload.
    body = '{"name": "hung-up"}'
    host, port = service.settings["api-listen"].split(":")
    with socket.create_connection((host, port)) as connection:
        head = f"Host: x\r\nAuthorization: Bearer {service.token}\r\nContent-Length: {len(body)}"
        connection.sendall(f"POST /v1/snapshots HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        wait_until(lambda: hold.hits)
    assert metric(service, "running_rounds") == 1
    hold.release()
    wait_until(lambda: not metric(service, "running_rounds"))
    items = service.get("/v1/snapshots").json()["items"]
    assert sum(item["spec"]["snapshotName"].startswith("hung-up") for item in items) == 6


def test_an_idempotency_key_gives_one_round_also_at_once_and_after_a_restart(service):
    def post(_=None, name="once"):
        return service.post(body={"name": name}, headers={"Idempotency-Key": "k1"})

    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(post, range(8)))
    service.restart()
    assert {(reply.status, reply.text) for reply in [*replies, post()]} == {(201, replies[0].text)}
    assert len(local_copies(service, "once-")) == 3
    assert "different request" in detail(post(name="other"), 400)


def test_a_refused_request_does_not_use_up_its_key(service):
    headers = {"Idempotency-Key": "k2"}
    assert service.post(body={"nodes": ["n9"]}, headers=headers).status == 400
    assert service.post(body={"nodes": ["n1"]}, headers=headers).status == 201


@pytest.mark.endurance
def test_the_66th_save_of_a_member_gets_429(etcd, minio, s3, tmp_path):
    s3.hold(is_put)
    with coordinator_on(etcd, tmp_path, s3_behind(s3, minio)) as service:
        checked(service)
        body = {"nodes": ["n1"], "wait": False}
        assert {service.post(body=body).status for _ in range(65)} == {202}
        refused = service.post(body=body)
        assert "64 saves are waiting for n1" in detail(refused, 429)
        assert refused.headers["Retry-After"]
        assert service.post(body=body | {"nodes": ["n2"]}).status == 202
        service.kill()
