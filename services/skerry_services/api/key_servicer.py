from datetime import UTC, datetime, timedelta

import grpc

from skerry import limits
from skerry._messages import enum_name
from skerry.errors import (
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    ResourceExhaustedError,
)
from skerry.v1 import key_pb2 as pb
from skerry.v1 import key_pb2_grpc
from skerry.v1.role_pb2 import ROLE_ADMIN, ROLE_MEMBER, Role
from skerry_common import ids
from skerry_common.interceptor import Context
from skerry_common.validation import check_range, check_request_id, check_text
from skerry_services.api import auditing, roles, timing
from skerry_services.api.auth import bearer, ended
from skerry_services.api.organisation_servicer import check_given
from skerry_services.api.paging import Page
from skerry_services.api.parts import Parts
from skerry_store import keys, projects
from skerry_store.database import Database
from skerry_store.organisations import CURRENT

MAX_ACTIVE_KEYS = 1000


def register(parts: Parts, server: grpc.aio.Server) -> None:
    key_pb2_grpc.add_KeyServiceServicer_to_server(KeyServicer(parts.database), server)


class KeyServicer(key_pb2_grpc.KeyServiceServicer):
    def __init__(self, database: Database) -> None:
        self._database = database

    async def CreateKey(self, request: pb.CreateKeyRequest, context: Context) -> pb.Key:
        asked, creator = request.key, bearer()
        check_request_id(request.request_id)
        check_text("name", asked.name, limits.MAX_LABEL_KEY_LENGTH)
        role = asked.role or ROLE_MEMBER
        if role not in Role.values():
            raise InvalidArgumentError(f"role cannot be {role}")
        roles.check(creator.role, role, f"creating a key with the role {enum_name(Role, role)}")
        expire_time = _expire_time(asked, creator.expire_time)
        id = ids.new(keys.ID_PREFIX)
        if request.request_id:
            wanted = asked.SerializeToString(deterministic=True)
            id = ids.derived(keys.ID_PREFIX, creator.id, request.request_id, wanted)
        draft = pb.Key(
            id=id, name=asked.name, role=role, creator=creator.id, secret=keys.generate()
        )
        async with self._database.transaction() as transaction:
            await keys.take_turn(transaction)
            # Once a revocation has returned, a listing shows all that the key ever made.
            if (
                state := (await keys.states(transaction, [creator.id]))[creator.id]
            ) != draft.STATE_ACTIVE:
                raise ended(creator.id, state)
            if earlier := await keys.find(transaction, creator, id):
                return earlier
            project_id = await projects.id_of(transaction, creator, asked.project)
            auditing.also_for(project_id)
            if await keys.count_active(transaction, project_id) >= MAX_ACTIVE_KEYS:
                raise ResourceExhaustedError(
                    f"the project already has {MAX_ACTIVE_KEYS} keys; revoke one", "TOO_MANY_KEYS"
                )
            await keys.insert(transaction, project_id, draft, expire_time)
            created = await _find(transaction, id)
        created.secret = draft.secret
        return created

    async def GetKey(self, request: pb.GetKeyRequest, context: Context) -> pb.Key:
        return await _find(self._database, request.key or CURRENT)

    async def ListKeys(self, request: pb.ListKeysRequest, context: Context) -> pb.ListKeysResponse:
        within, with_ended = request.project, request.show_ended
        page = Page(request.page_size, request.page_token, ("keys", within, with_ended))
        within = within and await projects.id_of(self._database, bearer(), within, ever=True)
        found = await keys.page(
            self._database, bearer(), within, with_ended, page.after, page.fetch
        )
        items, token = page.cut(found, lambda item: item.id)
        return pb.ListKeysResponse(keys=items, next_page_token=token)

    async def RevokeKey(self, request: pb.RevokeKeyRequest, context: Context) -> pb.Key:
        check_given("key", request.key)
        check_request_id(request.request_id)
        async with self._database.transaction() as transaction:
            await keys.take_turn(transaction)
            key = await _find(transaction, request.key)
            what = f"revoking a key with the role {enum_name(Role, key.role)}"
            roles.check(bearer().role, key.role, what)
            auditing.also_for(await keys.mark_revoked(transaction, key.id))
            return await _find(transaction, key.id)


async def _find(database: Database, reference: str) -> pb.Key:
    seer = bearer()
    id = seer.id if reference == CURRENT else reference
    if not ids.has_form(keys.ID_PREFIX, id):
        # It is not repeated, as it may well be the key itself.
        raise InvalidArgumentError(
            "a key is named by its id, which starts with key-; `skerry key ls` lists them",
            "MALFORMED_ID",
        )
    if (id == seer.id or seer.role >= ROLE_ADMIN) and (key := await keys.find(database, seer, id)):
        return key
    raise NotFoundError(
        f"key {id} does not exist; `skerry key ls` lists the ones that do", "KEY_NOT_FOUND"
    )


def _expire_time(asked: pb.Key, latest: datetime | None) -> datetime | None:
    """Or a key that expires could give itself an heir that does not."""
    if not asked.HasField("ttl"):
        return latest
    seconds = timing.whole_seconds("ttl", asked.ttl)
    check_range("ttl in seconds", seconds, 1, limits.MAX_TIMER_SECONDS)
    time = datetime.now(UTC) + timedelta(seconds=seconds)
    if latest and time > latest:
        raise PermissionDeniedError(
            f"a key cannot outlive the one that creates it, which expires at {latest:%F %T} UTC; "
            "give a shorter ttl, or none",
            "TTL_TOO_LONG",
        )
    return time
