"""The agent's calls."""

import asyncio
import gc
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

from skerry_guest import protocol
from skerry_guest.agent import cgroups, connections, files, identity, network, ports, trust, volumes
from skerry_guest.agent.cgroups import Cgroups
from skerry_guest.agent.commands import Commands
from skerry_guest.agent.table import ProcessTable
from skerry_guest.protocol import Connection, Frame, Refusal

# Linux splits a vsock packet of about 32 KiB or more over several buffers, and Firecracker before
# 1.14 repeats part of such a packet when the node's socket fills up half-way through it.
_MAX_VSOCK_WRITE_BYTES = 28 << 10


class Agent:
    def __init__(self, groups: Cgroups) -> None:
        self._processes = ProcessTable(groups)
        self._env: dict[str, str] = {}
        self._trust_env: dict[str, str] = {}
        self._max_write_bytes = sys.maxsize
        self._calls: dict[str, protocol.Call] = {
            **Commands(self._processes, lambda: self._trust_env | self._env).calls,
            **files.CALLS,
            **ports.CALLS,
            **volumes.CALLS,
            "wake": self._wake,
            "trust": self._trust,
            "env": self._set_env,
            "flush": self._flush,
            "idle": self._say_how_idle,
            "usage": self._say_usage,
            "memory": self._say_free_memory,
        }

    async def serve(self, listener: socket.socket) -> None:
        if listener.family == socket.AF_VSOCK:
            self._max_write_bytes = _MAX_VSOCK_WRITE_BYTES
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGCHLD, self._processes.reap)
        # The kernel gives process 1 only the signals that it handles, and Python handles this one.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        # A collection that walked start-up's objects would copy their pages in every clone.
        gc.freeze()
        server = await asyncio.start_server(self._answer, sock=listener, backlog=1024)
        await server.serve_forever()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # With no buffer in between, writes reach the kernel one by one and are never joined.
        writer.transport.set_write_buffer_limits(0)
        connection = Connection(reader, writer, max_write_bytes=self._max_write_bytes)
        try:
            if network.is_node(writer.get_extra_info("peername")):
                with suppress(ConnectionError):
                    await self._dispatch(connection)
        finally:
            connection.close()

    async def _dispatch(self, connection: Connection) -> None:
        request = await connection.receive()
        try:
            await self._calls[request.header["call"]](request, connection)
        except Refusal as refusal:
            await connection.send({"error": refusal.reason, "message": str(refusal)})
        except ConnectionError:
            raise
        except Exception as error:
            message = f"the sandbox could not do this ({type(error).__name__}: {error})"
            await connection.send({"error": "GUEST_ERROR", "message": message})

    async def _wake(self, request: Frame, connection: Connection) -> None:
        identity.reseed(request.payload)
        identity.set_hostname(request.header["hostname"])
        if request.header["env"] is not None:
            self._env = request.header["env"]
        if request.header["has_moved"]:
            connections.reset_outward()
        if size_bytes := request.header["grow_to_bytes"]:
            # The kernel learns of the larger drive by an interrupt, a moment after the VMM does.
            while identity.disk_bytes() < size_bytes:
                await asyncio.sleep(0.002)
            identity.grow_root(size_bytes)
        # The time is asked for last, so that the work above does not leave the clock behind.
        await connection.send({"version": protocol.VERSION})
        while not (now := (await connection.receive()).header):
            # The node sends empty frames while it waits, to learn whether it is still connected.
            pass
        time.clock_settime_ns(time.CLOCK_REALTIME, now["time_ns"])
        await connection.send({})

    async def _trust(self, request: Frame, connection: Connection) -> None:
        trust.install(request.payload)
        self._trust_env = trust.ENV
        await connection.send({})

    async def _set_env(self, request: Frame, connection: Connection) -> None:
        self._env = request.header["env"]
        await connection.send({})

    async def _flush(self, request: Frame, connection: Connection) -> None:
        # In a thread, or a slow disk would hold up every command's output.
        await asyncio.to_thread(os.sync)
        await connection.send(
            {"cpu": cgroups.cpu_microseconds(), "disk": identity.sectors_written()}
        )

    async def _say_how_idle(self, request: Frame, connection: Connection) -> None:
        since = time.monotonic() - self._processes.last_exit
        await connection.send({"seconds": 0 if cgroups.has_processes() else int(since)})

    async def _say_free_memory(self, request: Frame, connection: Connection) -> None:
        free_bytes = os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        await connection.send({"free_mib": free_bytes >> 20})

    async def _say_usage(self, request: Frame, connection: Connection) -> None:
        rows = map(bytes.split, Path("/proc/meminfo").read_bytes().splitlines())
        memory, disk = {row[0]: int(row[1]) << 10 for row in rows}, os.statvfs("/")
        await connection.send(
            {
                "memory_bytes": memory[b"MemTotal:"],
                "memory_used_bytes": max(memory[b"MemTotal:"] - memory[b"MemAvailable:"], 0),
                "memory_cache_bytes": memory[b"Cached:"],
                "disk_bytes": disk.f_blocks * disk.f_frsize,
                "disk_used_bytes": (disk.f_blocks - disk.f_bfree) * disk.f_frsize,
            }
        )
