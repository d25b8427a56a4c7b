"""A machine where KVM works: this one if it does, and otherwise an emulated one.

QEMU emulates AMD-V, so Debian's kernel under it has a /dev/kvm on which the real Firecracker runs.
The emulated host is itself a Skerry guest, which gives the tests a way to run commands on it. Its
tap leads into the sealed world.
"""

import asyncio
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import asynccontextmanager
from dataclasses import replace

from skerry_common import ids, linux
from skerry_common.installation import Installation
from skerry_common.layout import VOLUMES
from skerry_common.settings import Settings
from skerry_dataplane.vmm.driver import RateLimits, Shape
from skerry_dataplane.vmm.qemu import Qemu
from skerry_guest import wiring
from skerry_guest.recipe.guest import _from_tools
from skerry_services.network import namespaces
from skerry_stack.rig import open_rig
from tests.support import assets, world

_LINKS = (wiring.TRAFFIC, wiring.CONTROL)
_UNLIMITED = RateLimits(1 << 40, 1 << 30, 1 << 40)
# QEMU's own default. It holds the code of a node's services and of all their guests.
_TRANSLATION_CACHE_MIB = 1024


class NativeHost:
    address = world_address = "127.0.0.1"
    python = sys.executable
    checkout = assets.ROOT
    cache = assets.CACHE

    def __init__(self, folder):
        self.scratch = folder

    async def run(self, line):
        process = await asyncio.create_subprocess_exec(
            "bash", "-c", line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        output, _ = await process.communicate()
        return process.returncode, output.decode()


class EmulatedHost:
    address, world_address = wiring.TRAFFIC.guest_address, wiring.TRAFFIC.host_address
    python = "python3"
    checkout = "/data/checkout"
    cache = "/data/cache"
    scratch = "/data/scratch"

    def __init__(self, rig, id):
        self._rig = rig
        self._id = id

    async def run(self, line):
        output, exit = await self._rig.run(self._id, f"export PYTHONPATH=/data/site; {line}")
        return exit.code, output.decode()


async def must(host, line):
    status, output = await host.run(line)
    assert status == 0, output
    return output


def with_env(line, **variables):
    assignments = " ".join(f"{name}={shlex.quote(str(value))}" for name, value in variables.items())
    return f"{assignments} {line}"


class _NestingQemu(Qemu):
    overhead_mib = Qemu.overhead_mib + _TRANSLATION_CACHE_MIB

    def __init__(self, data_disk):
        super().__init__(_UNLIMITED, cpu="EPYC,+svm,+npt")
        self._data_disk = data_disk

    def prepare(self, jail, shape, snapshot, held):
        drive = VOLUMES[0]
        self._data_disk.replace(jail.root / drive)
        jail.hand_over(drive)
        launch = super().prepare(jail, shape, snapshot, held)
        # This machine is never snapshotted, so its memory need not be written back to a file. And
        # its CPU does not speculate, so guarding against that would only slow every VM exit.
        argv = (each.replace("share=on", "share=off") for each in launch.argv)
        argv = (re.sub(r"tb-size=\d+", f"tb-size={_TRANSLATION_CACHE_MIB}", each) for each in argv)
        return replace(
            launch, argv=[a.replace("reboot=t", "reboot=t mitigations=off") for a in argv]
        )


@asynccontextmanager
async def open_kvm_host(folder, *cached):
    """`cached` names further folders of the cache that the host needs."""
    if assets.has_kvm():
        yield NativeHost(folder)
        return
    guest = assets.installation("qemu").guest_image
    image = assets.emulated_host_image().name
    installation = Installation("qemu", "", guest, image, 0)
    async with open_rig(folder / "rig", Settings(cache_dir=assets.CACHE), installation) as rig:
        id = ids.new("host")
        data_disk = _make_data_disk(rig.layout.pool / "data", folder, cached)
        rig.machines.driver = _NestingQemu(data_disk)
        rig.pool.clone_disk(id, rig.layout.image(image), 1024)
        await asyncio.to_thread(namespaces.add_taps, _LINKS)
        try:
            namespaces.assign(rig.layout, id, os.open(linux.THREAD_NAMESPACE, os.O_RDONLY))
            # With a second vCPU, QEMU's AMD-V now and then crashes this kernel or its guests.
            await rig.machines.boot(id, guest, Shape(vcpus=1, memory_mib=4096))
            host = EmulatedHost(rig, id)
            await must(host, "modprobe -a kvm-amd tun && mkdir /data && mount /dev/vdc /data")
            yield host
        finally:
            await rig.delete(id)
            for link in _LINKS:
                world.ip("link", "delete", link.tap)


def _make_data_disk(image, folder, cached):
    """btrfs, so that the host's pools import their images by reflink and not by emulated copy."""
    mount = folder / "data"
    mount.mkdir()
    with image.open("wb") as file:
        file.truncate(32 << 30)
    subprocess.run(["mkfs.btrfs", "-q", "-m", "single", image], check=True, capture_output=True)
    subprocess.run(["mount", "-o", "loop", image, mount], check=True)
    try:
        installation = assets.installation("firecracker")
        names = (installation.guest_image, installation.base_image, installation.firecracker_dir)
        for name in ("cache", "checkout", "scratch"):
            (mount / name).mkdir()
        sources = (assets.CACHE / name for name in (*names, *cached))
        subprocess.run(["cp", "-a", *sources, mount / "cache"], check=True)
        assets.install_project(mount / "site")
        # Or each service would compile it under emulation. The guest has the host's Python.
        python = _from_tools(next(assets.CACHE.glob("runtime-*")), "python3")
        subprocess.run([*python, "-I", "-S", "-m", "compileall", "-q", mount / "site"], check=True)
        shutil.copy(assets.ROOT / "pyproject.toml", mount / "checkout")
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(assets.ROOT / "tests", mount / "checkout/tests", ignore=ignored)
        # A mount namespace that was made meanwhile keeps it, and `umount` then writes nothing.
        subprocess.run(["mount", "-o", "remount,ro", mount], check=True)
    finally:
        subprocess.run(["umount", mount], check=True)
    return image
