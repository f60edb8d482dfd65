import pytest

from engine_worker.runtime.stalls import LONGEST_GRACE_SECONDS, Activity, Effort


def stuck_after(seconds, effort, grace_seconds):
    activity = Activity(lambda: grace_seconds)
    for _ in range(seconds + 1):
        activity.tick(1, lambda: effort)
    return activity.stuck_seconds


@pytest.mark.parametrize(
    ("effort", "grace_seconds", "excused"),
    [
        (Effort.NONE, 100, 0),
        (Effort.COMPUTING, 0, 0),
        (Effort.COMPUTING, 100, 100),
        (Effort.COMPUTING, 10**6, LONGEST_GRACE_SECONDS),
        (Effort.COMPILING, 0, LONGEST_GRACE_SECONDS),
    ],
)
def test_only_work_is_excused_and_only_for_so_long(effort, grace_seconds, excused):
    assert stuck_after(excused, effort, grace_seconds) == 0
    assert stuck_after(excused + 7, effort, grace_seconds) == 7


def test_waiting_for_work_is_no_stall_and_progress_ends_one():
    activity = Activity(lambda: 0)

    def tick_thrice():
        for _ in range(3):
            activity.tick(1, lambda: Effort.NONE)
        return activity.stuck_seconds

    assert activity.wait_for(tick_thrice) == 0
    assert tick_thrice() == 2
    activity.progress += 1
    activity.tick(1, lambda: Effort.NONE)
    assert activity.stuck_seconds == 0
