"""The soak's rule for what retention may remove must be neither stricter nor laxer than promise 7."""

import pytest

from tests.soak.displacement import Seen, is_displaced

TICK, START = 10, 1_700_000_000


def tick(number, node="n1", **facts):
    second = START + number * TICK
    return f"scheduled-{node}-{second}", Seen(round=f"scheduled-{second}", **facts)


def base(number, **facts):
    second = START + number * TICK
    return f"scheduled-n1-{second}", Seen(round=f"scheduled-{second}-journal-abcd", **facts)


def displaced(copy, *others):
    return is_displaced(*copy, dict(others), TICK)


@pytest.mark.parametrize("own", [tick(0), tick(0, corrupt=True), tick(0, is_base=True)])
def test_a_scheduled_copy_goes_after_three_later_rounds_and_no_sooner(own):
    assert displaced(own, tick(1), tick(2), tick(3))
    assert not displaced(own, tick(1), tick(2))


@pytest.mark.parametrize(
    "third",
    [
        pytest.param(tick(-1), id="an earlier round"),
        pytest.param(tick(0, "n2"), id="its own round"),
        pytest.param(tick(2, "n2"), id="a round that has been counted"),
        pytest.param(tick(3, era=1), id="another history"),
        pytest.param(tick(3, corrupt=True), id="a corrupt copy"),
        pytest.param(tick(3, quorum=False), id="a copy without quorum"),
        pytest.param(base(3, is_base=True), id="a base"),
        pytest.param(base(3), id="a base that claims to be scheduled"),
        pytest.param((f"on-demand-n1-{START + 30}", tick(3)[1]), id="another prefix"),
    ],
)
def test_only_later_good_rounds_of_the_same_history_count(third):
    assert not displaced(tick(0), tick(1), tick(2), third)


def test_a_base_goes_after_one_later_good_round_of_its_history():
    own = base(0, is_base=True)
    assert displaced(own, tick(1))
    assert not displaced(own, tick(1, era=1), tick(2, corrupt=True))


def test_a_copy_without_quorum_goes_only_after_a_later_one_of_its_node():
    own = tick(0, quorum=False)
    assert displaced(own, tick(1, quorum=False))
    assert not displaced(own, tick(1, "n2"), tick(2, "n2"), tick(3, "n2"))
