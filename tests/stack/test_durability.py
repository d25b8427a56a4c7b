"""Crashes, power cuts and damage. An operation is done or undone, and nothing is half restored."""

import fcntl
import os
import random
import shutil
import subprocess
import threading
import time
from contextlib import contextmanager, suppress

import pytest

from skerry import errors
from skerry_services.volume.manifests import MAX_DEPTH
from tests.support.counter import Counter
from tests.support.faults import immutable, replaced
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def _box(stack):
    stack.forget_builds()
    before = stack.sandbox_traces()
    with stack.client.create() as box:
        counter = Counter.start(box)
        box.checkpoint()
        yield box, counter
    for checkpoint in stack.client.checkpoints.list():
        stack.client.checkpoints.delete(checkpoint)
    eventually(lambda: not (stack.snapshots() or stack.objects()))
    # A snapshot passes through here as it is deleted.
    eventually(lambda: not any(stack.layout.pool.glob("scratch/*")))
    assert stack.sandbox_traces() == before


@pytest.fixture
def box(_box):
    _box[1].step(_box[0])
    return _box[0]


@pytest.fixture
def counter(_box):
    return _box[1]


CRASHES = [
    *(
        (service, verb)
        for service in ("postgres", "controller", "vm", "volume", "dataplane")
        for verb in ("checkpoint", "suspend", "resume", "rollback")
    ),
    *((service, "fork") for service in ("api", "controller", "dataplane")),
    *((service, "rollback") for service in ("api", "network", "gateway")),
]
# One for each verb. The rest are left to the long run.
SAMPLE = {
    ("postgres", "checkpoint"),
    ("controller", "suspend"),
    ("vm", "resume"),
    ("volume", "rollback"),
    ("dataplane", "fork"),
}


@pytest.mark.parametrize(
    ("service", "verb"),
    [pytest.param(*each, marks=() if each in SAMPLE else pytest.mark.long) for each in CRASHES],
)
def test_a_service_is_killed_in_the_middle(stack, box, counter, service, verb):
    """The moment is drawn from the time that the same operation has just taken."""
    checkpoint = box.checkpoint() if verb == "rollback" else None
    others = set(stack.ok("ls", "-q").split())

    def operate(moment=None):
        box.suspend() if verb == "resume" else box.resume()
        began, killer = time.monotonic(), threading.Timer(moment or 0, stack.kill, [service])
        if moment:
            killer.start()
        with suppress(errors.UnavailableError, errors.AbortedError):
            box.rollback(checkpoint) if checkpoint else getattr(box, verb)()
        if moment:
            killer.join()
        return time.monotonic() - began

    operate(operate() * random.Random(f"{service} {verb}").uniform(0.05, 0.9))
    stack.wait_until_well()
    eventually(lambda: stack.sql("SELECT count(*) FROM operations WHERE NOT is_over") == "0")
    for id in set(stack.ok("ls", "-q").split()) - others:
        with stack.client.get(id) as child:
            eventually(lambda: child.refresh().state != "creating")
            counter.copy().step(child)
    counter.step(box)


def test_a_store_that_fails_leaves_the_sandbox_running_and_the_stack_up(stack, box, counter):
    with immutable(stack.objects()[0].parent):
        assert "the object store failed" in stack.complaint("suspend", box.id)
        assert "nothing was stopped" in stack.complaint("down")
        assert box.refresh().state == "running"
        counter.step(box)
    stack.client.create().delete()
    assert box.suspend().state == "suspended"


def commit(pool):
    subprocess.run(["btrfs", "filesystem", "sync", pool], check=True)


def committed_free_bytes(pool):
    """On some kernels, space that was taken since the last commit still counts as free."""
    commit(pool)
    return shutil.disk_usage(pool).free


def fill(pool, filler):
    """Whether it is still full after a commit, which is when btrfs frees what was deleted.

    The pool's file is sparse, so the disk under it does not fill up.
    """
    with filler.open("ab") as file:
        while (spare := committed_free_bytes(pool) - (400 << 20)) > 0:
            os.posix_fallocate(file.fileno(), filler.stat().st_size, max(spare // 2, 16 << 20))
    subprocess.run(["btrfs", "--quiet", "subvolume", "sync", pool], check=True)
    return committed_free_bytes(pool) <= 400 << 20


@pytest.fixture
def _room_for_metadata(stack):
    """A young pool has 8 MiB for it. Once the pool is full, btrfs could not take any more."""
    folder = stack.layout.pool / "crumbs"
    folder.mkdir()
    for number in range(12_000):
        # Files this small are kept in the metadata.
        (folder / str(number)).write_bytes(b"x" * 1500)
    commit(stack.layout.pool)
    yield
    shutil.rmtree(folder)


@pytest.mark.usefixtures("_room_for_metadata")
def test_a_full_disk_leaves_the_sandbox_running(stack, box, counter):
    filler, checkpoint = stack.layout.pool / "filler", box.checkpoint()
    # Garbage that was collected meanwhile would make room.
    kept = "SELECT count(DISTINCT snapshot_id) FROM checkpoints"
    eventually(lambda: len(stack.snapshots()) <= int(stack.sql(kept)))
    try:
        # So would a snapshot that was evicted, which none is just after a use.
        for folder in stack.snapshots():
            os.utime(folder)
        eventually(lambda: fill(stack.layout.pool, filler))
        for operation in (box.suspend, lambda: box.rollback(checkpoint)):
            with pytest.raises(errors.ResourceExhaustedError, match="of disk free"):
                operation()
        assert box.refresh().state == "running"
        counter.step(box)
    finally:
        filler.unlink()
        commit(stack.layout.pool)


@pytest.mark.parametrize(
    ("part", "fault"), [("memory", "corrupt"), ("disk", "missing"), ("manifest", "corrupt")]
)
def test_a_damaged_object_is_named_and_never_restored(stack, box, counter, part, fault):
    checkpoint, before = box.checkpoint(), counter.copy()
    snapshot = stack.sql(f"SELECT snapshot_id FROM checkpoints WHERE id = '{checkpoint.id}'")
    counter.step(box)
    stack.drop_snapshots_from_the_node()
    victim = max(stack.objects(f"{snapshot}.{part}.*"), key=lambda path: path.stat().st_size)
    content = bytearray(victim.read_bytes())
    content[len(content) // 2] ^= 1
    kept = victim.rename(stack.home / "kept")
    if fault == "corrupt":
        victim.write_bytes(content)
    with pytest.raises(errors.DataLossError, match=f"{victim.name} is {fault}"):
        box.rollback(checkpoint)
    assert stack.snapshots() == []
    counter.step(box)
    kept.replace(victim)
    box.rollback(checkpoint)
    counter.count = before.count
    # The next snapshot has one on the node to be compared with again.
    counter.step(box)


@pytest.mark.long
def test_an_incompatible_host_is_named_and_the_files_are_not_stranded(stack):
    with stack.client.create() as box:
        counter = Counter.start(box)
        box.suspend()
        own = f"(SELECT memory_snapshot FROM sandboxes WHERE id = '{box.id}')"
        stack.sql(f"UPDATE snapshots SET fingerprint = 'qemu 1.0' WHERE id = {own}")
        line = stack.complaint("resume", box.id)
        assert ("saved under qemu 1.0" in line, "cold boot" in line) == (True, True)
        assert box.refresh().state == "suspended"
        box.reboot()
        counter.check_only_its_file_is_left(box)


def test_a_restore_that_fails_leaves_the_sandbox_suspended(stack, box, counter):
    box.suspend()
    snapshot = stack.sql(f"SELECT memory_snapshot FROM sandboxes WHERE id = '{box.id}'")
    with replaced(stack.layout.snapshot(snapshot) / "state", b"not device state"):
        with pytest.raises(errors.SkerryError):
            box.resume()
        assert box.refresh().state == "suspended"
    counter.step(box)


@pytest.mark.long
def test_only_changes_are_stored_and_a_long_history_stays_shallow_and_whole(stack, box, counter):
    box.run("head -c 20M /dev/urandom >/root/large")
    assert box.checkpoint().stored_bytes > 20 << 20
    sizes = []
    for _ in range(MAX_DEPTH + 3):
        counter.step(box)
        sizes.append((last := box.checkpoint()).stored_bytes)
    assert sorted(sizes)[len(sizes) // 2] < 4 << 20
    stems = stack.sql(
        "SELECT count(*) FROM checkpoints c JOIN snapshots s ON s.id = snapshot_id, unnest(stems) t"
        f" WHERE c.id = '{last.id}' AND t LIKE '%.memory'"
    )
    assert int(stems) <= MAX_DEPTH
    digest = box.run("md5sum /root/large").stdout
    for checkpoint in stack.client.checkpoints.list()[1:]:
        stack.client.checkpoints.delete(checkpoint)
    eventually(lambda: len(stack.snapshots()) == 1)
    stack.drop_snapshots_from_the_node()
    box.rollback(last)
    assert box.run("echo 3 >/proc/sys/vm/drop_caches; md5sum /root/large").stdout == digest


@contextmanager
def mounted(image, folder):
    subprocess.run(["mount", "-o", "loop", image, folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
        # This detaches the copies in any mount namespace that was made meanwhile.
        folder.rmdir()
        folder.mkdir()
        eventually(lambda: not subprocess.check_output(["losetup", "--associated", image]))


@pytest.mark.long
def test_a_power_cut_and_the_loss_of_the_old_guest_strand_nothing(new_stack, tmp_path):
    """The home is on a disk of its own, which is told to drop whatever it has not written."""
    disk, home = tmp_path / "disk", tmp_path / "home"
    home.mkdir()
    subprocess.run(["mkfs.ext4", "-q", "-E", "lazy_journal_init=1", disk, "12G"], check=True)
    stack = new_stack()
    with mounted(disk, home):
        try:
            stack.ok("up", "--detach")
            asleep, awake = stack.client.create(), stack.client.create()
            counters = Counter.start(asleep), Counter.start(awake)
            checkpoint = awake.checkpoint()
            asleep.suspend()
            descriptor = os.open(home, os.O_RDONLY)
            # EXT4_IOC_SHUTDOWN, without flushing the journal.
            fcntl.ioctl(descriptor, 0x8004587D, (2).to_bytes(4, "little"))
            os.close(descriptor)
        finally:
            stack.lose_power()
    with mounted(disk, home):
        try:
            stack.ok("up", "--detach")
            assert (asleep.refresh().state, awake.refresh().state) == ("suspended", "failed")
            counters[0].step(asleep)
            # As after an upgrade, the guest and template that it was made with have left the node.
            stack.drop_snapshots_from_the_node()
            for folder in (
                *stack.layout.pool.glob("images/*"),
                *stack.layout.pool.glob("snapshots/*"),
            ):
                shutil.rmtree(folder)
            awake.rollback(checkpoint)
            counters[1].step(awake)
        finally:
            stack.ok("down", "--force")
