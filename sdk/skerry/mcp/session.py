"""What one agent has made. It can name nothing else, and all of it ends with the session."""

import asyncio
from collections.abc import Collection
from contextlib import suppress

from skerry.checkpoints import Checkpoint
from skerry.client import AsyncClient
from skerry.errors import (
    AbortedError,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
    quoted,
)
from skerry.sandbox import AsyncSandbox


class Session:
    def __init__(
        self, client: AsyncClient, main: AsyncSandbox, max_sandboxes: int, max_checkpoints: int
    ) -> None:
        self.main = main
        self.sandboxes = {main.id: main}
        self.checkpoints: dict[str, Checkpoint] = {}
        self._client = client
        self._max_sandboxes = max_sandboxes
        self._max_checkpoints = max_checkpoints
        # Changes take turns, so that calls made at once cannot pass a limit together.
        self._turn = asyncio.Lock()
        self._is_over = False

    def sandbox(self, id: str) -> AsyncSandbox:
        _check_own("sandbox", id or self.main.id, self.sandboxes)
        return self.sandboxes[id or self.main.id]

    def checkpoint(self, id: str) -> Checkpoint:
        _check_own("checkpoint", id, self.checkpoints)
        return self.checkpoints[id]

    async def take_checkpoint(self, sandbox_id: str) -> Checkpoint:
        async with self._turn:
            self._check_room("checkpoints", len(self.checkpoints) + 1, self._max_checkpoints)
            taken = await self.sandbox(sandbox_id).checkpoint()
            self.checkpoints[taken.id] = taken
            return taken

    async def fork(self, sandbox_id: str, count: int, checkpoint_id: str) -> list[AsyncSandbox]:
        async with self._turn:
            self._check_room("sandboxes", len(self.sandboxes) + count, self._max_sandboxes)
            source = self.checkpoint(checkpoint_id) if checkpoint_id else None
            parent = self.sandbox(sandbox_id or (source.sandbox if source else ""))
            copies = await parent.fork(count, checkpoint=source)
            self.sandboxes.update((copy.id, copy) for copy in copies)
            return copies

    async def delete_checkpoint(self, id: str) -> None:
        async with self._turn:
            await self._discard(self.checkpoint(id))

    async def delete_sandbox(self, id: str) -> None:
        async with self._turn:
            if (sandbox := self.sandbox(id)) is self.main:
                raise InvalidArgumentError("the main sandbox lasts as long as the session")
            await self._remove(sandbox)

    async def close(self) -> None:
        """A client allows its server only seconds, so nothing here waits for a change to end."""
        self._is_over = True
        await self._remove_all()
        async with self._turn:
            for failure in await self._remove_all():
                raise failure

    async def _remove_all(self) -> list[BaseException]:
        removals = (
            *map(self._remove, self.sandboxes.values()),
            *map(self._discard, self.checkpoints.values()),
        )
        return [each for each in await asyncio.gather(*removals, return_exceptions=True) if each]

    async def _remove(self, sandbox: AsyncSandbox) -> None:
        await sandbox.delete()
        # Listed, because a schedule may have taken some too.
        await asyncio.gather(
            *map(self._discard, await self._client.checkpoints.list(sandbox=sandbox.id))
        )
        self.sandboxes.pop(sandbox.id, None)

    async def _discard(self, checkpoint: Checkpoint) -> None:
        with suppress(NotFoundError):
            await self._client.checkpoints.delete(checkpoint)
        self.checkpoints.pop(checkpoint.id, None)

    def _check_room(self, what: str, wanted: int, limit: int) -> None:
        if self._is_over:
            raise AbortedError("the session is ending")
        if wanted > limit:
            raise ResourceExhaustedError(
                f"this session may have {limit} {what}, and that would make {wanted}; "
                "delete some first"
            )


def _check_own(what: str, id: str, own: Collection[str]) -> None:
    if id not in own:
        raise NotFoundError(f"this session has no {what} {quoted(id)}; `status` lists what it has")
