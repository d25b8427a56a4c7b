"""Firecracker under its jailer: a chroot, a uid of its own, and Firecracker's seccomp filters."""

import asyncio
import json
import os
import re
import socket
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import h11
from tenacity import retry, retry_if_exception_type, wait_fixed

from skerry.errors import FailedPreconditionError, printable
from skerry_common import files, layout, linux, tools
from skerry_dataplane import jail as names
from skerry_dataplane.jail import Jail, connect_unix
from skerry_dataplane.vmm.driver import (
    KERNEL_ARGUMENTS,
    Launch,
    RateLimits,
    Shape,
    VmmError,
    cpu_model,
)
from skerry_guest import wiring

Version = tuple[int, ...]

_API_SOCKET = "api.sock"
_VSOCK = "vsock.sock"
_NEXT_STATE = "next-state"
_MAX_RESPONSE_BYTES = 64 << 10


def parse_version(output: str) -> Version:
    match = re.search(r"Firecracker v(\d+)\.(\d+)\.(\d+)", output)
    version = tuple(map(int, match.groups())) if match else ()
    # 1.16.0 and 1.16.1 hang new vsock connections after a pause.
    if version < (1, 12) or version in ((1, 16, 0), (1, 16, 1)):
        found = match[0] if match else "this Firecracker"
        raise FailedPreconditionError(
            f"{found} is not supported; unset firecracker_dir to get the release that is",
            "UNSUPPORTED_VMM",
        )
    return version


def load_request(version: Version) -> dict[str, Any]:
    # Unknown fields are rejected, and tracking is not part of the snapshot.
    tracking = "track_dirty_pages" if version >= (1, 13) else "enable_diff_snapshots"
    return {
        "snapshot_path": names.STATE,
        "mem_backend": {"backend_type": "File", "backend_path": names.RESTORED_MEMORY},
        tracking: True,
        "resume_vm": True,
    }


def snapshot_request(version: Version, shape: Shape) -> dict[str, Any]:
    # Before 1.15, a diff of a guest with more than 3 GiB is corrupt.
    can_diff = version >= (1, 15) or shape.memory_mib <= 3072
    return {
        "snapshot_type": "Diff" if can_diff else "Full",
        "snapshot_path": _NEXT_STATE,
        "mem_file_path": names.MEMORY,
    }


def boot_requests(shape: Shape, limits: RateLimits) -> dict[str, dict[str, Any]]:
    """Bodies to PUT, by path. The guest numbers its drives in this order."""

    def per_second(size: int) -> dict[str, int]:
        return {"size": size, "refill_time": 1000}

    disk_limit = {
        "bandwidth": per_second(limits.disk_bytes_per_second),
        "ops": per_second(limits.disk_operations_per_second),
    }
    network_limit = {"bandwidth": per_second(limits.network_bytes_per_second)}
    drives = {
        f"/drives/{Path(name).name}": {
            "drive_id": Path(name).name,
            "path_on_host": name,
            "is_root_device": False,
            "is_read_only": name == names.TOOLS,
            # The default ignores the guest's flushes.
            "cache_type": "Writeback",
            "rate_limiter": disk_limit,
        }
        for name in (names.DISK, names.TOOLS, *layout.VOLUMES)
    }
    return {
        "/machine-config": {
            "vcpu_count": shape.vcpus,
            "mem_size_mib": shape.memory_mib,
            "track_dirty_pages": True,
        },
        "/boot-source": {
            "kernel_image_path": names.KERNEL,
            "initrd_path": names.INITRD,
            "boot_args": f"{KERNEL_ARGUMENTS} reboot=k",
        },
        **drives,
        "/network-interfaces/eth0": {
            "iface_id": "eth0",
            "host_dev_name": wiring.TRAFFIC.tap,
            "guest_mac": wiring.TRAFFIC.guest_mac,
            "rx_rate_limiter": network_limit,
            "tx_rate_limiter": network_limit,
        },
        "/vsock": {"guest_cid": wiring.GUEST_CID, "uds_path": _VSOCK},
        "/entropy": {"rate_limiter": {"bandwidth": per_second(1 << 20)}},
        "/balloon": {"amount_mib": 0, "deflate_on_oom": True},
        "/actions": {"action_type": "InstanceStart"},
    }


class Firecracker:
    name = "firecracker"
    overhead_mib = 128

    def __init__(self, folder: Path, limits: RateLimits) -> None:
        self._folder = folder
        self._limits = limits
        self._version = parse_version(tools.run(folder / "firecracker", "--version"))
        # Its snapshot format, and the state that KVM keeps, change only between minor releases.
        release = ".".join(map(str, self._version[:2]))
        kernel = ".".join(os.uname().release.split(".")[:2])
        self.fingerprint = f"firecracker {release}, {cpu_model()}, linux {kernel}"
        self.limits_in_snapshots = str(limits)

    def prepare(self, jail: Jail, shape: Shape, snapshot: Path | None, held: ExitStack) -> Launch:
        # Firecracker attaches to the tap after it has given up root.
        os.close(linux.open_tap(wiring.TRAFFIC.tap, owner=jail.uid))
        if snapshot:
            jail.share_memory(layout.file_in(snapshot, layout.MEMORY))
            jail.share(snapshot / names.STATE, names.STATE)
        return Launch(
            [
                str(self._folder / "jailer"),
                *("--id", jail.machine_id, "--exec-file", str(self._folder / "firecracker")),
                *("--uid", str(jail.uid), "--gid", str(jail.uid)),
                # The jailer adds firecracker/ID/root, which is where the jail already is.
                *("--chroot-base-dir", str(jail.folder.parent.parent)),
                *("--", "--api-sock", _API_SOCKET, "--level", "Warning"),
            ]
        )

    @retry(retry=retry_if_exception_type(OSError), wait=wait_fixed(0.001))
    async def wait_until_started(self, jail: Jail) -> None:
        (await connect_unix(jail.root / _API_SOCKET)).close()

    async def boot(self, jail: Jail, shape: Shape) -> None:
        for path, body in boot_requests(shape, self._limits).items():
            await _request(jail, "PUT", path, body)

    async def restore(self, jail: Jail) -> None:
        await _request(jail, "PUT", "/snapshot/load", load_request(self._version))

    async def pause(self, jail: Jail) -> None:
        await _request(jail, "PATCH", "/vm", {"state": "Paused"})

    async def resume(self, jail: Jail) -> None:
        await _request(jail, "PATCH", "/vm", {"state": "Resumed"})

    async def save(self, jail: Jail, shape: Shape, folder: Path) -> None:
        # A diff holds what changed since the last one, or since the restore, and is written in
        # place. The memory file began as a clone of the restored memory, so it ends up whole.
        await _request(jail, "PUT", "/snapshot/create", snapshot_request(self._version, shape))
        await asyncio.to_thread(files.reflink, jail.root / _NEXT_STATE, folder / names.STATE)

    async def announce_size(self, jail: Jail, drive: str, size_bytes: int) -> None:
        id = Path(drive).name
        await _request(jail, "PATCH", f"/drives/{id}", {"drive_id": id, "path_on_host": drive})

    async def set_balloon(self, jail: Jail, size_mib: int) -> None:
        # Its free page reporting is a preview that is not meant for production.
        await _request(jail, "PATCH", "/balloon", {"amount_mib": size_mib})

    async def connect(self, jail: Jail) -> socket.socket:
        loop = asyncio.get_running_loop()
        with ExitStack() as on_failure:
            sock = on_failure.enter_context(await connect_unix(jail.root / _VSOCK))
            await loop.sock_sendall(sock, b"CONNECT %d\n" % wiring.AGENT_PORT)
            # The agent never speaks first, so nothing can follow this line.
            if not re.fullmatch(rb"OK \d+\n", await loop.sock_recv(sock, 32)):
                raise ConnectionRefusedError("the guest refused the connection")
            on_failure.pop_all()
        return sock


async def _request(jail: Jail, method: str, path: str, body: dict[str, Any]) -> None:
    loop, http = asyncio.get_running_loop(), h11.Connection(h11.CLIENT)
    content = json.dumps(body).encode()
    headers = {"Host": "vmm", "Content-Type": "application/json", "Content-Length": len(content)}
    request = h11.Request(
        method=method, target=path, headers=[(name, str(value)) for name, value in headers.items()]
    )
    status, answer = 0, b""
    with await connect_unix(jail.root / _API_SOCKET) as sock:
        await loop.sock_sendall(sock, http.send(request) + http.send(h11.Data(content)))
        while len(answer) < _MAX_RESPONSE_BYTES:
            try:
                event = http.next_event()
            except h11.RemoteProtocolError as error:
                raise ConnectionResetError(str(error)) from None
            if event is h11.NEED_DATA:
                http.receive_data(await loop.sock_recv(sock, 4096))
            elif isinstance(event, h11.Response):
                status = event.status_code
            elif isinstance(event, h11.Data):
                answer += event.data
            else:
                break
    if status != 204:
        detail = printable(
            answer.decode(errors="replace").removeprefix('{"fault_message":').strip('"}')
        )
        raise VmmError(f"Firecracker refused {method} {path}: {detail}")
