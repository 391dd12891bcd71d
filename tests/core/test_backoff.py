"""The pauses of exponential backoff."""

from coordinator.core.backoff import Backoff


def test_pauses_double_up_to_the_longest_however_many_failures_there_were():
    assert [Backoff(0.5, 3).pause(failures) for failures in (0, 1, 2, 3, 10**6)] == [0.5, 1, 2, 3, 3]


def test_jitter_only_lengthens_a_pause():
    pauses = {Backoff(2, 8, jitter=0.25).pause(0) for _ in range(50)}
    assert len(pauses) > 1 and all(2 <= pause <= 2.5 for pause in pauses)
