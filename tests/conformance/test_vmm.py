"""What every VMM driver must do, tried on real VMs."""

import asyncio
import hashlib
import json
import os
import signal
import time
from pathlib import Path

import pytest

from skerry.errors import AbortedError, FailedPreconditionError
from skerry_common import ids
from skerry_common.layout import file_in
from skerry_dataplane import calls, cgroup, freezing, processes, reclaiming, warming
from skerry_dataplane.machines import Machines
from skerry_dataplane.vmm.driver import KERNEL_ARGUMENTS, Shape, VmmError
from skerry_guest.protocol import Connection
from skerry_services.volume.pool import file_names
from tests.conformance.conftest import DISK_MIB_PER_SECOND, VMM
from tests.support.waiting import eventually

COUNT = "echo >/run/ask; cat /run/answer"
EXT4_MAGIC_OFFSET = 1080


def vmm_process(machine):
    (pid,) = machine.cgroup.pids()
    return Path(f"/proc/{pid}")


def fields(status):
    return dict(line.split(":\t", 1) for line in status.read_text().splitlines() if ":\t" in line)


def cpu_ticks(process):
    return sum(map(int, (process / "stat").read_text().rpartition(")")[2].split()[11:13]))


def traces(rig, id):
    stack = rig.layout.stack_name
    return [*rig.layout.jails.glob(f"*/{id}"), *(cgroup.machine_ids(stack) & {id})]


async def check_clock(sh, machine):
    before = time.time()
    guest_time = float(await sh(machine, "echo $EPOCHREALTIME"))
    assert before - 1 < guest_time < time.time() + 1


class TestOneMachine:
    """These do not get in each other's way, and so share it."""

    async def test_the_driver_under_test_is_the_one_asked_for(self, specimen):
        assert (vmm_process(specimen) / "comm").read_text().startswith(VMM)

    async def test_a_restore_keeps_files_memory_and_processes(self, specimen, sh):
        assert (
            await sh(specimen, f"cat /root/disk /dev/shm/memory; {COUNT}")
            == "on-disk\nin-memory\n1"
        )

    async def test_the_guest_has_a_balloon_entropy_and_drives_for_volumes(self, specimen, sh):
        drivers = await sh(specimen, "readlink /sys/bus/virtio/devices/*/driver")
        names = [line.rpartition("/")[2] for line in drivers.split()]
        assert {"virtio_balloon", "virtio_rng", "virtio_net"} <= set(names)
        assert await sh(specimen, "cat /sys/block/vd?/ro") == "0\n1\n0\n0\n0\n0"

    async def test_an_idle_guest_stops_its_tick(self, specimen, sh):
        assert (
            await sh(specimen, "grep -c 'event_handler: *hrtimer_interrupt' /proc/timer_list")
            == "1"
        )

    async def test_the_vmm_has_no_privilege_and_is_confined(self, specimen):
        process = vmm_process(specimen)
        status = fields(process / "status")
        assert set(status["Uid"].split() + status["Gid"].split()) == {str(specimen.jail.uid)}
        assert (status["Groups"].strip(), int(status["CapEff"], 16)) == ("", 0)
        threads = [fields(thread / "status") for thread in (process / "task").iterdir()]
        # KVM adds a kernel worker to the process, which runs none of the VMM's code.
        own = [thread for thread in threads if not thread["Name"].startswith("kvm-")]
        assert {(thread["Seccomp"], thread["NoNewPrivs"]) for thread in own} == {("2", "1")}
        assert (process / "ns/net").stat().st_ino == specimen.jail.namespace.stat().st_ino
        if VMM == "firecracker":
            assert (process / "root").samefile(specimen.jail.root)

    async def test_shared_images_stay_roots_and_read_only(self, rig, snapshot, specimen):
        folder = rig.layout.snapshot(snapshot)
        stats = [file_in(folder, name).stat() for name in file_names(folder)]
        assert {(stat.st_uid, stat.st_mode & 0o777) for stat in stats} == {(0, 0o444)}

    async def test_the_vmm_has_limits_on_memory_cpu_and_threads(self, specimen):
        limits = {
            path.name: path.read_text().split()[0]
            for entrance in specimen.cgroup.entrances
            for name in (
                "memory.max",
                "memory.limit_in_bytes",
                "cpu.max",
                "cpu.cfs_quota_us",
                "pids.max",
            )
            for path in entrance.parent.glob(name)
        }
        memory_mib = int(limits.get("memory.max") or limits["memory.limit_in_bytes"]) >> 20
        assert memory_mib == 264 + specimen.driver.overhead_mib
        assert (limits.get("cpu.max") or limits["cpu.cfs_quota_us"]) == "200000"
        assert limits["pids.max"] == "256"

    async def test_the_disk_is_no_faster_than_its_limit(self, specimen, sh):
        # A lower bound, which no slowness of the machine can break. The first second is a burst.
        started = time.monotonic()
        await sh(
            specimen,
            f"dd if=/dev/vda of=/dev/null iflag=direct bs=1M count={7 * DISK_MIB_PER_SECOND}",
        )
        assert time.monotonic() - started > 5


async def test_clones_share_nothing(restore, snapshot, sh):
    first = await restore(snapshot)
    await sh(first, f"echo changed >/root/disk; echo changed >/dev/shm/memory; sync; {COUNT}")
    second = await restore(snapshot)
    look = f"echo 3 >/proc/sys/vm/drop_caches; cat /root/disk /dev/shm/memory; {COUNT}"
    assert await sh(second, look) == "on-disk\nin-memory\n1"
    identity = "hostname; cat /etc/machine-id /proc/sys/kernel/random/uuid"
    ours, theirs = (await sh(first, identity)).split(), (await sh(second, identity)).split()
    assert (ours[0], theirs[0]) == (first.id, second.id)
    assert len({*ours, *theirs}) == 6
    assert first.jail.uid != second.jail.uid


async def test_a_prepared_vmm_is_the_one_that_restores(rig, snapshot, unstarted, sh):
    await rig.machines.prepare(unstarted, snapshot)
    waiting = cgroup.Cgroup(rig.layout.stack_name, unstarted).pids()
    assert unstarted not in rig.machines.running()
    await rig.machines.restore(unstarted, snapshot, {})
    machine = rig.machines.get(unstarted)
    assert (machine.cgroup.pids(), await sh(machine, COUNT)) == (waiting, "1")


async def test_a_warm_machine_is_still_until_it_is_claimed(rig, snapshot, unstarted, sh):
    await rig.machines.warm(unstarted, snapshot)
    machine = rig.machines.get(unstarted)
    ticks = cpu_ticks(vmm_process(machine))
    await asyncio.sleep(2)
    assert cpu_ticks(vmm_process(machine)) - ticks <= 1
    with pytest.raises(FailedPreconditionError, match="paused"), machine.activity.in_use():
        pass
    before = time.time()
    await warming.claim(machine, {"OWNER": "me"})
    owner, guest_time, count = (await sh(machine, f"echo $OWNER $EPOCHREALTIME; {COUNT}")).split()
    assert (owner, count, machine.activity.is_paused) == ("me", "1", False)
    assert before - 1 < float(guest_time) < time.time() + 1


async def test_memory_that_a_guest_has_freed_goes_back_to_the_node(rig, machine, sh, monkeypatch):
    def resident_mib():
        return int(fields(vmm_process(machine) / "status")["VmRSS"].split()[0]) >> 10

    await sh(machine, "head -c 80M /dev/zero >/dev/shm/large")
    full_mib = resident_mib()
    await sh(machine, "rm /dev/shm/large")
    monkeypatch.setattr(reclaiming, "IDLE_SECONDS", 1)
    watching = asyncio.create_task(reclaiming.keep_reclaiming(rig.machines))
    try:
        await asyncio.to_thread(eventually, lambda: resident_mib() < full_mib - 40)
    finally:
        watching.cancel()
        await asyncio.wait([watching])
    again = f"head -c 80M /dev/zero >/dev/shm/large && cat /dev/shm/memory && {COUNT}"
    assert await sh(machine, again) == "in-memory\n1"


async def test_the_clock_is_the_hosts_however_old_the_snapshot(rig, restore, machine, sh):
    await sh(machine, "date -s 2001-01-01")
    await check_clock(sh, await restore(await rig.snapshot(machine.id)))


async def test_the_clock_is_right_after_a_stall_while_it_was_being_set(machine, sh, monkeypatch):
    send, (pid,) = Connection.send, machine.cgroup.pids()

    async def send_to_a_stalled_guest(self, header, payload=b""):
        if "time_ns" in header:
            monkeypatch.undo()
            os.kill(pid, signal.SIGSTOP)
            asyncio.get_running_loop().call_later(2, os.kill, pid, signal.SIGCONT)
        await send(self, header, payload)

    await freezing.pause(machine, None)
    monkeypatch.setattr(Connection, "send", send_to_a_stalled_guest)
    await freezing.unpause(machine)
    assert Connection.send is send
    await check_clock(sh, machine)


async def test_snapshots_chain_and_never_change_their_parent(rig, restore, snapshot, machine, sh):
    def digest():
        with (rig.layout.snapshot(snapshot) / "state").open("rb") as state:
            return hashlib.file_digest(state, "sha256").digest()

    before, taken = digest(), []
    for word in ("one", "two"):
        await sh(machine, f"echo {word} | tee -a /root/disk >>/dev/shm/memory; {COUNT}")
        taken.append(await rig.snapshot(machine.id))
    look = f"cat /root/disk /dev/shm/memory; {COUNT}"
    expected = {
        snapshot: "on-disk in-memory 1",
        taken[0]: "on-disk one in-memory one 2",
        taken[1]: "on-disk one two in-memory one two 3",
    }
    for snapshot_id, words in expected.items():
        assert (await sh(await restore(snapshot_id), look)).split() == words.split()
    assert digest() == before


async def test_output_continues_exactly_across_a_snapshot(rig, machine, sh, monkeypatch):
    command = {"shell": "seq 1 20000; read -r </run/go; seq 20001 40000"}
    await sh(machine, "mkfifo /run/go")
    events = processes.run(machine, ids.new("prc"), command)
    output = b"".join([(await anext(events)).stdout for _ in range(2)])
    await rig.snapshot(machine.id)
    await sh(machine, "echo >/run/go")
    # Without heartbeats to fall back on, only the data plane's own reconnect can continue it.
    monkeypatch.setattr(processes, "_SILENCE_SECONDS", 3600)
    output += b"".join([event.stdout async for event in events])
    assert output.split() == [b"%d" % number for number in range(1, 40001)]


async def test_a_paused_guest_does_nothing_until_resumed(rig, restore, machine, sh):
    await freezing.pause(machine, None)
    command = asyncio.ensure_future(sh(machine, COUNT))
    done, _ = await asyncio.wait([command], timeout=3)
    assert not done
    # It can be saved more than once in one pause, and stays paused.
    snapshots = [await rig.snapshot(machine.id) for _ in range(2)]
    assert not command.done()
    await freezing.unpause(machine)
    assert await command == await sh(await restore(snapshots[1]), COUNT) == "1"


async def test_a_paused_guest_can_be_saved_after_a_save_that_failed(rig, restore, machine, sh):
    await freezing.pause(machine, None)
    await rig.snapshot(machine.id)
    # As if the disk had been full, or the data plane had died, once the VMM had done its part.
    (written,) = [*machine.jail.folder.glob("next-state"), *machine.jail.root.glob("next-state")]
    written.unlink()
    assert await sh(await restore(await rig.snapshot(machine.id)), COUNT) == "1"


async def test_the_disk_grows_after_a_restore(restore, snapshot, sh):
    machine = await restore(snapshot, disk_mib=3000)
    assert 2850 < int(await sh(machine, "df -m --output=size / | tail -1")) <= 3000


async def test_the_agent_answers_with_the_network_down_and_usr_gone(machine, sh):
    await sh(machine, "ip link set eth0 down; ip link set lo down; kill -9 1; mv /usr /gone")
    command = {"argv": ["/.skerry/usr/bin/busybox", "echo", "still here"]}
    events = [event async for event in processes.run(machine, ids.new("prc"), command)]
    assert b"".join(event.stdout for event in events) == b"still here\n"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("echo c >/proc/sysrq-trigger", "kernel panicked (sysrq triggered crash)"),
        ("cd /proc; echo 0 >sys/kernel/panic; echo c >sysrq-trigger", "panicked (sysrq triggered"),
        ("echo b >/proc/sysrq-trigger", "shut down or rebooted"),
        ("/.skerry/usr/bin/busybox poweroff -f", "shut down or rebooted"),
        ("/.skerry/usr/bin/busybox halt -f", "shut down or rebooted"),
    ],
)
async def test_a_guest_that_ends_is_noticed_with_the_cause(rig, machine, line, cause):
    with pytest.raises(FailedPreconditionError) as error:
        await asyncio.wait_for(rig.run(machine.id, line), 90)
    assert cause in str(error.value)


async def test_a_boot_that_panics_is_tried_once_more(rig, monkeypatch):
    id = await rig.provision(rig.layout.image(rig.installation.base_image))
    boot, magics = rig.machines.driver.boot, [b"no", b"\x53\xef"]

    async def boot_with_the_next_magic(jail, shape):
        with rig.layout.disk(id).open("r+b") as disk:
            disk.seek(EXT4_MAGIC_OFFSET)
            disk.write(magics.pop(0))
        await boot(jail, shape)

    monkeypatch.setattr(rig.machines.driver, "boot", boot_with_the_next_magic)
    await rig.machines.boot(id, rig.installation.guest_image, Shape(vcpus=1, memory_mib=256))
    assert (magics, (await rig.run(id, "echo alive"))[0]) == ([], b"alive\n")
    await rig.delete(id)


async def test_a_panic_before_the_console_is_up_is_told(rig, monkeypatch):
    id = await rig.provision(rig.layout.image(rig.installation.base_image))
    cramped = f"{KERNEL_ARGUMENTS} mem=2M"
    monkeypatch.setattr(f"skerry_dataplane.vmm.{VMM}.KERNEL_ARGUMENTS", cramped)
    boot = rig.machines.boot(id, rig.installation.guest_image, Shape(vcpus=1, memory_mib=256))
    with pytest.raises(VmmError, match=r"failed to boot: the guest's kernel panicked \(\w"):
        await asyncio.wait_for(boot, 90)
    await rig.delete(id)


async def test_a_silent_command_is_waited_for_but_a_frozen_guest_is_not(machine, monkeypatch):
    events = processes.run(machine, ids.new("prc"), {"shell": "sleep 11; echo spoke; sleep 600"})
    assert [(await anext(events)).stdout for _ in range(2)] == [b"", b"spoke\n"]
    await machine.driver.pause(machine.jail)
    monkeypatch.setattr(processes, "_SILENCE_SECONDS", 0.3)
    monkeypatch.setattr(calls, "_ANSWER_SECONDS", 0.1)
    with pytest.raises(AbortedError, match="does not answer"):
        await anext(events)


async def test_a_killed_vmm_is_noticed(machine):
    os.kill(*machine.cgroup.pids(), signal.SIGKILL)
    assert await machine.ended == "its VMM was killed by signal 9"


async def test_another_data_plane_adopts_a_running_vm(rig, machine):
    successor = Machines(rig.layout, machine.driver, 0)
    record = machine.jail.folder / "machine.json"
    # As the first version wrote it.
    shape = {"vcpus": machine.shape.vcpus, "memory_mib": machine.shape.memory_mib}
    known = json.dumps({"format": 1, "uid": machine.jail.uid, "shape": shape})
    record.write_text('{"format": 99}')
    with pytest.raises(FailedPreconditionError, match=r"machine\.json is from a newer Skerry"):
        await successor.adopt()
    record.write_text(known)
    await successor.adopt()
    events = processes.run(successor.get(machine.id), ids.new("prc"), {"shell": COUNT})
    assert b"".join([event.stdout async for event in events]) == b"1\n"
    await successor.delete(machine.id)
    assert traces(rig, machine.id) == []


async def test_delete_leaves_nothing(rig, machine):
    process = vmm_process(machine)
    assert len(traces(rig, machine.id)) == 2
    await rig.delete(machine.id)
    assert not process.exists()
    assert traces(rig, machine.id) == []


@pytest.mark.parametrize("damage", ["state", "manifest"])
async def test_a_bad_snapshot_is_refused_and_leaves_nothing(rig, machine, damage):
    snapshot_id = await rig.snapshot(machine.id)
    folder = rig.layout.snapshot(snapshot_id)
    if damage == "state":
        os.truncate(folder / "state", 2000)
    else:
        manifest = json.loads((folder / "manifest.json").read_text())
        (folder / "manifest.json").write_text(json.dumps(manifest | {"vmm": "another VMM"}))
    id = await rig.provision(folder)
    with pytest.raises(VmmError if damage == "state" else FailedPreconditionError):
        await rig.machines.restore(id, snapshot_id, {})
    assert traces(rig, id) == []
    await rig.delete(id)
