"""Audit records on their way to the credential service, kept on a bounded part of the disk.

A record is a JSON line in the open segment before the thing that it describes is done, so it
survives this process. Its repeats within a second are only counted, and the count follows as a
second line. A segment is one batch, and its name makes sending it twice harmless. The name
ends in the format's version, which a full disk could cut short in the file.
"""

import asyncio
import json
import logging
import os
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from skerry.errors import SkerryError
from skerry.internal.v1.credential_pb2 import AppendAuditRequest
from skerry.v1.audit_pb2 import AuditRecord
from skerry_common import formats, ids

_SEGMENT_BYTES = 256 << 10
_MAX_TEXT_LENGTH = 256
_PAUSE_SECONDS = 0.25

_log = logging.getLogger(__name__)


class Attempt(NamedTuple):
    """What a guest tried. The path has no query."""

    protocol: str
    host: str
    port: int = 0
    method: str = ""
    path: str = ""


class Entry(NamedTuple):
    kind: "AuditRecord.Kind.ValueType"
    sandbox: str
    attempt: Attempt
    rule: str
    secret: str
    detail: str


class Outcome(Enum):
    WRITTEN = auto()
    COUNTED = auto()
    LOST = auto()


class Spool:
    def __init__(
        self, folder: Path, max_bytes: int, send: Callable[[AppendAuditRequest], Awaitable[object]]
    ) -> None:
        folder.mkdir(exist_ok=True)
        self._folder = folder
        self._max_bytes = max_bytes
        self._send = send
        self._sealed = deque(sorted(p for p in folder.iterdir() if p.suffix[1:].isdecimal()))
        for path in self._sealed:
            formats.AUDIT_SPOOL.check(int(path.suffix[1:]), path)
        self._total_bytes = sum(path.stat().st_size for path in self._sealed)
        self._open: tuple[Path, int] | None = None
        self._open_bytes = 0
        self._second = 0
        # This second's entries: when each was written, and how often it has come again.
        self._recent: dict[Entry, list[int]] = {}
        self._lost: Counter[str] = Counter()
        self._waiting = asyncio.Event()
        self._sending = asyncio.Lock()

    def add(self, entry: Entry) -> Outcome:
        now_ns = time.time_ns()
        if now_ns // 10**9 != self._second:
            self._second = now_ns // 10**9
            self._write_counts()
        if recent := self._recent.get(entry):
            recent[1] += 1
            return Outcome.COUNTED
        if self._open_bytes >= _SEGMENT_BYTES:
            self._seal()
        if not self._write(entry, now_ns, 1):
            return Outcome.LOST
        self._recent[entry] = [now_ns, 0]
        return Outcome.WRITTEN

    async def keep_sending(self) -> None:
        complaint = ""
        while True:
            try:
                await self.flush()
                complaint = ""
            except (SkerryError, OSError) as error:
                if str(error) != complaint:
                    _log.warning("audit records are waiting on the node: %s", error)
                complaint = str(error)
            await asyncio.sleep(_PAUSE_SECONDS)
            if not (complaint or self._lost):
                await self._waiting.wait()

    async def flush(self) -> None:
        """Returns when all that was added before it is stored."""
        async with self._sending:
            self._waiting.clear()
            # The open segment is left to fill up for as long as older ones cannot be sent.
            await self._send_sealed()
            lost, self._lost = self._lost, Counter()
            for sandbox, count in lost.items():
                entry = Entry(AuditRecord.KIND_RECORDS_LOST, sandbox, Attempt("", ""), "", "", "")
                self._write(entry, time.time_ns(), count)
            self._seal()
            await self._send_sealed()

    def close(self) -> None:
        self._seal()

    async def _send_sealed(self) -> None:
        for _ in range(len(self._sealed)):
            segment = self._sealed[0]
            content = segment.read_bytes()
            await self._send(AppendAuditRequest(batch_id=segment.stem, records=_parse(content)))
            segment.unlink()
            self._sealed.popleft()
            self._total_bytes -= len(content)

    def _write_counts(self) -> None:
        recent, self._recent = self._recent, {}
        for entry, (time_ns, repeats) in recent.items():
            if repeats:
                self._write(entry, time_ns, repeats)

    def _write(self, entry: Entry, time_ns: int, count: int) -> bool:
        attempt = [part[:_MAX_TEXT_LENGTH] if isinstance(part, str) else part for part in entry[2]]
        # The line break comes first, so that a line cut short by a full disk spoils no other.
        line = b"\n" + json.dumps((count, time_ns, *entry[:2], *attempt, *entry[3:])).encode()
        written = 0
        if self._total_bytes + len(line) <= self._max_bytes:
            with suppress(OSError):
                if self._open is None:
                    name = f"{time_ns:020}-{ids.new('aud')}.{formats.AUDIT_SPOOL.version}"
                    path = self._folder / name
                    self._open = path, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
                written = os.write(self._open[1], line)
        self._open_bytes += written
        self._total_bytes += written
        self._waiting.set()
        if written < len(line):
            self._lost[entry.sandbox] += count
        return written == len(line)

    def _seal(self) -> None:
        self._write_counts()
        if self._open:
            os.close(self._open[1])
            self._sealed.append(self._open[0])
        self._open, self._open_bytes = None, 0


def _parse(content: bytes) -> list[AuditRecord]:
    counts: Counter[tuple[object, ...]] = Counter()
    for line in content.splitlines():
        with suppress(ValueError):
            count, *fields = json.loads(line)
            counts[tuple(fields)] += count
    names = ("kind", "sandbox", *Attempt._fields, "rule", "secret", "detail")
    records = []
    for (time_ns, *values), count in counts.items():
        records.append(AuditRecord(count=count, **dict(zip(names, values, strict=True))))  # type: ignore[arg-type]
        records[-1].time.FromNanoseconds(time_ns)  # type: ignore[arg-type]
    return records
