from datetime import UTC, datetime, timedelta

import grpc
from google.protobuf.empty_pb2 import Empty

from skerry.cluster import MAX_JOIN_TOKEN_SECONDS
from skerry.errors import InvalidArgumentError, NotFoundError, quoted
from skerry.internal.v1.credential_pb2 import IssueJoinTokenRequest
from skerry.v1 import cluster_pb2 as pb
from skerry.v1 import cluster_pb2_grpc
from skerry_common import ids
from skerry_common.calling import call
from skerry_common.interceptor import Context
from skerry_common.settings import Settings, is_any_address
from skerry_common.validation import check_node_name, check_range, check_request_id
from skerry_services.api.auth import caller
from skerry_services.api.paging import Page
from skerry_services.api.parts import Parts
from skerry_store import join_tokens, receipts

_DEFAULT_TOKEN_SECONDS = 3600
_PEER = "the credential service"


def register(parts: Parts, server: grpc.aio.Server) -> None:
    cluster_pb2_grpc.add_ClusterServiceServicer_to_server(ClusterServicer(parts), server)


class ClusterServicer(cluster_pb2_grpc.ClusterServiceServicer):
    def __init__(self, parts: Parts) -> None:
        self._database = parts.database
        self._credential = parts.credential
        self._settings = parts.service.settings

    async def CreateJoinToken(
        self, request: pb.CreateJoinTokenRequest, context: Context
    ) -> pb.JoinToken:
        asked, seconds = request.join_token, float(_DEFAULT_TOKEN_SECONDS)
        if asked.HasField("ttl"):
            seconds = asked.ttl.seconds + asked.ttl.nanos / 1e9
        check_range("ttl in seconds", seconds, 1, MAX_JOIN_TOKEN_SECONDS)
        check_request_id(request.request_id)
        node = asked.node and check_node_name(asked.node)
        id = ids.derived(
            join_tokens.ID_PREFIX, caller().key_id, request.request_id or ids.new("request")
        )
        end = datetime.now(UTC) + timedelta(seconds=seconds)
        controller, credential = _addresses(self._settings)
        wanted = IssueJoinTokenRequest(
            id=id, node=node, controller=controller, credential=credential
        )
        wanted.expire_time.FromDatetime(end)
        # It opens nothing until it has its row.
        issued = await call(self._credential.IssueJoinToken, wanted, peer=_PEER)
        token = await join_tokens.insert(self._database, id, node, end, reusable=asked.reusable)
        if (token.node, token.reusable) != (node, asked.reusable):
            raise InvalidArgumentError(
                "request_id was used for another token; give a new one", "REQUEST_ID_REUSED"
            )
        token.token = issued.token
        return token

    async def GetJoinToken(self, request: pb.GetJoinTokenRequest, context: Context) -> pb.JoinToken:
        id = ids.checked(request.join_token)
        if token := await join_tokens.find(self._database, id):
            return token
        raise _missing(id)

    async def ListJoinTokens(
        self, request: pb.ListJoinTokensRequest, context: Context
    ) -> pb.ListJoinTokensResponse:
        page = Page(request.page_size, request.page_token, "join tokens")
        found = await join_tokens.page(self._database, page.after, page.fetch)
        items, token = page.cut(found, lambda item: item.id)
        return pb.ListJoinTokensResponse(join_tokens=items, next_page_token=token)

    async def DeleteJoinToken(self, request: pb.DeleteJoinTokenRequest, context: Context) -> Empty:
        check_request_id(request.request_id)
        id = ids.checked(request.join_token)
        async with self._database.transaction() as transaction:
            is_new = await receipts.claim(transaction, "revoke", id, request_id=request.request_id)
            if is_new and not await join_tokens.mark_revoked(transaction, id):
                raise _missing(id)
        return Empty()

    async def RotateMasterKey(
        self, request: pb.RotateMasterKeyRequest, context: Context
    ) -> pb.RotateMasterKeyResponse:
        check_request_id(request.request_id)
        rotate = self._credential.RotateMasterKey
        return await call(rotate, request, peer=_PEER, timeout_seconds=None)


def _missing(id: str) -> NotFoundError:
    return NotFoundError(
        f"there is no join token {quoted(id)}; `skerry node token ls` lists them",
        "JOIN_TOKEN_NOT_FOUND",
    )


def _addresses(settings: Settings) -> tuple[list[str], list[str]]:
    """Where a node can dial the controller and the credential service, as far as that is known."""

    def dialable(listener: str | None) -> list[str]:
        return [listener] if listener and not is_any_address(listener) else []

    controller = settings.controller_address or dialable(settings.controller_listen)
    credential = settings.credential_address or dialable(settings.credential_listener)
    if not credential and settings.credential_listener:
        # It listens beside the controller, and so is reached by the same name.
        port = settings.credential_listener.rpartition(":")[2]
        credential = [f"{address.rpartition(':')[0]}:{port}" for address in controller]
    return controller, credential
