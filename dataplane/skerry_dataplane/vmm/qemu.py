"""QEMU's microvm machine under software emulation, for hosts where KVM does not work.

It runs with a uid of its own and its seccomp sandbox on. Even so, QEMU does not treat emulation
as a security boundary.
"""

import asyncio
import logging
import os
import re
import socket
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from qemu.qmp import ExecuteError, QMPClient, QMPError

from skerry.errors import printable
from skerry_common import files, layout, linux, tools
from skerry_dataplane import jail as names
from skerry_dataplane.jail import Jail, connect, connect_unix
from skerry_dataplane.vmm import tsc
from skerry_dataplane.vmm.driver import (
    KERNEL_ARGUMENTS,
    Launch,
    RateLimits,
    Shape,
    VmmError,
    cpu_model,
)
from skerry_guest import wiring

PROGRAM = "qemu-system-x86_64"
_QMP_SOCKET = "qmp.sock"
_SANDBOX = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"
# The guest never programs the old interrupt controller. Left in, on QEMU 10 it interrupts the
# booting kernel on vector 0, which that takes for a division by zero.
_MACHINE = "microvm,rtc=on,pic=off"
# The x86-64-v2 level, which current binary wheels and Node expect. Without `arat` the guest does
# not trust its timer to wake it, and so keeps it ticking while idle.
_CPU = "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+rdrand,+arat"
_TRANSLATION_CACHE_MIB = 256
# Memory is a shared file, so a migration that ignores it carries the devices alone.
_MIGRATION = [{"capability": "x-ignore-shared", "state": True}]
_MAX_STATE_BYTES = 64 << 20

# The library logs a QEMU that has died as a bug of its own. The error is raised all the same.
logging.getLogger("qemu.qmp").setLevel(logging.CRITICAL + 1)


class Qemu:
    name = "qemu"
    limits_in_snapshots = ""
    overhead_mib = _TRANSLATION_CACHE_MIB + 256

    def __init__(self, limits: RateLimits, cpu: str = _CPU) -> None:
        self._limits = limits
        self._cpu = cpu
        # A distribution's update within a minor release must not strand what is suspended.
        release = "".join(re.findall(r"version (\d+\.\d+)", tools.run(PROGRAM, "--version")))
        self.fingerprint = f"qemu {release}, {_MACHINE}, {cpu}, {cpu_model()}"

    def prepare(self, jail: Jail, shape: Shape, snapshot: Path | None, held: ExitStack) -> Launch:
        if snapshot:
            (jail.folder / names.STATE).hardlink_to(snapshot / names.STATE)
            start = ["-incoming", "defer"]
        else:
            clock = f"tsc_early_khz={tsc.measure_khz()} tsc=reliable no_timer_check"
            start = ["-S", "-append", f"{KERNEL_ARGUMENTS} reboot=t {clock}"]
        # QEMU inherits its taps and its monitor, so it needs no right to /dev/net/tun, and a
        # caller need not wait for a socket to appear.
        taps = {link: linux.open_tap(link.tap) for link in (wiring.TRAFFIC, wiring.CONTROL)}
        for descriptor in taps.values():
            held.callback(os.close, descriptor)
        monitor = held.enter_context(_listen(jail.folder))
        argv = [
            *("setpriv", f"--reuid={jail.uid}", f"--regid={jail.uid}", "--clear-groups"),
            *("--no-new-privs", PROGRAM, "-name", jail.machine_id, "-sandbox", _SANDBOX),
            *("-nodefaults", "-no-user-config", "-display", "none", "-no-reboot"),
            *("-machine", f"{_MACHINE},memory-backend=ram", "-cpu", self._cpu),
            *("-accel", f"tcg,tb-size={_TRANSLATION_CACHE_MIB}"),
            *("-smp", str(shape.vcpus), "-m", str(shape.memory_mib), "-object"),
            f"memory-backend-file,id=ram,size={shape.memory_mib}M,mem-path={names.MEMORY},share=on",
            *("-chardev", f"socket,id=qmp,fd={monitor.fileno()},server=on,wait=off"),
            *("-mon", "chardev=qmp,mode=control", "-serial", "stdio"),
            *("-kernel", names.KERNEL, "-initrd", names.INITRD),
            *start,
            *self._devices(taps),
        ]
        return Launch(argv, (*taps.values(), monitor.fileno()))

    def _devices(self, taps: dict[wiring.Link, int]) -> list[str]:
        argv = ["-global", "virtio-mmio.force-legacy=false"]
        devices = []
        for name in (names.DISK, names.TOOLS, *layout.VOLUMES):
            argv += [
                "-drive",
                f"id={Path(name).name},file={name},format=raw,if=none,file.locking=off,werror=report,"
                f"readonly={'on' if name == names.TOOLS else 'off'},"
                f"throttling.bps-total={self._limits.disk_bytes_per_second},"
                f"throttling.iops-total={self._limits.disk_operations_per_second}",
            ]
            devices.append(f"virtio-blk-device,drive={Path(name).name}")
        for link, descriptor in taps.items():
            argv += ["-netdev", f"tap,id={link.tap},fd={descriptor}"]
            devices.append(f"virtio-net-device,netdev={link.tap},mac={link.guest_mac}")
        devices += [
            "virtio-rng-device",
            "virtio-balloon-device,deflate-on-oom=on,free-page-reporting=on",
        ]
        # The guest finds the last bus first. On QEMU 10 it gets no interrupt from bus 0.
        for position, device in enumerate(reversed(devices), start=1):
            argv += ["-device", f"{device},bus=virtio-mmio-bus.{position}"]
        return argv

    async def wait_until_started(self, jail: Jail) -> None:
        await _execute(jail, "migrate-set-capabilities", {"capabilities": _MIGRATION})

    async def boot(self, jail: Jail, shape: Shape) -> None:
        await self.resume(jail)

    async def restore(self, jail: Jail) -> None:
        async with _monitor(jail) as qmp:
            await _migrate(qmp, "migrate-incoming", (jail.folder / names.STATE).read_bytes())
            await qmp.execute("cont")

    async def pause(self, jail: Jail) -> None:
        await _execute(jail, "stop")

    async def resume(self, jail: Jail) -> None:
        await _execute(jail, "cont")

    async def save(self, jail: Jail, shape: Shape, folder: Path) -> None:
        written = jail.folder / f"next-{names.STATE}"
        async with _monitor(jail) as qmp:
            # It will not save twice in one pause, and its devices are as they were the first time.
            status: Any = await qmp.execute("query-status")
            has_migrated = status["status"] == "postmigrate"
            if not (has_migrated and written.exists()):
                written.unlink(missing_ok=True)
                if has_migrated:
                    # That save failed, and only running for an instant lets it make another.
                    await qmp.execute("cont")
                    await qmp.execute("stop")
                state = await _migrate(qmp, "migrate")
                await asyncio.to_thread(files.write_atomically, written, state)
        await asyncio.to_thread(files.reflink, written, folder / names.STATE)

    async def announce_size(self, jail: Jail, drive: str, size_bytes: int) -> None:
        await _execute(jail, "block_resize", {"device": Path(drive).name, "size": size_bytes})

    async def connect(self, jail: Jail) -> socket.socket:
        with linux.in_namespace(jail.namespace):
            sock = socket.socket()
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Closing resets the connection. One that lingered for a dead guest would keep the
        # namespace alive for minutes.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, bytes([1, 0, 0, 0, 0, 0, 0, 0]))
        return await connect(sock, (wiring.CONTROL.guest_address, wiring.AGENT_PORT))


def _listen(folder: Path) -> socket.socket:
    descriptor = os.open(folder, os.O_PATH)
    try:
        address = f"/proc/self/fd/{descriptor}/{_QMP_SOCKET}"
        return socket.create_server(address, family=socket.AF_UNIX)
    finally:
        os.close(descriptor)


@asynccontextmanager
async def _monitor(jail: Jail) -> AsyncIterator[QMPClient]:
    qmp = QMPClient()
    with await connect_unix(jail.folder / _QMP_SOCKET) as sock:
        try:
            await qmp.connect(sock)
            yield qmp
        except ExecuteError as error:
            raise VmmError(f"QEMU refused a command: {printable(str(error))}") from None
        except (QMPError, EOFError) as error:
            raise ConnectionResetError(str(error)) from None
        finally:
            # Disconnecting raises again whatever broke the connection.
            with suppress(QMPError, OSError, EOFError):
                await qmp.disconnect()


async def _execute(jail: Jail, command: str, arguments: dict[str, Any] | None = None) -> None:
    async with _monitor(jail) as qmp:
        await qmp.execute(command, arguments)


async def _migrate(qmp: QMPClient, command: str, incoming: bytes = b"") -> bytes:
    """Sends the devices' state or returns it, over a socket: newer releases refuse a file.

    QEMU closes that once it has finished, well or not. Its events come earlier, while it may still
    refuse to let the guest run.
    """
    loop, outgoing = asyncio.get_running_loop(), bytearray()
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            qmp.send_fd_scm(theirs.fileno())
            await qmp.execute("getfd", {"fdname": "state"})
        await qmp.execute(command, {"uri": "fd:state"})
        ours.setblocking(False)
        with suppress(ConnectionError):
            if command == "migrate-incoming":
                await loop.sock_sendall(ours, incoming)
                # Or it would wait for the rest of a state that was cut short.
                ours.shutdown(socket.SHUT_WR)
            while piece := await loop.sock_recv(ours, 1 << 20):
                outgoing += piece
                if len(outgoing) > _MAX_STATE_BYTES:
                    raise VmmError("QEMU sent more than any guest's device state")
    outcome: Any = await qmp.execute("query-migrate")
    if outcome.get("status") != "completed":
        cause = printable(str(outcome.get("error-desc") or outcome.get("status")))
        raise VmmError(f"QEMU could not transfer the guest's device state ({cause})")
    return bytes(outgoing)
