"""For operators: the tokens with which nodes join, and the master key."""

import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Self

from skerry._deriving import blocking
from skerry._messages import build
from skerry._transport import Transport
from skerry.errors import InvalidArgumentError
from skerry.v1 import cluster_pb2

MAX_JOIN_TOKEN_SECONDS = 365 * 86_400


@dataclass(frozen=True)
class JoinToken:
    """`protos/skerry/v1/cluster.proto` describes each field."""

    id: str
    node: str
    reusable: bool
    use_count: int
    token: str = field(repr=False)
    create_time: datetime
    expire_time: datetime

    @classmethod
    def from_message(cls, message: cluster_pb2.JoinToken) -> Self:
        times = (time.ToDatetime(UTC) for time in (message.create_time, message.expire_time))
        return cls(
            message.id, message.node, message.reusable, message.use_count, message.token, *times
        )


class AsyncCluster:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def create_join_token(
        self, *, node: str | None = None, reusable: bool = False, ttl: float | None = None
    ) -> JoinToken:
        """Returns the only copy of its secret. `ttl` is in seconds, by default an hour."""
        if ttl is not None and not 1 <= ttl <= MAX_JOIN_TOKEN_SECONDS:
            raise InvalidArgumentError(
                f"a join token cannot last {ttl:g} seconds; choose from a second to 365 days",
                "OUT_OF_LIMITS",
            )
        lasting = timedelta(seconds=ttl) if ttl else None
        request = cluster_pb2.CreateJoinTokenRequest(
            join_token=build(cluster_pb2.JoinToken, node=node, reusable=reusable, ttl=lasting),
            request_id=str(uuid.uuid4()),
        )
        made = await self._transport.call_repeating("CreateJoinToken", request)
        return JoinToken.from_message(made)

    async def join_tokens(self) -> list[JoinToken]:
        """Returns those that have neither expired nor been revoked."""
        request = cluster_pb2.ListJoinTokensRequest()
        found = await self._transport.pages("ListJoinTokens", request, "join_tokens")
        return [JoinToken.from_message(each) for each in found]

    async def revoke_join_token(self, id: str) -> None:
        """The nodes that have joined with it stay."""
        request = build(
            cluster_pb2.DeleteJoinTokenRequest, join_token=id, request_id=str(uuid.uuid4())
        )
        await self._transport.call_repeating("DeleteJoinToken", request)

    async def rotate_master_key(self, key_fingerprint: str | None = None) -> int:
        """Returns how many secrets there are."""
        request = build(
            cluster_pb2.RotateMasterKeyRequest,
            key_fingerprint=key_fingerprint,
            request_id=str(uuid.uuid4()),
        )
        return int((await self._transport.call_repeating("RotateMasterKey", request)).secret_count)


class Cluster:
    def __init__(self, inner: AsyncCluster) -> None:
        self._inner = inner

    create_join_token = blocking(AsyncCluster.create_join_token)
    join_tokens = blocking(AsyncCluster.join_tokens)
    revoke_join_token = blocking(AsyncCluster.revoke_join_token)
    rotate_master_key = blocking(AsyncCluster.rotate_master_key)
