"""The commands that the agent has started, and the reaping of every child."""

import os
import time

from skerry_guest.agent.cgroups import Cgroups
from skerry_guest.agent.process import Process
from skerry_guest.agent.spawn import Command, spawn
from skerry_guest.protocol import Refusal

MAX_RUNNING = 512
_MAX_FINISHED = 256
_MAX_FINISHED_OUTPUT_BYTES = 8 << 20


class ProcessTable:
    def __init__(self, cgroups: Cgroups) -> None:
        # Every process ends as this one's child, or before one that does.
        self.last_exit = time.monotonic()
        self._cgroups = cgroups
        self._by_id: dict[str, Process] = {}
        self._running: dict[int, Process] = {}
        # Output footprint by id, oldest first.
        self._finished: dict[str, int] = {}

    def __contains__(self, id: str) -> bool:
        return id in self._by_id

    def get(self, id: str) -> Process:
        try:
            return self._by_id[id]
        except KeyError:
            raise Refusal(
                "PROCESS_NOT_FOUND", f"process {id!r} is not in the sandbox, or ended long ago"
            ) from None

    def start(self, id: str, command: Command, sandbox_env: dict[str, str]) -> Process:
        if len(self._running) >= MAX_RUNNING:
            raise Refusal(
                "TOO_MANY_PROCESSES",
                f"the sandbox already runs {MAX_RUNNING} commands; wait for one to end",
            )
        try:
            with self._cgroups.entered(id):
                child = spawn(command, sandbox_env)
        except BaseException:
            self._cgroups.release(id)
            raise
        process = Process(id, child, self._cgroups, command.timeout_seconds)
        self._by_id[id] = self._running[process.pid] = process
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

    def _retire(self, process: Process) -> None:
        self._finished[process.id] = process.output.footprint_bytes
        while (
            len(self._finished) > _MAX_FINISHED
            or sum(self._finished.values()) > _MAX_FINISHED_OUTPUT_BYTES
        ):
            oldest = next(iter(self._finished))
            del self._finished[oldest], self._by_id[oldest]
