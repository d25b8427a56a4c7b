"""Everything that is encrypted under the master key: the secrets' values, and the root's key."""

import asyncio
import hmac
import logging
from collections.abc import Sequence
from dataclasses import astuple, replace
from datetime import timedelta
from typing import Self

from skerry import limits
from skerry.errors import (
    AlreadyExistsError,
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
)
from skerry.v1.audit_pb2 import AuditRecord
from skerry_common import certificates, ids
from skerry_common.certificates import Issuer
from skerry_services.credential.keyring import Keyring, number_of
from skerry_store import audit, authority, receipts, sandboxes, secrets
from skerry_store.database import Database
from skerry_store.keys import Caller
from skerry_store.secrets import Binding, Place, Secret

_ROOT_LIFETIME = timedelta(days=7305)
_ROOT_CONTEXT = "root"

_log = logging.getLogger(__name__)


class Vault:
    def __init__(self, database: Database, keyring: Keyring, root: Issuer) -> None:
        self.root = root
        self._database = database
        self._keyring = keyring
        self._rotating = asyncio.Lock()

    @classmethod
    async def open(cls, database: Database, keyring: Keyring) -> Self:
        """Makes the master key and the root the first time, and ends an unfinished rotation."""
        if not await authority.get(database):
            if not keyring:
                keyring.add_key()
            root = Issuer.new_root(f"Skerry egress {ids.new('root')}", _ROOT_LIFETIME, depth=1)
            sealed = keyring.seal(keyring.newest, certificates.private_pem(root.key), _ROOT_CONTEXT)
            await authority.insert(database, root.pem, sealed)
        certificate, sealed = await authority.get(database) or ("", b"")
        root = Issuer.from_pem(certificate, keyring.open(sealed, _ROOT_CONTEXT))
        vault = cls(database, keyring, root)
        if len(keyring) > 1 and not keyring.is_shared:
            await vault.rotate("", "")
        return vault

    async def set(
        self,
        caller: Caller,
        place: Place,
        binding: Binding | None,
        value: str,
        request_id: str,
        labels: dict[str, str],
        *,
        create_only: bool = False,
    ) -> Secret:
        """With no binding, only the value changes."""
        async with self._database.transaction() as transaction:
            # The root's key says which master key is in use, on every replica at once.
            number = number_of(await authority.lock(transaction, is_shared=True))
            is_new = await receipts.claim(
                transaction, "set", caller.project_id, repr(place), request_id=request_id
            )
            earlier = await secrets.find(transaction, place)
            if earlier and not is_new:
                return earlier
            if earlier and create_only:
                raise AlreadyExistsError(
                    f"the {place.scope_name} already has a secret named {place.name}", "NAME_TAKEN"
                )
            if earlier and binding is None:
                binding, labels = earlier.binding, earlier.labels
            if binding is None or not is_new:
                raise NotFoundError(
                    f"the {place.scope_name} has no secret named {place.name}; to create it, give "
                    "its hosts",
                    "SECRET_NOT_FOUND",
                )
            if place.sandbox_id:
                await sandboxes.mark_changed(transaction, place.sandbox_id, {})
                others = len(await secrets.own(transaction, place.sandbox_id)) - bool(earlier)
                if others >= limits.MAX_ATTACHED_SECRETS:
                    raise InvalidArgumentError(
                        f"the sandbox has {others} secrets of its own, which is the limit",
                        "OUT_OF_LIMITS",
                    )
            id = earlier.id if earlier else ids.new(secrets.ID_PREFIX)
            sealed = self._keyring.seal(number, value, _context(id, place, binding))
            secret = await secrets.put(transaction, id, place, binding, sealed, labels)
            record = AuditRecord(
                kind=AuditRecord.KIND_SECRET_SET,
                sandbox=place.sandbox_id or "",
                secret=place.name,
                rule=", ".join(binding.hosts),
                detail=f"version {secret.version} for the {place.scope_name}",
                key=caller.key_id,
            )
            await audit.append_change(transaction, place.organisation_id, place.project_id, record)
            return secret

    async def copy(self, caller: Caller, source: str, targets: Sequence[str]) -> None:
        """It can be repeated."""
        # A rotation ends by dropping the key that these rows were sealed under.
        async with self._rotating:
            own = [(each, self.reveal(each)) for each in await secrets.own(self._database, source)]
        for secret, value in own:
            if value:
                for target in targets:
                    place = replace(secret.place, sandbox_id=target)
                    request_id = f"copy of {secret.id}"
                    await self.set(caller, place, secret.binding, value, request_id, secret.labels)

    @property
    def token_key(self) -> bytes:
        """From the root's key, which every replica has and which outlasts each master key."""
        return hmac.digest(certificates.private_pem(self.root.key).encode(), b"tokens", "sha256")

    def reveal(self, secret: Secret) -> str | None:
        """Nothing, for a row that was changed behind this service's back."""
        context = _context(secret.id, secret.place, secret.binding)
        try:
            return self._keyring.open(secret.ciphertext, context)
        except DataLossError:
            return None

    async def rotate(self, fingerprint: str, request_id: str) -> int:
        """Returns how many secrets there are."""
        keyring = self._keyring
        async with self._rotating:
            if keyring.is_shared or fingerprint:
                self._check_is_newest(fingerprint)
            async with self._database.transaction() as transaction:
                in_use = number_of(await authority.lock(transaction, is_shared=False))
                every = await secrets.lock_all(transaction)
                is_new = await receipts.claim(transaction, "rotate", request_id=request_id)
                if is_new and not keyring.is_shared:
                    keyring.add_key()
                if keyring.newest < in_use:
                    raise FailedPreconditionError("a newer master key than that is in use")
                if keyring.newest > in_use:
                    await self._reseal(transaction, keyring.newest, every)
            if not keyring.is_shared:
                keyring.drop_keys_before(keyring.newest)
        return len(every)

    def _check_is_newest(self, fingerprint: str) -> None:
        if not self._keyring.is_shared:
            raise FailedPreconditionError(
                "this control side has no cluster_secrets; name no folder"
            )
        if not fingerprint:
            raise FailedPreconditionError(
                "the master key is in cluster_secrets; run `skerry cluster add-key FOLDER` first, "
                "and name that folder here"
            )
        self._keyring.reload()
        if fingerprint != self._keyring.fingerprint:
            raise FailedPreconditionError(
                "the credential service's newest master key is not the folder's; give master-key "
                "to every replica, and try again",
                "MASTER_KEY_DIFFERS",
            )

    async def _reseal(self, transaction: Database, number: int, every: list[Secret]) -> None:
        for secret in every:
            if (value := self.reveal(secret)) is None:
                _log.warning("secret %s cannot be decrypted; set it again", secret.id)
                continue
            context = _context(secret.id, secret.place, secret.binding)
            sealed = self._keyring.seal(number, value, context)
            await secrets.mark_resealed(transaction, secret.id, sealed)
        root_key = certificates.private_pem(self.root.key)
        await authority.mark_resealed(
            transaction, self._keyring.seal(number, root_key, _ROOT_CONTEXT)
        )
        for organisation_id in sorted({secret.place.organisation_id for secret in every}):
            record = AuditRecord(kind=AuditRecord.KIND_KEY_ROTATE)
            await audit.append_change(transaction, organisation_id, None, record)


def _context(id: str, place: Place, binding: Binding) -> object:
    """Whoever can write to the database cannot point a value at another host or another owner."""
    return [id, *astuple(place), binding.hosts, binding.header]
