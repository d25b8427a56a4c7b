"""API keys. An admin looks after those of its organisation, and an operator all."""

import builtins
import math
import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Self

from skerry import limits
from skerry._deriving import blocking
from skerry._messages import build, enum_name, enum_number
from skerry._transport import Transport
from skerry.errors import InvalidArgumentError
from skerry.v1 import key_pb2 as pb
from skerry.v1.role_pb2 import Role


@dataclass(frozen=True)
class Key:
    """`protos/skerry/v1/key.proto` describes each field. Only `create` gives the `secret`."""

    id: str
    name: str
    project: str
    role: str
    state: str
    creator: str
    create_time: datetime
    expire_time: datetime | None
    revoke_time: datetime | None
    secret: str = field(repr=False)

    @classmethod
    def from_message(cls, message: pb.Key) -> Self:
        return cls(
            id=message.id,
            name=message.name,
            project=message.project,
            role=enum_name(Role, message.role),
            state=enum_name(pb.Key.State, message.state),
            creator=message.creator,
            create_time=message.create_time.ToDatetime(UTC),
            expire_time=message.expire_time.ToDatetime(UTC)
            if message.HasField("expire_time")
            else None,
            revoke_time=message.revoke_time.ToDatetime(UTC)
            if message.HasField("revoke_time")
            else None,
            secret=message.secret,
        )


class AsyncKeys:
    def __init__(self, transport: Transport) -> None:
        self._call = transport.call_repeating
        self._pages = transport.pages

    async def create(
        self,
        name: str | None = None,
        *,
        project: str | None = None,
        role: str = "member",
        ttl: float | None = None,
    ) -> Key:
        """`role` is `viewer`, `member`, `admin` or `operator`, and `ttl` is in seconds."""
        if ttl is not None and not 0 < ttl <= limits.MAX_TIMER_SECONDS:
            raise InvalidArgumentError(
                f"ttl cannot be {ttl}; give up to {limits.MAX_TIMER_SECONDS} seconds, or none"
            )
        wanted = build(
            pb.Key,
            name=name,
            project=project,
            role=enum_number("role", Role, role),
            ttl=ttl and {"seconds": math.ceil(ttl)},
        )
        while True:
            request = pb.CreateKeyRequest(key=wanted, request_id=str(uuid.uuid4()))
            key = Key.from_message(await self._call("CreateKey", request))
            if key.secret:
                return key
            # The one answer that had it was lost on the way.
            await self.revoke(key.id)

    async def get(self, key: str = "current") -> Key:
        """Finds one by its id."""
        return Key.from_message(await self._call("GetKey", build(pb.GetKeyRequest, key=key)))

    async def list(
        self, *, project: str | None = None, show_ended: bool = False
    ) -> builtins.list[Key]:
        """Returns the keys that work, oldest first, and with `show_ended` the others too."""
        request = build(pb.ListKeysRequest, project=project, show_ended=show_ended)
        found = map(Key.from_message, await self._pages("ListKeys", request, "keys"))
        return sorted(found, key=lambda key: key.create_time)

    async def revoke(self, key: str) -> Key:
        """Ends it for good, with its open calls, builds, access tokens and preview links."""
        return Key.from_message(await self._call("RevokeKey", build(pb.RevokeKeyRequest, key=key)))


class Keys:
    def __init__(self, inner: AsyncKeys) -> None:
        self._inner = inner

    create = blocking(AsyncKeys.create)
    get = blocking(AsyncKeys.get)
    list = blocking(AsyncKeys.list)
    revoke = blocking(AsyncKeys.revoke)
