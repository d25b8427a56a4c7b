"""What tokens are traded for."""

import hashlib
import logging

from skerry.errors import AlreadyExistsError, InvalidArgumentError, PermissionDeniedError, quoted
from skerry.internal.v1 import enrolment_pb2 as pb
from skerry_common import ids, tls
from skerry_common.validation import check_node_name
from skerry_services.credential.authority import Authority, after
from skerry_services.credential.requests import to_public_key
from skerry_store import enrolments, join_tokens
from skerry_store.database import Database

_log = logging.getLogger(__name__)


class Enrolment:
    def __init__(self, database: Database, authority: Authority, seconds: int) -> None:
        self._database = database
        self._authority = authority
        self._seconds = seconds

    async def enrol(self, token_id: str, request: pb.EnrolRequest) -> pb.EnrolResponse:
        node, pems = (
            check_node_name(request.node),
            (request.node_public_key, request.gateway_public_key),
        )
        node_key, gateway_key = map(to_public_key, pems)
        if node_key == gateway_key:
            raise InvalidArgumentError("a node and its gateway need a key each")
        new_id, digest = ids.new(enrolments.ID_PREFIX), hashlib.sha256(repr(pems).encode()).digest()
        async with self._database.transaction() as transaction:
            token = await join_tokens.lock(transaction, token_id)
            if token is None:
                raise _refused("has been revoked, or has expired")
            if token.node not in ("", node):
                raise _refused(f"is for node {token.node}, and not {quoted(node)}")
            id = await enrolments.claim(transaction, node, new_id, digest, token_id)
            if id is None:
                raise AlreadyExistsError(
                    f"another machine is node {node}; set node_name, or if that machine is gone "
                    f"for good, run `skerry node rm {node}`",
                    "NAME_TAKEN",
                )
            if id == new_id:
                if token.use_count and not token.reusable:
                    raise _refused("has been used")
                await join_tokens.mark_used(transaction, token_id)
        _log.info("node %s is enrolled as %s, with join token %s", node, id, token_id)
        sign = self._authority.sign
        return pb.EnrolResponse(
            node_certificate=sign(tls.token_name(tls.node_name(node)), node_key, id),
            gateway_certificate=sign(tls.token_name(tls.gateway_name(node)), gateway_key, id),
        )

    def issue(self, token: tls.Holder, public_key: str) -> pb.Certificate:
        name, key = token.name.removesuffix(tls.token_name("")), to_public_key(public_key)
        pem = self._authority.sign(name, key, token.record_id, after(self._seconds))
        return pb.Certificate(pem=pem, seconds=self._seconds)


def _refused(why: str) -> PermissionDeniedError:
    return PermissionDeniedError(
        f"the join token {why}; make another with `skerry node token`", "JOIN_TOKEN_REFUSED"
    )
