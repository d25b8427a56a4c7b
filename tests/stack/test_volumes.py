"""Volumes outlive sandboxes, have one writer or many readers, and travel with checkpoints."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from skerry import Mount, errors
from tests.support.faults import immutable
from tests.support.tenants import Tenant
from tests.support.waiting import eventually


@pytest.fixture
def volume(stack):
    volume = stack.client.volumes.create("Data", size_mib=64)
    yield volume
    stack.client.volumes.delete(volume.id)


def read(stack, line="cat /data/file"):
    with stack.client.create(volumes="Data:/data:ro") as reader:
        return reader.run(line).stdout


def test_what_one_sandbox_writes_a_later_one_reads(stack, volume):
    with stack.client.create(volumes={"Data": "/deep/er/"}) as writer:
        assert writer.info.volumes == [Mount(volume.id, "/deep/er")]
        result = writer.run("ls -A /deep/er; echo unsynced >/deep/er/file", user="user")
        assert (result.stdout, result.exit_code) == ("", 0)
        phases = {span.name for span in stack.client.trace(writer.id).spans}
        assert ("restore" in phases, "boot" in phases) == (True, False)
    assert read(stack) == "unsynced\n"


def test_it_is_durable_in_the_store_is_sized_and_only_changes_are_added(stack, volume):
    def stored_mib():
        return sum(path.stat().st_size for path in stack.objects("snp-*.disk.*")) / 2**20

    line = "head -c 8M /dev/urandom | tee /data/file | md5sum; fallocate -l 64M /data/big"
    first = stack.skerry("run", "--volume", "Data:/data", "--shell", "--", line)
    assert b"No space left" in first.stderr
    before = stored_mib()
    stack.ok("run", "-v", "Data:/data:rw", "--", "rm", "/data/big")
    assert stored_mib() - before < 1
    stack.drop_snapshots_from_the_node()
    assert read(stack, "md5sum </data/file") == first.stdout.decode()


@pytest.mark.long
def test_there_is_one_writer_or_many_readers(stack, volume):
    def create(text):
        try:
            return stack.client.create(volumes=text)
        except errors.FailedPreconditionError as error:
            return error.reason

    with ThreadPoolExecutor() as pool:
        outcomes = list(pool.map(create, ["Data:/data"] * 4))
    (writer,) = (outcome for outcome in outcomes if outcome != "VOLUME_IN_USE")
    with writer:
        writer.run("echo early >/data/file")
        writer.suspend()
        writer.run("echo mine >/data/file")
        writer.suspend()
        assert f"written by sandbox {writer.id}" in stack.complaint("create", "-v", "Data:/d:ro")
        assert writer.id in stack.complaint("volume", "rm", "Data")
        assert stack.json("volume", "get", "Data")["writer"] == writer.id
        stack.drop_snapshots_from_the_node()
    with create("Data:/data:ro") as left, create("Data:/data:ro") as right:
        assert stack.client.volumes.get("Data").readers == [left.id, right.id]
        assert create("Data:/data") == "VOLUME_IN_USE"
        assert "Read-only" in left.run("echo theirs >/data/file").stderr
        # Root can undo the flag, and then changes only its own copy.
        assert left.run("mount -o remount,rw /data && echo x >/data/file && sync").exit_code == 0
        assert right.run("cat /data/file").stdout == "mine\n"
    assert read(stack) == "mine\n"


@pytest.mark.long
def test_forks_get_clones_and_a_rollback_rewinds_only_when_told(stack, volume):
    with stack.client.create(volumes="Data:/data") as parent:
        parent.run("echo first >/data/file")
        checkpoint = parent.checkpoint()
        parent.run("echo second >>/data/file")
        with pytest.raises(errors.FailedPreconditionError, match="rewind the volume at '/data'"):
            parent.rollback(checkpoint)
        with parent.fork()[0] as child:
            assert child.info.volumes == [Mount(volume.id, "/data", is_clone=True)]
            assert child.run("echo child >>/data/file; cat /data/file").stdout.split() == [
                "first",
                "second",
                "child",
            ]
        assert parent.run("cat /data/file").stdout == "first\nsecond\n"
        stack.ok("rollback", parent.id, checkpoint.id, "--rewind-volumes")
        parent.run("echo third >>/data/file")
    # The checkpoint's copy stands beside the volume as it is now.
    stack.drop_snapshots_from_the_node()
    with stack.client.create(checkpoint=checkpoint, volumes="Data:/now:ro") as later:
        assert later.run("cat /data/file /now/file").stdout == "first\nfirst\nthird\n"
    stack.client.checkpoints.delete(checkpoint)


@pytest.mark.long
def test_nothing_is_lost_to_a_dead_vm_or_a_store_that_is_down(stack, volume):
    def kill():
        os.kill(stack.vmm_pid(writer.id), signal.SIGKILL)
        eventually(lambda: writer.refresh().state == "failed")

    stack.ok("run", "-v", "Data:/data", "--", "touch", "/data/file")
    writer = stack.client.create(volumes="Data:/data")
    writer.run("echo before >/data/file; sync")
    kill()
    writer.reboot()
    writer.run("echo after >>/data/file; sync")
    kill()
    with immutable(stack.objects()[0].parent):
        with pytest.raises(errors.UnavailableError, match="will be deleted when it can be"):
            writer.delete()
        assert stack.client.volumes.get("Data").writer == writer.id
    eventually(lambda: not stack.client.volumes.get("Data").writer)
    assert read(stack) == "before\nafter\n"


def test_a_writer_that_cannot_be_deleted_can_be_given_up(stack, volume):
    stack.ok("run", "-v", "Data:/data", "--shell", "--", "echo kept >/data/file")
    writer = stack.client.create(volumes="Data:/data")
    writer.run("echo lost >/data/file")
    assert writer.id in stack.complaint("volume", "release", "Data")
    with immutable(stack.objects()[0].parent):
        with pytest.raises(errors.UnavailableError):
            writer.delete()
        stack.ok("volume", "release", "Data")
    eventually(lambda: writer.id not in stack.ok("ls", "-q"))
    assert read(stack) == "kept\n"


@pytest.mark.long
def test_a_damaged_volume_is_named_and_does_not_stop_a_reboot(stack, volume):
    with stack.client.create(volumes="Data:/data") as box:
        box.run("umount /data && head -c 1M /dev/zero >/dev/vdc")
        box.reboot()
        assert "Read-only" in box.run("touch /data/file").stderr
    assert "cannot be mounted" in stack.complaint("create", "-v", "Data:/data")


def test_a_deleted_volume_leaves_the_store(stack):
    before = set(stack.objects("snp-*"))
    id = stack.ok("volume", "create", "brief", "--size", "16M").strip()
    assert [line.split()[:4] for line in stack.ok("volume", "ls").splitlines()[1:]] == [
        [id, "brief", "16", "MiB"]
    ]
    stack.ok("run", "-v", f"{id}:/data", "--", "true")
    assert set(stack.objects("snp-*")) - before
    stack.ok("volume", "rm", "brief")
    eventually(lambda: set(stack.objects("snp-*")) <= before)


def test_another_project_cannot_reach_it(stack, volume):
    with Tenant(stack, "default").client() as other:
        assert other.volumes.list() == []
        for reach in (other.volumes.get, other.volumes.release, other.volumes.delete):
            with pytest.raises(errors.NotFoundError):
                reach(volume.id)
        with pytest.raises(errors.NotFoundError):
            other.create(volumes={volume.id: "/data"})


def test_bad_input_is_named_and_takes_no_lock(stack, volume):
    volumes = stack.client.volumes
    for complaint, mounts in {
        "give NAME:PATH": "Data",
        "give ro or rw": "Data:/data:rx",
        "'nothing' does not exist": "nothing:/data",
        "an absolute one": "Data:data",
        "cannot be '/x/..'": "Data:/x/..",
        "cannot be '//proc/x'": "Data://proc/x",
        "given twice": ["Data:/a", "Data:/b"],
        "5 volumes, and the limit is 4": ["Data:/a"] * 5,
        "cannot be mounted at '/etc/passwd'": "Data:/etc/passwd",
    }.items():
        with pytest.raises(errors.SkerryError, match=complaint):
            stack.client.create(volumes=mounts)
    assert volumes.get("Data").writer == ""
    volumes.create("other", size_mib=16)
    assert "overlap" in stack.complaint("create", "-v", "Data:/a", "-v", "other:/a/b")
    volumes.delete("other")
    with pytest.raises(errors.AlreadyExistsError):
        volumes.create("Data")
    assert "choose from 16" in stack.complaint("volume", "create", "tiny", "--size", "1M")
    assert "name cannot be" in stack.complaint("volume", "create", "a/b")
