"""Takes in the gateways' audit records, and keeps the log within its limits."""

import asyncio
import logging
from collections import Counter
from collections.abc import Sequence

from skerry.errors import UnavailableError
from skerry.v1.audit_pb2 import AuditRecord
from skerry_common.tasks import wait_for_event
from skerry_store import audit, receipts, secrets
from skerry_store.database import Database

# A node cannot write a record that says that the control side did something, or push one out.
_FROM_NODES = (
    *(AuditRecord.KIND_ALLOW, AuditRecord.KIND_DENY),
    *(AuditRecord.KIND_SECRET_USE, AuditRecord.KIND_RECORDS_LOST),
)
_SWEEP_SECONDS = 60

_log = logging.getLogger(__name__)


class Log:
    def __init__(self, database: Database, retention_days: int, max_records: int) -> None:
        self._database = database
        self._retention_days = retention_days
        self._max_records = max_records
        # By sandbox and kind: the records added since it was last trimmed.
        self._added: Counter[tuple[str, int]] = Counter()
        self._is_due = asyncio.Event()

    async def append(self, node: str, batch_id: str, records: Sequence[AuditRecord]) -> None:
        records = [record for record in records if record.kind in _FROM_NODES and not record.key]
        async with self._database.transaction() as transaction:
            if await receipts.claim(transaction, "audit", node, request_id=batch_id):
                await audit.append_from_node(transaction, node, records)
        self._added.update((record.sandbox, record.kind) for record in records)
        if any(self._added[each.sandbox, each.kind] > self._max_records // 10 for each in records):
            self._is_due.set()

    async def keep_swept(self) -> None:
        while True:
            added, self._added = self._added, Counter()
            self._is_due.clear()
            try:
                for sandbox_id, kind in added:
                    await audit.trim(
                        self._database, audit.escape(sandbox_id), kind, self._max_records
                    )
                await audit.expire(self._database, self._retention_days)
                await receipts.expire(self._database)
                await secrets.expire(self._database)
            except UnavailableError as error:
                _log.warning("%s", error)
                self._added.update(added)
            await wait_for_event(self._is_due, _SWEEP_SECONDS)
