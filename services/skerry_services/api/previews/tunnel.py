"""One connection to a port of a sandbox, by way of the relay, which wakes it if need be."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager

from skerry._services import METHODS
from skerry.v1 import port_pb2 as pb
from skerry_services.api.relay import Relay
from skerry_store.previews import Preview


class Tunnel:
    def __init__(self, relay: Relay, preview: Preview) -> None:
        self._outgoing: asyncio.Queue[bytes | None] = asyncio.Queue(1)
        first = pb.ConnectPortRequest(sandbox=preview.sandbox_id, port=preview.port)
        self._responses = relay.forward(
            preview.project_id, METHODS["ConnectPort"], first, self._requests()
        )

    @asynccontextmanager
    async def connected(self) -> AsyncIterator["Tunnel"]:
        async with aclosing(self._responses):
            await anext(self._responses)
            yield self

    async def read(self) -> bytes:
        """Nothing, once the server has closed its side."""
        return pb.ConnectPortResponse.FromString(await anext(self._responses, b"")).data

    async def write(self, data: bytes | None) -> None:
        if data:
            await self._outgoing.put(data)

    async def end(self) -> None:
        await self._outgoing.put(None)

    async def _requests(self) -> AsyncGenerator[bytes, None]:
        while (data := await self._outgoing.get()) is not None:
            yield pb.ConnectPortRequest(data=data).SerializeToString()
