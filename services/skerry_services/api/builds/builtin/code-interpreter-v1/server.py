"""The HTTP server that E2B's code interpreter SDKs call. Each context is a Jupyter kernel."""

import asyncio
import json
from collections import defaultdict
from contextlib import aclosing
from typing import Any

from aiohttp import web
from contexts import Context, ContextError, language_named
from ports import claim

PORT = 49999
# Some SDKs manage contexts without the sandbox's token, so this port runs no code.
CONTEXTS_PORT = 49998
DEFAULT_FOLDER = "/home/user"
MAX_BODY_BYTES = 64 << 20

contexts: dict[str, Context] = {}
# By language: the id of the context for a call that names none.
defaults: dict[str, str] = {}
starting: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
managing, running = web.RouteTableDef(), web.RouteTableDef()


@running.get("/health")
async def health(request: web.Request) -> web.Response:
    return web.json_response("OK")


@running.post("/execute")
async def execute(request: web.Request) -> web.StreamResponse:
    asked = await fields(
        request, code=str, context_id=str, language=str, env_vars=dict, sandbox_env=dict
    )
    if asked["context_id"] and asked["language"]:
        raise web.HTTPBadRequest(text="context_id and language cannot be used together")
    context = (
        find(asked["context_id"])
        if asked["context_id"]
        else await asyncio.shield(default_context(language_named(asked["language"])))
    )
    env = {name: str(value) for name, value in (asked["sandbox_env"] | asked["env_vars"]).items()}
    reply = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
    await reply.prepare(request)
    async with aclosing(context.run(asked["code"], env)) as outputs:
        async for output in outputs:
            await reply.write(json.dumps(output).encode() + b"\n")
    return reply


@managing.get("/contexts")
async def list_contexts(request: web.Request) -> web.Response:
    return web.json_response([context.describe() for context in contexts.values()])


@managing.post("/contexts")
async def create_context(request: web.Request) -> web.Response:
    asked = await fields(request, language=str, cwd=str)
    context = await asyncio.shield(add(language_named(asked["language"]), asked["cwd"]))
    return web.json_response(context.describe())


@managing.post("/contexts/{id}/restart")
async def restart_context(request: web.Request) -> web.Response:
    await asyncio.shield(find(request.match_info["id"]).restart())
    return web.Response(status=204)


@managing.delete("/contexts/{id}")
async def remove_context(request: web.Request) -> web.Response:
    await asyncio.shield(contexts.pop(find(request.match_info["id"]).id).close())
    return web.Response(status=204)


def find(id: str) -> Context:
    if id not in contexts:
        raise web.HTTPNotFound(text=f"context {id[:80]!r} does not exist")
    return contexts[id]


async def add(language: str, cwd: str) -> Context:
    context = Context(language, cwd or DEFAULT_FOLDER)
    await context.restart()
    contexts[context.id] = context
    return context


async def default_context(language: str) -> Context:
    async with starting[language]:
        if defaults.get(language) not in contexts:
            defaults[language] = (await add(language, "")).id
        return contexts[defaults[language]]


async def fields(request: web.Request, **kinds: type) -> dict[str, Any]:
    """One that is left out is empty."""
    try:
        given = {name: value for name, value in (await request.json()).items() if value is not None}
    except (ValueError, AttributeError):
        raise web.HTTPBadRequest(text="the body must be a JSON object") from None
    for name, value in given.items():
        if name not in kinds:
            raise web.HTTPBadRequest(text=f"Skerry does not support the option {name[:80]!r}")
        if not isinstance(value, kinds[name]):
            raise web.HTTPBadRequest(text=f"{name} must be a {kinds[name].__name__}")
    return {name: given.get(name, kind()) for name, kind in kinds.items()}


@web.middleware
async def explaining(request: web.Request, handler: Any) -> Any:
    try:
        return await handler(request)
    except ContextError as error:
        raise web.HTTPBadRequest(text=str(error)) from None


async def main() -> None:
    # Before the kernel starts, as it and its clients take ports at random.
    sites = {claim(CONTEXTS_PORT): [*managing], claim(PORT): [*managing, *running]}
    # This is in the template's memory, so a sandbox's first call does not wait for it.
    await (await default_context("python")).warm_up()
    for claimed, routes in sites.items():
        application = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[explaining])
        application.add_routes(routes)
        runner = web.AppRunner(application, access_log=None, handler_cancellation=True)
        await runner.setup()
        await web.SockSite(runner, claimed).start()
    await asyncio.Future()


asyncio.run(main())
