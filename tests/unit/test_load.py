"""What a node reports of its load, and when."""

from skerry.internal.v1.common_pb2 import DISK_PRESSURE_LOW
from skerry.internal.v1.volume_pb2 import Pool
from skerry_services.vm.load import Load, ticks


def test_only_a_change_that_matters_is_reported():
    sent, lost = [], []
    load = Load(Pool(free_mib=1000, snapshot_ids=["a", "b"]), lost.extend)
    assert load.report_to(lambda news: sent.append(news.load)).snapshots_gained == ["a", "b"]
    load.note_cpu(20)
    load.note_pool(Pool(free_mib=940, snapshot_ids=["a", "b"]))
    assert sent == []
    load.note_pool(Pool(free_mib=880, snapshot_ids=["a", "b"]))
    assert sent.pop().free_disk_mib == 880
    load.note_pool(Pool(free_mib=870, snapshot_ids=["a", "b"], pressure=DISK_PRESSURE_LOW))
    assert sent.pop().disk_pressure == DISK_PRESSURE_LOW
    load.note_pool(Pool(free_mib=870, snapshot_ids=["b", "c"], pressure=DISK_PRESSURE_LOW))
    assert (sent[0].snapshots_gained, sent.pop().snapshots_lost, lost) == (["c"], ["a"], ["a"])
    for _ in range(100):
        load.note_cpu(100)
    assert (len(sent) < 10, sent[0].cpu_percent < 50, sent[-1].cpu_percent > 90) == (True,) * 3
    assert load.report_to(sent.append).snapshots_gained == ["b", "c"]


def test_the_processors_that_the_node_may_use_are_counted():
    stat = "cpu  9 9 9 9 9 9 9 9 9 9\ncpu0 1 2 3 40 50 6 7 8 1 1\ncpu1 5 5 5 5 5 5 5 5 5 5\nctxt 7"
    assert ticks(stat, {0}) == (27, 117)
