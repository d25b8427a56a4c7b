"""Who may call what from another machine."""

from skerry.errors import PermissionDeniedError
from skerry_common import tls
from skerry_common.interceptor import Context
from skerry_store import enrolments
from skerry_store.database import Database


async def guard(database: Database, context: Context, method: str) -> None:
    caller, node = tls.peer(context), ""
    match method.removeprefix("skerry.internal.v1.").split("/"):
        case "CredentialService", _:
            is_allowed = caller.name == tls.API
        case "LeaseService", _:
            is_allowed = bool(node := caller.node(tls.gateway_name))
        case "EnrolmentService", "Enrol":
            is_allowed = caller.name == tls.JOIN
        case "EnrolmentService", "IssueCertificate":
            node = caller.node(_node_token) or caller.node(_gateway_token)
            is_allowed = bool(node) or caller.name in map(tls.token_name, (tls.API, tls.CONTROLLER))
        case _:
            is_allowed = False
    if not is_allowed:
        raise PermissionDeniedError(f"{caller.name} may not call {method}")
    if node:
        await enrolments.check(database, node, caller.record_id)


def _node_token(node: str) -> str:
    return tls.token_name(tls.node_name(node))


def _gateway_token(node: str) -> str:
    return tls.token_name(tls.gateway_name(node))
