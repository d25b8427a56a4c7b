"""Reaching the servers in a sandbox: through a local port, or by a link."""

import builtins
import os
import socket
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Self

from skerry._deriving import blocking
from skerry._forwarding import Forwarder
from skerry._messages import build
from skerry._transport import Transport
from skerry.errors import FailedPreconditionError, InvalidArgumentError, SkerryError, quoted
from skerry.v1 import port_pb2, preview_pb2

MAX_PORT = 65_535
DEFAULT_PREVIEW_SECONDS = 3600
MAX_PREVIEW_SECONDS = 2_592_000


@dataclass(frozen=True)
class Preview:
    """`protos/skerry/v1/preview.proto` describes each field."""

    id: str
    sandbox: str
    port: int
    origin: str
    url: str = field(repr=False)
    token: str = field(repr=False)
    create_time: datetime
    expire_time: datetime

    @classmethod
    def from_message(cls, message: preview_pb2.Preview) -> Self:
        return cls(
            id=message.id,
            sandbox=message.sandbox,
            port=message.port,
            origin=message.origin,
            url=message.url,
            token=message.token,
            create_time=message.create_time.ToDatetime(UTC),
            expire_time=message.expire_time.ToDatetime(UTC),
        )


class Forward:
    """A local port that leads into a sandbox. As a context manager, it closes itself."""

    def __init__(self, forwarder: Forwarder, host: str, port: int) -> None:
        self.host = host
        self.port = port
        self.address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self.url = f"http://{self.address}"
        self._forwarder = forwarder

    def close(self) -> None:
        """Stops listening, and resets the connections that are open."""
        self._forwarder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


class AsyncPorts:
    def __init__(self, transport: Transport, sandbox_id: str) -> None:
        self._transport = transport
        self._sandbox_id = sandbox_id

    async def forward(
        self,
        port: int,
        *,
        local_port: int = 0,
        host: str = "127.0.0.1",
        on_error: Callable[[SkerryError], object] | None = None,
    ) -> Forward:
        """Listens here, on a free port unless told, and carries each connection to `port`.

        A connection that fails, as when nothing listens there, is reset, and `on_error` learns why.
        """
        _check_port("port", port, 1)
        _check_port("local_port", local_port, 0)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            listener = socket.create_server((host, local_port), family=family)
        except OSError as error:
            cause = (
                os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
            )
            raise FailedPreconditionError(
                f"cannot listen on port {local_port} of {quoted(host)} ({cause}); choose another",
                "PORT_TAKEN",
            ) from None
        target = port_pb2.ConnectPortRequest(sandbox=self._sandbox_id, port=port)
        forwarder = Forwarder(self._transport, target, listener, on_error)
        await forwarder.start()
        return Forward(forwarder, *listener.getsockname()[:2])

    async def preview(self, port: int, *, ttl: float = DEFAULT_PREVIEW_SECONDS) -> Preview:
        """Makes a link by which anyone can reach `port` over HTTP, for `ttl` seconds."""
        if not 1 <= ttl <= MAX_PREVIEW_SECONDS:
            raise InvalidArgumentError(
                f"ttl cannot be {ttl:g}; choose from 1 to {MAX_PREVIEW_SECONDS} seconds",
                "OUT_OF_LIMITS",
            )
        preview = build(
            preview_pb2.Preview, sandbox=self._sandbox_id, port=port, ttl=timedelta(seconds=ttl)
        )
        request = preview_pb2.CreatePreviewRequest(preview=preview, request_id=str(uuid.uuid4()))
        return Preview.from_message(await self._transport.call_repeating("CreatePreview", request))

    async def previews(self) -> builtins.list[Preview]:
        """Returns the links that still work, without their `url` and `token`."""
        request = preview_pb2.ListPreviewsRequest(sandbox=self._sandbox_id)
        found = await self._transport.pages("ListPreviews", request, "previews")
        return [Preview.from_message(each) for each in found]

    async def revoke(self, preview: Preview | str) -> None:
        """Deletes a link. Its open connections end within seconds."""
        request = build(
            preview_pb2.DeletePreviewRequest,
            sandbox=self._sandbox_id,
            preview=preview.id if isinstance(preview, Preview) else preview,
            request_id=str(uuid.uuid4()),
        )
        await self._transport.call_repeating("DeletePreview", request)


class Ports:
    def __init__(self, inner: AsyncPorts) -> None:
        self._inner = inner

    forward = blocking(AsyncPorts.forward)
    preview = blocking(AsyncPorts.preview)
    previews = blocking(AsyncPorts.previews)
    revoke = blocking(AsyncPorts.revoke)


def _check_port(name: str, port: int, lowest: int) -> None:
    if not (isinstance(port, int) and lowest <= port <= MAX_PORT):
        raise InvalidArgumentError(
            f"{name} cannot be {port!r}; choose from {lowest} to {MAX_PORT}", "OUT_OF_LIMITS"
        )
