from skerry_dataplane.activity import Activity
from skerry_dataplane.jail import Jail


def test_a_call_that_ends_late_puts_nothing_back_in_an_emptied_jail(tmp_path):
    activity = Activity(Jail(tmp_path, 0, tmp_path))
    activity.touch(seconds_ago=3600)
    assert activity.idle_seconds >= 3599
    with activity.in_use():
        (mark,) = tmp_path.iterdir()
        mark.unlink()
    assert list(tmp_path.iterdir()) == []
