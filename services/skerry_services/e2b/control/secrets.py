"""E2B's secrets are the project's unbound ones: they go where a sandbox's header rules say."""

import uuid

from aiohttp import web

from skerry.v1 import secret_pb2 as pb
from skerry_services.e2b import wire
from skerry_services.e2b.upstream import Api, with_key
from skerry_services.e2b.wire import Json, Model

routes = web.RouteTableDef()


class NewSecret(Model):
    name: str
    value: str
    metadata: dict[str, str] = {}


class Update(Model):
    value: str
    metadata: dict[str, str] | None = None


@routes.post("/secrets")
async def create(request: web.Request) -> web.Response:
    api = with_key(request)
    asked = await wire.body(request, NewSecret)
    secret = pb.Secret(name=asked.name, unbound=True, labels=asked.metadata)
    return web.json_response(await _set(api, secret, asked.value, create_only=True), status=201)


@routes.get("/secrets")
async def list_secrets(request: web.Request) -> web.Response:
    api, asked = with_key(request), wire.query(request, wire.Page)
    page = await api.call_repeating("ListSecrets", pb.ListSecretsRequest(**asked.fields))
    found = [_describe(each) for each in page.secrets if each.scope == pb.Secret.SCOPE_PROJECT]
    return wire.page(found, page.next_page_token)


@routes.get("/secrets/{id}")
async def get_secret(request: web.Request) -> web.Response:
    return web.json_response(_describe(await _find(with_key(request), request)))


@routes.post("/secrets/{id}")
async def update(request: web.Request) -> web.Response:
    api = with_key(request)
    asked = await wire.body(request, Update)
    secret = await _find(api, request)
    if asked.metadata is None:
        secret = pb.Secret(name=secret.name)
    else:
        secret.labels.clear()
        secret.labels.update(asked.metadata)
    return web.json_response(await _set(api, secret, asked.value, create_only=False))


@routes.delete("/secrets/{id}")
async def delete(request: web.Request) -> web.Response:
    api = with_key(request)
    name = (await _find(api, request)).name
    wanted = pb.DeleteSecretRequest(name=name, request_id=str(uuid.uuid4()))
    await api.call_repeating("DeleteSecret", wanted)
    return wire.done()


async def _find(api: Api, request: web.Request) -> pb.Secret:
    wanted = pb.GetSecretRequest(secret=request.match_info["id"])
    secret: pb.Secret = await api.call_repeating("GetSecret", wanted)
    return secret


async def _set(api: Api, secret: pb.Secret, value: str, *, create_only: bool) -> Json:
    wanted = pb.SetSecretRequest(
        secret=secret, value=value, create_only=create_only, request_id=str(uuid.uuid4())
    )
    return _describe(await api.call_repeating("SetSecret", wanted))


def _describe(secret: pb.Secret) -> Json:
    return {
        "secretID": secret.id,
        "name": secret.name,
        "currentVersion": secret.version,
        "metadata": dict(secret.labels),
        "createdAt": secret.create_time.ToJsonString(),
        "updatedAt": secret.update_time.ToJsonString(),
        "placeholder": f"${{e2b.secrets.{secret.name}}}",
    }
