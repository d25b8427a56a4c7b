"""A service trades its token for short-lived certificates, each for a key that it has just made.

The last one is kept on disk, so that the service can restart while the credential service is away.
One that has expired is no obstacle, as it is the token that asks for the next.
"""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from skerry.errors import SkerryError, UnavailableError
from skerry.internal.v1.enrolment_pb2 import IssueCertificateRequest
from skerry.internal.v1.enrolment_pb2_grpc import EnrolmentServiceStub
from skerry_common import certificates, expiry, files, logs, tls
from skerry_common.calling import call, dial_once
from skerry_common.layout import Layout
from skerry_common.serving import Service
from skerry_common.settings import Settings, above, reachable
from skerry_common.tasks import in_background

# Of a certificate's life. The rest is how long the credential service may be away.
RENEWED_AFTER = 1 / 3

_CONTROL_TOKENS = (tls.token_name(tls.API), tls.token_name(tls.CONTROLLER))
_LAST_FILE = "certificate"
_LOOK_SECONDS = 2
_RETRY_SECONDS = 0.2
_CALL_SECONDS = 30

_log = logging.getLogger(__name__)


def token_file(service: str) -> str:
    return f"{service}-token"


def now() -> float:
    """It counts the time for which a machine sleeps, and nobody can set it."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def addressed(token: tls.Identity, settings: Settings) -> tls.Identity:
    """Settings win over a token, so that a control side can move."""
    controller = settings.controller_address or token.controller
    has_moved = token.controller and set(controller) != set(token.controller)
    credential = settings.credential_address or (() if has_moved else token.credential)
    if not credential and settings.credential_listener and token.holder.name in _CONTROL_TOKENS:
        credential = [reachable(settings.credential_listener)]
    return replace(
        token, controller=controller, credential=credential or [above(a, 2) for a in controller]
    )


def last(layout: Layout, service: str) -> tls.Own | None:
    """For a short call in a node's name. The control side's own node has none."""
    state = layout.state(service)
    has_joined = (state / token_file(service)).exists()
    identity = tls.Identity.read(state / _LAST_FILE) if has_joined else None
    return (lambda: identity) if identity else None


async def for_node(service: Service) -> tls.Own | None:
    """Nothing, on the control side's own node."""
    path = service.layout.state(service.name) / token_file(service.name)
    own = await _start(service, path) if path.exists() else None
    logs.note(node=node_of(own))
    return own


def node_of(own: tls.Own | None) -> str:
    return own().node if own else tls.LOCAL_NODE


async def for_control(service: Service) -> tls.Own | None:
    """Nothing, where the control side has no other machine to talk to."""
    path = service.settings.secret(service.name, token_file(service.name))
    return await _start(service, path) if service.settings.has_peers else None


async def _start(service: Service, token: Path) -> tls.Own:
    renewer = _Renewer(service.settings, token, service.layout.state(service.name) / _LAST_FILE)
    await renewer.begin()
    service.resources.callback(in_background(renewer.keep_renewed()).cancel)
    expiry.report("internal", lambda: renewer.identity.certificate)
    return lambda: renewer.identity


class _Renewer:
    identity: tls.Identity

    def __init__(self, settings: Settings, token_path: Path, last_path: Path) -> None:
        self._settings = settings
        self._token_path = token_path
        self._last_path = last_path
        self._token = self._read_token()
        self._due = 0.0
        self._complaint = ""

    async def begin(self) -> None:
        kept = self._kept()
        while not (kept and kept.holder.expiry > time.time()):
            try:
                return await self._renew(self._read_token())
            except SkerryError as error:
                if kept:
                    break  # The service has work that needs no other machine.
                if not isinstance(error, UnavailableError):
                    raise
                await self._pause_after(error)
        self.identity = kept
        return None

    def _kept(self) -> tls.Identity | None:
        """The last certificate, if it came of the same token."""
        token = self._token
        try:
            kept = tls.Identity.read(self._last_path)
        except SkerryError:
            return None
        if kept.authority != token.authority or kept.holder.record_id != token.holder.record_id:
            return None
        return replace(token, certificate=kept.certificate, key=kept.key)

    async def keep_renewed(self) -> None:
        while True:
            try:
                if (token := self._read_token()) != self._token or now() >= self._due:
                    await self._renew(token)
            except SkerryError as error:
                await self._pause_after(error)
            await asyncio.sleep(min(self._due - now(), _LOOK_SECONDS))

    def _read_token(self) -> tls.Identity:
        return addressed(tls.Identity.read(self._token_path), self._settings)

    async def _renew(self, token: tls.Identity) -> None:
        key, asked = certificates.new_key(), now()
        async with dial_once(token.credential, token, tls.CREDENTIAL) as channel:
            issued = await call(
                EnrolmentServiceStub(channel).IssueCertificate,
                IssueCertificateRequest(public_key=certificates.public_pem(key)),
                peer=f"the credential service at {', '.join(token.credential)}",
                timeout_seconds=_CALL_SECONDS,
            )
        self.identity = replace(token, certificate=issued.pem, key=certificates.private_pem(key))
        self._token, self._due, self._complaint = token, asked + issued.seconds * RENEWED_AFTER, ""
        with suppress(OSError):
            files.write_atomically(self._last_path, self.identity.serialize())

    async def _pause_after(self, error: SkerryError) -> None:
        if str(error) != self._complaint:
            _log.warning("cannot get a new certificate: %s", error)
        self._complaint = str(error)
        is_passing = isinstance(error, UnavailableError)
        await asyncio.sleep(_RETRY_SECONDS if is_passing else _LOOK_SECONDS)
