"""The audit log: the uses of keys and secrets, and what sandboxes reached or were refused."""

import builtins
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from typing import Self

from skerry import errors
from skerry._deriving import blocking, iterating
from skerry._messages import as_list, build, enum_name, enum_number
from skerry._transport import Transport
from skerry.v1 import audit_pb2


@dataclass(frozen=True)
class AuditRecord:
    """`protos/skerry/v1/audit.proto` describes each field. `kind` is such as `deny`."""

    sequence: int
    time: datetime
    kind: str
    count: int
    sandbox: str
    protocol: str
    host: str
    port: int
    method: str
    path: str
    rule: str
    secret: str
    detail: str
    key: str
    outcome: str

    @classmethod
    def from_message(cls, message: audit_pb2.AuditRecord) -> Self:
        values = {field.name: getattr(message, field.name) for field in fields(cls)}
        kind = enum_name(audit_pb2.AuditRecord.Kind, message.kind)
        return cls(**{**values, "time": message.time.ToDatetime(UTC), "kind": kind})


class AsyncAudit:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def list(
        self,
        *,
        sandbox: str | None = None,
        kinds: str | Iterable[str] | None = None,
        host: str | None = None,
        secret: str | None = None,
        since: datetime | None = None,
        key: str | None = None,
        project: str | None = None,
        limit: int = 1000,
    ) -> builtins.list[AuditRecord]:
        """Returns the last `limit` records that match, or with 0 all of them, oldest first."""
        if limit < 0:
            raise errors.InvalidArgumentError(f"limit cannot be {limit}; give 0 or more")
        request = audit_pb2.ListAuditRecordsRequest(
            filter=_filter(sandbox, kinds, host, secret, since, key, project)
        )
        found = await self._transport.pages("ListAuditRecords", request, "records", limit)
        return [AuditRecord.from_message(record) for record in reversed(found)]

    async def follow(
        self,
        *,
        sandbox: str | None = None,
        kinds: str | Iterable[str] | None = None,
        host: str | None = None,
        secret: str | None = None,
        since: datetime | None = None,
        key: str | None = None,
        project: str | None = None,
        after: int = 0,
    ) -> AsyncGenerator[AuditRecord, None]:
        """Yields the records that match, from the one after sequence `after`, and never ends."""
        wanted = _filter(sandbox, kinds, host, secret, since, key, project)
        request = build(audit_pb2.WatchAuditRecordsRequest, filter=wanted, after=after)
        probe = audit_pb2.ListAuditRecordsRequest(filter=wanted, page_size=1)
        while True:
            # A stream may rightly stay silent, so it is this call that waits out an outage.
            await self._transport.call_repeating("ListAuditRecords", probe)
            try:
                async with aclosing(
                    self._transport.stream("WatchAuditRecords", request)
                ) as records:
                    async for record in records:
                        request.after = record.sequence
                        yield AuditRecord.from_message(record)
            except errors.UnavailableError:
                continue


class Audit:
    def __init__(self, inner: AsyncAudit) -> None:
        self._inner = inner

    list = blocking(AsyncAudit.list)
    follow = iterating(AsyncAudit.follow)


def _filter(
    sandbox: str | None,
    kinds: str | Iterable[str] | None,
    host: str | None,
    secret: str | None,
    since: datetime | None,
    key: str | None,
    project: str | None,
) -> audit_pb2.AuditFilter:
    numbers = [enum_number("kind", audit_pb2.AuditRecord.Kind, kind) for kind in as_list(kinds)]
    return build(
        audit_pb2.AuditFilter,
        sandbox=sandbox,
        kinds=numbers,
        host=host,
        secret=secret,
        key=key,
        project=project,
        start_time=since and since.astimezone(UTC),
    )
