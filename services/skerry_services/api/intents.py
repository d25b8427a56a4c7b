"""Creates and deletes: record the intent, have the controller act on it, read how it went."""

from typing import TYPE_CHECKING

from skerry import errors
from skerry.internal.v1.controller_pb2 import ReconcileSandboxRequest
from skerry_common.calling import call
from skerry_store import sandboxes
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
        while True:
            if id := await sandboxes.insert(self._database, caller, spec, request_id):
                return id, True
            if earlier := await sandboxes.created_by(self._database, caller, request_id):
                if earlier.spec != spec:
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

    async def _reconcile(self, id: str) -> None:
        request = ReconcileSandboxRequest(sandbox_id=id)
        await call(
            self._controller.ReconcileSandbox, request, peer="the controller", timeout_seconds=1500
        )
