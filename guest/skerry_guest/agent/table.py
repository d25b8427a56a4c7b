"""The commands that the agent has started, and the reaping of every child."""

import errno
import itertools
import os
import time
from collections.abc import Iterator

from skerry_guest.agent.cgroups import Cgroups
from skerry_guest.agent.output import RETAINED_BYTES
from skerry_guest.agent.process import Process
from skerry_guest.agent.spawn import Command, spawn
from skerry_guest.protocol import Refusal

MAX_RUNNING = 512
# Nothing can take memory back from process 1, so running commands share this much between them.
MAX_RUNNING_OUTPUT_BYTES = 32 << 20
MAX_FINISHED = 256
MAX_FINISHED_OUTPUT_BYTES = 8 << 20
_LACKS = {
    errno.EAGAIN: "process ids",
    errno.ENOMEM: "memory",
    errno.ENFILE: "open files",
    errno.EMFILE: "open files",
    errno.ENOSPC: "terminals",
}


class ProcessTable:
    def __init__(self, cgroups: Cgroups) -> None:
        # Every process ends as this one's child, or before one that does.
        self.last_exit = time.monotonic()
        self._cgroups = cgroups
        self._sequence = itertools.count(1)
        self._by_id: dict[str, Process] = {}
        self._running: dict[int, Process] = {}
        self._share_bytes = RETAINED_BYTES
        # Output footprint by id, oldest first. The detached are kept apart, so that a run of short
        # commands does not push out a result that nobody has fetched yet.
        self._finished: dict[bool, dict[str, int]] = {False: {}, True: {}}

    def __contains__(self, id: str) -> bool:
        return id in self._by_id

    def __iter__(self) -> Iterator[Process]:
        return iter(self._by_id.values())

    def get(self, id_or_name: str) -> Process:
        named = (each for each in reversed(self._by_id.values()) if each.name == id_or_name)
        by_pid = self._running.get(int(id_or_name)) if id_or_name.isdecimal() else None
        if process := self._by_id.get(id_or_name) or next(named, by_pid):
            return process
        raise Refusal(
            "PROCESS_NOT_FOUND",
            f"process {id_or_name!r} is not in the sandbox, or ended long ago; "
            "`skerry ps --all` lists the ones that are",
        )

    def start(self, id: str, command: Command, sandbox_env: dict[str, str]) -> Process:
        if len(self._running) >= MAX_RUNNING:
            raise Refusal(
                "TOO_MANY_PROCESSES",
                f"the sandbox already runs {MAX_RUNNING} commands; wait for one to end",
            )
        if command.name and any(each.name == command.name for each in self._running.values()):
            raise Refusal(
                "NAME_TAKEN", f"a process named {command.name!r} is running; end it, or rename this"
            )
        try:
            with self._cgroups.entered(id):
                child = spawn(command, sandbox_env)
        except BaseException as error:
            self._cgroups.release(id)
            if isinstance(error, OSError) and error.errno in _LACKS:
                raise Refusal(
                    "GUEST_EXHAUSTED",
                    f"the sandbox has run out of {_LACKS[error.errno]}; find what took them with "
                    "`skerry ps`, and end it with `skerry kill --signal KILL`",
                ) from None
            raise
        process = Process(id, next(self._sequence), command, child, self._cgroups)
        self._by_id[id] = self._running[process.pid] = process
        process.output.retain(self._share_bytes)
        self._share_out()
        return process

    def reap(self) -> None:
        while True:
            try:
                pid, wait_status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if pid == 0:
                return
            self.last_exit = time.monotonic()
            if process := self._running.pop(pid, None):
                process.finish(wait_status)
                self._retire(process)
                self._share_out()

    def _share_out(self) -> None:
        """By powers of two, so that a share seldom changes."""
        shares = 1 << max(len(self._running) - 1, 0).bit_length()
        share_bytes = min(RETAINED_BYTES, MAX_RUNNING_OUTPUT_BYTES // shares)
        if share_bytes != self._share_bytes:
            self._share_bytes = share_bytes
            for process in self._running.values():
                process.output.retain(share_bytes)

    def _retire(self, process: Process) -> None:
        """An old process loses its output first, and its exit status much later."""
        finished = self._finished[process.is_detached]
        finished[process.id] = process.output.footprint_bytes
        if len(finished) > MAX_FINISHED:
            oldest = next(iter(finished))
            del finished[oldest], self._by_id[oldest]
        excess_bytes = sum(finished.values()) - MAX_FINISHED_OUTPUT_BYTES
        for id, size_bytes in finished.items():
            if excess_bytes <= 0:
                break
            self._by_id[id].output.retain(0)
            finished[id] = 0
            excess_bytes -= size_bytes
