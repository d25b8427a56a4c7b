"""Keeps the sandboxes' secrets current, and counts their uses with the credential service.

Each renewal asks for the whole truth, so no change can be missed, and any replica can answer.
"""

import asyncio
import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from skerry.errors import InvalidArgumentError, SkerryError
from skerry.internal.v1 import credential_pb2 as pb
from skerry_common.calling import call
from skerry_gateway import counts, secrets
from skerry_gateway.refusal import Refusal
from skerry_gateway.sandbox import Sandbox
from skerry_gateway.secrets import Secret

if TYPE_CHECKING:
    from skerry.internal.v1.credential_pb2_grpc import LeaseServiceAsyncStub

PEER = "the credential service"

_RENEW_SECONDS = 1
_CALL_SECONDS = 5

_log = logging.getLogger(__name__)


class Leases:
    def __init__(
        self, credential: "LeaseServiceAsyncStub", sandboxes: Mapping[str, Sandbox]
    ) -> None:
        self._credential = credential
        self._sandboxes = sandboxes
        self._changed = asyncio.Event()
        self._lapse: asyncio.TimerHandle | None = None
        self._complaint = ""
        # By sandbox and secret: when its rate allows another request. It spares a flood the call.
        self._exhausted: dict[tuple[str, str], float] = {}

    def renew_soon(self) -> None:
        self._changed.set()

    async def keep_renewed(self) -> None:
        while True:
            self._changed.clear()
            holders = [sandbox for sandbox in self._sandboxes.values() if sandbox.wallet.names]
            if holders:
                await self._renew(holders)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _RENEW_SECONDS if holders else None)

    async def take_use(self, sandbox_id: str, used: Sequence[Secret]) -> None:
        limited = {secret.id: secret for secret in used if secret.is_limited}
        for id, secret in limited.items():
            if (seconds := self._exhausted.get((sandbox_id, id), 0) - secrets.now()) > 0:
                counts.SECRET_USES.add("rate_limited")
                raise _too_many(secret, seconds)
        if not limited:
            return
        request = pb.TakeUseRequest(sandbox_id=sandbox_id, secret_ids=limited)
        try:
            answer = await call(
                self._credential.TakeUse,
                request,
                peer=PEER,
                timeout_seconds=2 * _CALL_SECONDS,
                patience_seconds=0,
            )
        except SkerryError:
            counts.SECRET_USES.add("unavailable")
            raise Refusal(
                503, "the use of a secret could not be counted against its rate", retry_seconds=1
            ) from None
        if answer.exhausted:
            seconds = answer.retry_after_seconds
            self._exhausted[sandbox_id, answer.exhausted] = secrets.now() + seconds
            counts.SECRET_USES.add("rate_limited")
            raise _too_many(limited[answer.exhausted], seconds)

    async def _renew(self, holders: list[Sandbox]) -> None:
        waiting = [sandbox.wallet.settled for sandbox in holders]
        held = {each.id: each for sandbox in holders for each in sandbox.wallet.held}
        request = pb.RenewLeaseRequest(
            sandbox_ids=[sandbox.id for sandbox in holders],
            held={id: secret.version for id, secret in held.items()},
        )
        self._exhausted.clear()
        sent = secrets.now()
        try:
            lease = await call(
                self._credential.RenewLease,
                request,
                peer=PEER,
                timeout_seconds=_CALL_SECONDS,
                patience_seconds=_RENEW_SECONDS,
            )
        except SkerryError as error:
            if str(error) != self._complaint:
                _log.warning("the lease on secrets was not renewed: %s", error)
            self._complaint = str(error)
        else:
            self._complaint = ""
            for message in lease.secrets:
                try:
                    held[message.id] = Secret.from_message(message)
                except InvalidArgumentError as error:
                    held.pop(message.id, None)
                    _log.warning("secret %s is not used: %s", message.id, error)
            for sandbox, settled in zip(holders, waiting, strict=True):
                # One whose list changed meanwhile is renewed again at once.
                if settled is sandbox.wallet.settled:
                    before = sandbox.wallet.held
                    granted = [held[id] for id in lease.grants[sandbox.id].secret_ids if id in held]
                    sandbox.wallet.renew(granted, sent + lease.seconds)
                    if sandbox.wallet.held != before:
                        sandbox.review()
            if self._lapse:
                self._lapse.cancel()
            self._lapse = asyncio.get_running_loop().call_later(lease.seconds, self._let_lapse)
        for settled in waiting:
            settled.set()

    def _let_lapse(self) -> None:
        for sandbox in self._sandboxes.values():
            if sandbox.wallet.held:
                sandbox.wallet.forget_values()
                sandbox.review()


def _too_many(secret: Secret, seconds: float) -> Refusal:
    detail = f"the rate of secret {secret.name} is used up"
    return Refusal(429, detail, retry_seconds=max(math.ceil(seconds), 1))
