"""How a machine becomes a node, and stays one."""

import asyncio
import fcntl
import os
import socket
import sys
import time
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Self

from skerry import config
from skerry._pem import read_file
from skerry.errors import (
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    SkerryError,
    UnavailableError,
)
from skerry.internal.v1.enrolment_pb2 import EnrolRequest
from skerry.internal.v1.enrolment_pb2_grpc import EnrolmentServiceStub
from skerry_common import certificates, files, formats, renewal, tls
from skerry_common.calling import call, dial_once
from skerry_common.layout import Layout
from skerry_common.settings import Settings
from skerry_common.validation import check_node_name
from skerry_stack import identities, topology

_HOLDERS = ("vm", "volume", "dataplane", "gateway")
# A control side that starts at the same time is waited for, unless the node can do without.
_FIRST_JOIN_SECONDS = 30
_CALL_SECONDS = 30


@dataclass(frozen=True)
class _Joined:
    """The keys are on disk before they are enrolled, so a broken-off join can be repeated."""

    node_key: str = field(repr=False)
    gateway_key: str = field(repr=False)
    node_token: str = field(default="", repr=False)
    gateway_token: str = field(default="", repr=False)

    @classmethod
    def read(cls, layout: Layout) -> Self | None:
        try:
            return cls(**formats.ENROLMENT.loads(layout.joined.read_bytes(), layout.joined))
        except FileNotFoundError:
            return None
        except (DataLossError, TypeError):
            raise DataLossError(
                f"{layout.joined} is damaged; delete it, remove the node with `skerry node rm`, "
                "and join again"
            ) from None

    def write(self, layout: Layout) -> None:
        files.write_atomically(layout.joined, formats.ENROLMENT.dumps(asdict(self)), durable=True)


def read_token(given: str) -> tls.Identity:
    """From the token itself, a file that holds it, or `-` for standard input."""
    if given == "-":
        token = tls.Identity.parse(config.decode(sys.stdin.buffer.read(), "replace"), "the input")
    # A token that has lost its beginning is no file's name either, and must not be repeated.
    elif tls.TOKEN_PREFIX.match(given.strip()) or len(Path(given).name) > 255:
        token = tls.Identity.parse(given, "what --join was given")
    else:
        token = tls.Identity.parse(config.decode(read_file(Path(given)), "replace"), given)
    if token.holder.name != tls.JOIN:
        raise InvalidArgumentError("that token is a service's; make one with `skerry node token`")
    return token


def current(settings: Settings) -> tls.Identity | None:
    """The token of the node that this home is."""
    joined = _Joined.read(settings.layout)
    if not (joined and joined.node_token):
        return None
    token = tls.Identity.parse(joined.node_token, str(settings.layout.joined))
    return renewal.addressed(token, settings)


def enrol(settings: Settings, token: tls.Identity | None) -> tls.Identity:
    """As root, before a node's services start or while they run. Returns the node's own token.

    A node that is enrolled needs neither a join token nor its control side for this.
    """
    settings.home.mkdir(parents=True, exist_ok=True)
    # Services in containers of their own may all come here at once.
    with (settings.home / "join-lock").open("w") as lock:
        os.fchmod(lock.fileno(), 0o600)
        fcntl.flock(lock, fcntl.LOCK_EX)
        return _enrol(settings, token)


def _enrol(settings: Settings, token: tls.Identity | None) -> tls.Identity:
    layout, own = settings.layout, current(settings)
    if token:
        try:
            _trade(settings, renewal.addressed(token, settings), own)
        except SkerryError as error:
            if not own or own.authority != token.authority:
                raise
            print(f"==> Going on as node {own.node}, without the token: {error}", file=sys.stderr)
    joined, own = _Joined.read(layout), current(settings)
    if not (joined and own):
        raise FailedPreconditionError(
            f"this node has not joined yet; give --join a token, or to run a control side here, "
            f"delete {layout.joined}"
        )
    files.make_folder(layout.home / "services", 0o755)
    for role in topology.NODE:
        if role.name in _HOLDERS:
            uid, folder = role.uid(identities.uid_base(layout)), layout.state(role.name)
            line = joined.gateway_token if role.name == "gateway" else joined.node_token
            files.make_folder(folder, 0o700, uid, uid)
            files.write_atomically(folder / renewal.token_file(role.name), line.encode(), owner=uid)
    return own


def _trade(settings: Settings, token: tls.Identity, own: tls.Identity | None) -> None:
    if not token.controller:
        raise InvalidArgumentError("the token names no address; set controller_address")
    if token.holder.expiry < time.time():
        raise InvalidArgumentError("the token has expired; make another with `skerry node token`")
    name = own.node if own else settings.node_name or token.node or _host_name()
    joined = _Joined.read(settings.layout)
    if joined is None:
        joined = _Joined(*(certificates.private_pem(certificates.new_key()) for _ in range(2)))
        joined.write(settings.layout)
    node_key, gateway_key = map(
        certificates.read_private_pem, (joined.node_key, joined.gateway_key)
    )
    request = EnrolRequest(
        node=name,
        node_public_key=certificates.public_pem(node_key),
        gateway_public_key=certificates.public_pem(gateway_key),
    )

    async def ask() -> tuple[str, str]:
        async with dial_once(token.credential, token, tls.CREDENTIAL) as channel:
            answer = await call(
                EnrolmentServiceStub(channel).Enrol,
                request,
                peer="",
                timeout_seconds=_CALL_SECONDS,
                patience_seconds=0 if own else _FIRST_JOIN_SECONDS,
            )
        return answer.node_certificate, answer.gateway_certificate

    try:
        for_node, for_gateway = asyncio.run(ask())
    except UnavailableError as error:
        if error.reason != "SERVICE_DOWN":
            raise
        raise UnavailableError(
            "no credential service that knows this token answers at "
            f"{', '.join(token.credential)}; check credential_address, and this machine's clock"
        ) from None
    replace(
        joined,
        node_token=replace(token, node=name, certificate=for_node, key=joined.node_key).line,
        gateway_token=replace(
            token, node=name, certificate=for_gateway, key=joined.gateway_key
        ).line,
    ).write(settings.layout)


def _host_name() -> str:
    try:
        return check_node_name(socket.gethostname())
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{error}; set node_name") from None
