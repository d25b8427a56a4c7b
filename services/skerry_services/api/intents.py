"""Changes to sandboxes: record the intent, have the controller act on it, read how it went."""

from dataclasses import replace
from typing import TYPE_CHECKING

from skerry import errors
from skerry.internal.v1.controller_pb2 import ReconcileSandboxRequest
from skerry.v1.audit_pb2 import AuditRecord
from skerry_common.calling import call
from skerry_store import audit, receipts, sandboxes, secrets
from skerry_store.database import Database
from skerry_store.keys import Caller
from skerry_store.lifecycle import State
from skerry_store.sandboxes import Sandbox, Spec

if TYPE_CHECKING:
    from skerry.internal.v1.controller_pb2_grpc import ControllerServiceAsyncStub


class Intents:
    def __init__(self, database: Database, controller: "ControllerServiceAsyncStub") -> None:
        self._database = database
        self._controller = controller

    async def record_create(self, caller: Caller, spec: Spec, request_id: str) -> tuple[str, bool]:
        """Returns the sandbox's id, and whether this call is the one that recorded it."""
        await self._check_secrets(caller, None, spec.secrets)
        while True:
            if id := await sandboxes.insert(self._database, caller, spec, request_id):
                return id, True
            if earlier := await sandboxes.created_by(self._database, caller, request_id):
                was = earlier.spec
                # What it was created with is not kept through an update.
                if earlier.egress_version > 1:
                    was = replace(was, allow=spec.allow, deny=spec.deny, secrets=spec.secrets)
                if was != spec:
                    raise errors.InvalidArgumentError(
                        f"request_id {errors.quoted(request_id)} created sandbox {earlier.id} "
                        "with other values; use a new one",
                        "REQUEST_ID_REUSED",
                    )
                return earlier.id, False
            if spec.name and await sandboxes.find(self._database, caller, spec.name):
                raise errors.AlreadyExistsError(
                    f"a sandbox is already named {spec.name!r}; delete it or choose another name",
                    "NAME_TAKEN",
                )
            # What was in the way has gone since.

    async def finish_create(self, id: str) -> Sandbox:
        try:
            await self._reconcile(id)
        except errors.SkerryError as error:
            # The caller hears of a failure, so the sandbox must not appear later.
            await sandboxes.mark_abandoned(self._database, id, error)
        sandbox = await sandboxes.get(self._database, id)
        if sandbox.failure_code:
            raise errors.from_parts(
                sandbox.failure_code, sandbox.failure_reason or "", sandbox.failure or ""
            )
        return sandbox

    async def update(
        self,
        caller: Caller,
        sandbox: Sandbox,
        policy: tuple[list[str], list[str]] | None,
        names: list[str] | None,
        etag: str,
        request_id: str,
    ) -> Sandbox:
        id, (allow, deny) = sandbox.id, policy or (None, None)
        if sandbox.state not in (State.CREATING, State.RUNNING):
            raise errors.FailedPreconditionError(
                f"sandbox {id} is {sandbox.state}, and only a running one can be changed",
                "SANDBOX_NOT_RUNNING",
            )
        # One that was deleted since it was attached must not stand in the way of a change.
        added = [name for name in names or () if name not in sandbox.spec.secrets]
        await self._check_secrets(caller, id, added)
        async with self._database.transaction() as transaction:
            if await receipts.claim(transaction, "update", id, request_id=request_id):
                version = await sandboxes.mark_egress_changed(transaction, id, allow, deny, names)
                if etag not in ("", str(version - 1)):
                    raise errors.AbortedError(
                        f"sandbox {id} has changed since that etag; get it and try again",
                        "ETAG_MISMATCH",
                    )
                changes = {"allow": allow, "deny": deny, "secrets": names}
                detail = "; ".join(
                    f"{field} {' '.join(values) or 'none'}"
                    for field, values in changes.items()
                    if values is not None
                )
                record = AuditRecord(
                    kind=AuditRecord.KIND_POLICY_SET, sandbox=id, detail=detail, key=caller.key_id
                )
                await audit.append_change(
                    transaction, caller.organisation_id, caller.project_id, record
                )
        await self.apply_egress(id)
        return await sandboxes.get(self._database, id)

    async def apply_egress(self, id: str) -> None:
        try:
            await self._reconcile(id)
        except errors.UnavailableError as error:
            raise errors.UnavailableError(
                f"the change to sandbox {id} is recorded but not yet in force: {error}",
                error.reason,
            ) from None

    async def delete(self, sandbox: Sandbox, request_id: str) -> None:
        if sandbox.state == State.DELETED:
            return
        await sandboxes.mark_deleting(self._database, sandbox.id, request_id)
        try:
            await self._reconcile(sandbox.id)
        except errors.UnavailableError as error:
            raise errors.UnavailableError(
                f"sandbox {sandbox.id} will be deleted when it can be: {error}", error.reason
            ) from None

    async def _check_secrets(self, caller: Caller, id: str | None, names: list[str]) -> None:
        if names and (missing := await secrets.missing(self._database, caller, id, names)):
            raise errors.NotFoundError(
                f"secret {missing[0]} does not exist; `skerry secret ls` lists the ones that do",
                "SECRET_NOT_FOUND",
            )

    async def _reconcile(self, id: str) -> None:
        request = ReconcileSandboxRequest(sandbox_id=id)
        await call(
            self._controller.ReconcileSandbox, request, peer="the controller", timeout_seconds=1500
        )
