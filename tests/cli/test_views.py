"""The views for people: `ls -o rounds` and `config --set`."""

import json
import re
from dataclasses import replace
from datetime import timedelta

from coordinator.catalog.snapshot_file import Record
from coordinator.cli.rounds_view import print_rounds
from coordinator.core.times import now
from coordinator.repository.note_types import Drill, Hold, Suspicion
from coordinator.status.listing import Listing
from tests.support.restores import invoke
from tests.support.services import coordinator_on, coordinator_with, save


def table(text):
    """Return the rows of a table whose cells may hold spaces, each by the names in its header."""
    header, *lines = text.splitlines()
    starts = [word.start() for word in re.finditer(r"\S+", header)]
    spans = list(zip(starts, [*starts[1:], None], strict=True))
    return [{header[a:b].strip(): line[a:b].strip() for a, b in spans} for line in lines]


def test_ls_by_round_has_one_row_for_all_of_a_rounds_copies(etcd, folder, tmp_path):
    (far := tmp_path / "far").mkdir()
    node = folder.node(etcd, destinations=json.dumps([{"name": "far", "url": f"file://{far}"}]))
    config = ("-c", node.config_file)
    invoke("save", "--name", "first", *config)
    invoke("save", "--name", "second", "--hold", "7d1h", *config)
    (lost,) = [name for name in folder.names() if name.startswith("first-n2")]
    folder.remove(lost)

    first, second = table(invoke("ls", "-o", "rounds", *config).stdout)
    assert list(first) == ["Snapshot", "Age", "Nodes", "Size", "Stores", "Drill", "Hold"]
    assert (first["Nodes"], first["Stores"], first["Hold"]) == ("3", "far, local, s3 2/3", "-")
    assert (second["Stores"], second["Hold"]) == ("far, local, s3", "7 d left")
    assert second["Snapshot"] in folder.names() and re.fullmatch(r"[\d.]+ [KM]iB", second["Size"])
    assert invoke("ls", *config).stdout.split()[:4] == ["Name", "Location", "Size", "Created"]


async def test_a_round_is_named_after_a_good_copy_and_shows_its_worst_drill(etcd, tmp_path, capsys):
    async with coordinator_with(coordinator_on(etcd, tmp_path).settings) as coordinator:
        await save(coordinator)
        one, two, three = sorted(await coordinator.storage.local.list(), key=lambda copy: copy.name)

    def shown(*copies):
        capsys.readouterr()
        items = Listing.of(copies, "k3s", []).items
        print_rounds(list(map(Record, items)), now() + timedelta(hours=3))
        return table(capsys.readouterr().out)

    booted = replace(three, drill=Drill(result="good", depth="checksum", proven="boot"))
    (row,) = shown(one, replace(two, hold=Hold()), booted)
    assert (row["Snapshot"], row["Age"], row["Drill"]) == (three.name, "3 h ago", "good (boot)")
    assert row["Hold"] == "until released (1/3)"
    (row,) = shown(replace(one, drill=Drill(result="damaged")), replace(two, suspicion=Suspicion()), booted)
    assert (row["Snapshot"], row["Drill"]) == (three.name, "damaged")
    assert sorted(row["Warning"].split(", ")) == ["1 damaged", "1 suspect"]
    assert len(shown(one, replace(two, metadata={}), replace(three, metadata={}))) == 3  # As k3s's copies.
    assert shown() == []


def test_config_can_leave_out_what_nothing_has_set():
    flags = ("--etcd-snapshot-retention", "5", "--api-token", "a-secret-token")  # 5 is also the default.
    shown = json.loads(invoke("config", "--set", "-o", "json", *flags).stdout)
    assert shown.keys() == {"etcd-snapshot-retention", "api-token", "cluster-config"}
    text = invoke("config", "--set", *flags).stdout
    assert {row["Setting"] for row in table(text)} == shown.keys() and "a-secret" not in text
    assert "drill-depth" in invoke("config", *flags).stdout
