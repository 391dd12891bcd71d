"""Both versions go through every command and route. The present one must answer all that the release did."""

from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from coordinator.rig.etcd import LoopbackEtcd
from tests.released.facts import api_shape, assert_kept, json_shape, metrics_shape
from tests.released.sites import JOURNAL, names_in, wait_for_journal
from tests.released.versions import PRESENT, ROOT
from tests.support.services import ask
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.released, pytest.mark.timeout(900)]

CONFIG_MAPS = "/api/v1/namespaces/default/configmaps"


class Tour:
    """Runs commands and requests, checks their exit codes and statuses, and keeps the shapes of the JSON."""

    def __init__(self, instance):
        self.instance = instance
        self.commands, self.routes, self.printed, self.replied = set(), set(), set(), set()

    def run(self, command, *args, code=0):
        document = ask(self.instance, command, *args, code=code)
        self.commands.add(command)
        self.printed |= set(json_shape(document, f"{command} (exit {code}) "))
        return document

    def ask(self, method, route, status=200, json=None, **parts):
        reply = self.instance.request(method, route.format(**parts), json)
        assert reply.status == status, f"{self.instance.version.name}: {method} {route}: {reply.text}"
        self.routes.add((method.lower(), route))
        where = f"{method} {route} {status} {reply.headers.get_content_type()} "
        document = reply.json() if "json" in reply.headers.get_content_type() else reply.text
        if route != "/openapi.json":  # It has a test of its own.
            self.replied |= set(json_shape(document, where))
        self.replied |= {f"{where}has {name}" for name in reply.headers if name == "Location"}
        return document


def take_tour(site, version, stopped_member):
    instance = site.instance(version, etcd_snapshot_retention=1, **JOURNAL).start()
    tour, kube = Tour(instance), site.rig.kube
    wait_for_journal(instance)
    name = f"tour-{site.bucket}"
    kube.call("POST", CONFIG_MAPS, {"metadata": {"name": name}, "data": {"a": "b"}})
    first = names_in(tour.run("save"))["s3"]
    kube.call("DELETE", f"{CONFIG_MAPS}/{name}")
    wait_for_journal(instance, site.write()[0])

    tour.run("verify", first, "--depth=boot", "--store=s3")
    tour.run("hold", first, "--for=30d")
    tour.run("delete", first, code=1)
    tour.run("ls")
    tour.run("release", first)
    tour.run("prune", "--dry-run")
    tour.run("fetch", first, "--to", site.new_path())
    tour.run("objects", first)
    tour.run("diff", first, "live", "-n", "default")
    tour.run("history", f"configmap/{name}", "-n", "default")
    tour.run("undelete", f"configmap/{name}", "-n", "default", "--yes")
    tour.run("rescue", "--from-data-dir", stopped_member, "--to", site.new_path())
    tour.run("check")
    tour.run("config")
    assert instance.run("save", "--no-such-flag").returncode == 2

    round_ = tour.ask("POST", "/v1/snapshots", 201)
    second = names_in(round_)["s3"]
    tour.ask("POST", "/v1/snapshots", 400, {"nodes": ["nowhere"]})
    tour.ask("GET", "/v1/rounds/{id}", id=round_["id"])
    tour.ask("GET", "/v1/rounds/{id}", 404, id="unknown")
    tour.ask("PUT", "/v1/snapshots/{name}/hold", json={"duration": "30d"}, name=second)
    tour.ask("DELETE", "/v1/snapshots/{name}", 409, name=second)
    for route in ("/v1/snapshots", "/v1/status", "/v1/journal", "/", "/healthz", "/readyz"):
        tour.ask("GET", route)
    tour.ask("DELETE", "/v1/snapshots/{name}/hold", name=second)
    tour.ask("DELETE", "/v1/snapshots/{name}", name=second)
    tour.ask("POST", "/v1/prune", json={"dry_run": True})
    tour.run("restore", first, "--to", site.new_path())
    tour.api = tour.ask("GET", "/openapi.json")
    tour.metrics = tour.ask("GET", "/metrics")

    # A service that starts reads the result of the drill from the store.
    instance.restart()
    series = "coordinator_last_good_drill_timestamp_seconds{"
    tour.metrics += wait_until(lambda: series in (text := instance.get("/metrics").text) and text, series)
    instance.stop()
    return tour


@pytest.fixture(scope="module")
def tours(old, make_site, tmp_path_factory):
    with LoopbackEtcd(tmp_path_factory.mktemp("stopped"), size=1, tls=False) as etcd:
        etcd.etcdctl("put", "a", "b")
        etcd.members[0].stop()
    data = etcd.members[0].data_dir
    return SimpleNamespace(old=take_tour(make_site(), old, data), new=take_tour(make_site(), PRESENT, data))


def test_the_tour_leaves_out_nothing_that_was_released(tours, offered):
    assert tours.old.commands == {
        name for name, flags in offered["commands"].items() if "-o takes json" in flags
    }
    assert tours.old.routes == {
        (method, path) for path, methods in tours.old.api["paths"].items() for method in methods
    }
    families = list(text_string_to_metric_families(tours.old.metrics))
    assert {family.name for family in families} == {family.name for family in families if family.samples}


def test_commands_print_every_key(tours):
    assert_kept(tours.old.printed, tours.new.printed)


def test_routes_reply_with_every_key(tours):
    assert_kept(tours.old.replied, tours.new.replied)


def test_the_openapi_document_has_every_route_parameter_and_key(tours):
    assert_kept(api_shape(tours.old.api), api_shape(tours.new.api))


def test_every_metric_keeps_its_type_and_labels(tours):
    assert_kept(metrics_shape(tours.old.metrics), metrics_shape(tours.new.metrics))


def test_a_program_that_was_written_for_the_release_still_runs(old, make_site):
    for version in (old, PRESENT):
        config = make_site().instance(version, s3=False, kube=False).config_file
        assert version.python(ROOT / "tests/released/released_program.py", config).stdout.endswith("ok\n")
