"""What `latest` picks among the stored copies, what it warns about, and when it refuses to guess."""

import pytest

from tests.support import FaultProxy
from tests.support.restores import YESTERDAY, Site, flipped, samples, tree, with_broken_pages


@pytest.fixture
def site(minio, tmp_path):
    return Site(minio, tmp_path)


def latest(site, *flags):
    result = site.result("restore", "--to", site.out / str(len(tree(site.out))), *flags)
    return result["source"].rpartition("/")[2], result["log"]


def refusal(site, *flags, code):
    said = site.run("restore", "--to", site.out / "new", *flags, code=code).stderr
    assert not tree(site.out)
    return said


def test_the_newest_of_both_stores_is_taken(site):
    site.plant(0, store="local")
    newest = site.plant(1)
    assert latest(site) == (newest, "")
    newest = site.plant(2, store="local")
    assert latest(site) == (newest, "")


def test_damaged_copies_are_passed_over_loudly_and_not_marked(site):
    site.plant(0)
    good = site.plant(1)
    bad = [site.plant(2, flipped(samples()[0])), site.plant(3, with_broken_pages(samples()[0]))]
    for run in range(2):
        done = site.run("restore", "--to", site.out / str(run))
        assert f"from {site.url(good)}" in done.stdout
        assert done.stdout.count("Passed over") == done.stderr.count("cannot be used") == 2
        assert all(name in done.stdout and name in done.stderr for name in bad)
    assert not site.notes("drill")


def test_no_snapshot_or_no_intact_one_is_an_error(site):
    assert "there are no snapshots" in refusal(site, code=1)
    for second in (0, 1):
        site.plant(second, flipped(samples()[0]))
    assert "1 more cannot be used either" in refusal(site, code=1)


def test_quorum_comes_first_but_a_copy_without_is_better_than_none(site):
    lone = site.plant(5, quorum=False)
    name, log = latest(site)
    assert name == lone and "may lack the last writes" in log
    older = site.plant(0)
    name, log = latest(site)
    assert name == older and lone in log and "without quorum" in log


def test_a_copy_from_the_future_is_not_the_latest(site):
    real, future = site.plant(0), site.plant(30 * 86400)
    name, log = latest(site)
    assert name == real and future in log


def test_a_refused_download_does_not_lead_to_an_older_snapshot(site, minio):
    site.plant(0)
    newest = site.plant(1)
    with FaultProxy(minio.url) as s3:
        s3.answer(403, "AccessDenied", lambda r: r.method == "GET" and r.path.endswith(f"/f/{newest}"))
        assert newest in refusal(site, "--etcd-s3-endpoint", s3.url, code=1)
    assert not site.notes("drill")


def test_a_store_that_cannot_be_listed_is_said(site, minio):
    local = site.plant(0, store="local")
    with FaultProxy(minio.url) as s3:
        s3.answer(403, "AccessDenied")
        name, log = latest(site, "--etcd-s3-endpoint", s3.url)
    assert name == local and "may hold a newer snapshot" in log


@pytest.mark.parametrize(
    "history",
    [
        pytest.param([("u1", "e1"), ("u2", "e1")], id="two UIDs"),
        pytest.param([("", "e1"), ("", "e2")], id="two plain etcds"),
        pytest.param([("u1", "e1"), ("u1", "e2"), ("u1", "e1")], id="a clone beside the original"),
    ],
)
def test_latest_refuses_to_guess_between_clusters(site, history):
    names = [site.plant(n, cluster_uid=uid, etcd_cluster_id=etcd) for n, (uid, etcd) in enumerate(history)]
    said = refusal(site, code=2)
    assert "2 clusters" in said and names[-1] in said and names[-2] in said
    site.run("restore", names[0], "--to", site.out / "new")


def test_a_restored_cluster_is_still_one_cluster(site):
    before, after = (site.plant(n, cluster_uid="u", etcd_cluster_id=f"e{n}") for n in (0, 1))
    name, log = latest(site)
    assert name == after and before in log


def test_a_newest_copy_of_unknown_origin_is_pointed_out(site):
    site.plant(0, cluster_uid="u")
    site.snapshots.mkdir(parents=True)
    (site.snapshots / f"etcd-snapshot-new-{YESTERDAY + 1}").write_bytes(samples()[0])
    assert "does not say which cluster" in latest(site)[1]


def test_a_url_never_stands_for_the_same_name_in_another_folder(site):
    old, new = site.plant(0), site.plant(1, samples()[1])
    assert len(site.result("diff", site.url(old), site.url(new))["changes"]) == 1
    elsewhere = site.url(new).replace("/f/", "/other/")
    assert "not in the S3 folder in use" in site.run("diff", site.url(old), elsewhere, code=2).stderr
