import pytest

from skerry.errors import UnavailableError
from skerry.v1.audit_pb2 import AuditRecord
from skerry_gateway.spool import Attempt, Entry, Outcome, Spool


class Receiver:
    def __init__(self):
        self.batches, self.is_down = [], False

    async def __call__(self, batch):
        self.batches.append(batch)
        if self.is_down:
            raise UnavailableError("down")

    def counts(self):
        batches = {batch.batch_id: batch for batch in self.batches}.values()
        return [(record.kind, record.path, record.count) for b in batches for record in b.records]


def entry(path):
    return Entry(AuditRecord.KIND_ALLOW, "sbx-a", Attempt("http", "a.test", path=path), "", "", "")


async def test_it_stays_within_its_bound_and_then_says_how_much_was_lost(tmp_path):
    spool = Spool(tmp_path, 600_000, receiver := Receiver())
    outcomes = [spool.add(entry(f"/{number}")) for number in range(10_000)]
    kept = outcomes.count(Outcome.WRITTEN)
    assert 500_000 < sum(path.stat().st_size for path in tmp_path.iterdir()) <= 600_000
    receiver.is_down = True
    with pytest.raises(UnavailableError):
        await spool.flush()
    assert spool.add(entry("/still-full")) == Outcome.LOST
    receiver.is_down = False
    await spool.flush()
    assert receiver.counts() == [
        *((AuditRecord.KIND_ALLOW, f"/{number}", 1) for number in range(kept)),
        (AuditRecord.KIND_RECORDS_LOST, "", 10_001 - kept),
    ]
    assert (list(tmp_path.iterdir()), spool.add(entry("/"))) == ([], Outcome.WRITTEN)


async def test_repeats_are_counted_and_a_torn_line_spoils_no_other(tmp_path):
    spool = Spool(tmp_path, 1 << 20, Receiver())
    for path in "aaab":
        spool.add(entry(path * 1000))
    spool.close()
    with next(tmp_path.iterdir()).open("ab") as segment:
        segment.write(b"\n[1, 17")
    await Spool(tmp_path, 1 << 20, receiver := Receiver()).flush()
    totals = {"a" * 256: 0, "b" * 256: 0}
    for _, path, count in receiver.counts():
        totals[path] += count
    assert list(totals.values()) == [3, 1]
