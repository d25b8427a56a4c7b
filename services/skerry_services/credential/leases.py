"""What a node's gateway may have of the secrets, and how often it may use them."""

import logging
from collections.abc import Mapping, Sequence

from skerry.errors import PermissionDeniedError
from skerry.internal.v1 import credential_pb2 as pb
from skerry_services.credential.vault import Vault
from skerry_store import secrets
from skerry_store.database import Database
from skerry_store.secrets import Secret

LEASE_SECONDS = 20

_log = logging.getLogger(__name__)


class _ExhaustedError(Exception):
    """It undoes the counts that the same request has made so far."""


class Leases:
    def __init__(self, database: Database, vault: Vault) -> None:
        self._database = database
        self._vault = vault

    async def renew(
        self, node: str, sandbox_ids: Sequence[str], held: Mapping[str, int]
    ) -> pb.Lease:
        lease, versions = pb.Lease(seconds=LEASE_SECONDS), dict(held)
        for sandbox_id, granted in (
            await secrets.granted(self._database, node, sandbox_ids)
        ).items():
            for secret in granted:
                if versions.get(secret.id) != secret.version:
                    if (message := self._to_message(secret)) is None:
                        continue
                    lease.secrets.append(message)
                    versions[secret.id] = secret.version
                lease.grants[sandbox_id].secret_ids.append(secret.id)
        return lease

    async def take_use(
        self, node: str, sandbox_id: str, secret_ids: Sequence[str]
    ) -> pb.TakeUseResponse:
        grants = await secrets.granted(self._database, node, [sandbox_id])
        granted = {secret.id: secret.binding for secret in grants.get(sandbox_id, ())}
        if not granted.keys() >= set(secret_ids):
            raise PermissionDeniedError("that sandbox is not on this node, or has no such secret")
        try:
            async with self._database.transaction() as transaction:
                # In one order, so that two requests cannot each hold a row that the other wants.
                for id in sorted(set(secret_ids)):
                    binding = granted[id]
                    for holder, requests, seconds in (
                        (sandbox_id, binding.sandbox_rate_requests, binding.sandbox_rate_seconds),
                        ("", binding.rate_requests, binding.rate_seconds),
                    ):
                        if requests and (
                            wait := await secrets.count_use(
                                transaction, id, holder, requests, seconds
                            )
                        ):
                            raise _ExhaustedError
        except _ExhaustedError:
            return pb.TakeUseResponse(exhausted=id, retry_after_seconds=wait)
        return pb.TakeUseResponse()

    def _to_message(self, secret: Secret) -> pb.Lease.Secret | None:
        value, binding = self._vault.reveal(secret), secret.binding
        if value is None:
            _log.warning("secret %s cannot be decrypted; set it again", secret.id)
            return None
        return pb.Lease.Secret(
            id=secret.id,
            version=secret.version,
            name=secret.place.name,
            hosts=binding.hosts,
            header=binding.header,
            value=value,
            is_limited=bool(binding.rate_requests or binding.sandbox_rate_requests),
        )
