"""The web application that answers at every name of the sealed world's internet."""

import asyncio
import base64
import gzip
import hashlib
import io
import json
import os
import subprocess
import zipfile
import zlib
from dataclasses import dataclass
from urllib.parse import parse_qsl

BLOCK = hashlib.sha256(b"block").digest() * 2048
WHEEL = "tiny-1.0-py3-none-any.whl"


@dataclass
class Seen:
    """A request as it arrived."""

    address: str
    version: str
    method: str
    target: str
    headers: dict
    client: str


class Site:
    def __init__(self, repositories):
        self.seen = []
        self.abandoned = []
        self.git_login = None
        # By host: a folder to serve as it is.
        self.folders = {}
        self._repositories = repositories

    def last(self, target):
        return next(each for each in reversed(self.seen) if each.target == target)

    async def __call__(self, scope, receive, send):
        if scope["type"] == "lifespan":
            while (kind := (await receive())["type"]) != "lifespan.shutdown":
                await send({"type": f"{kind}.complete"})
            return await send({"type": f"{kind}.complete"})
        headers = {}
        for name, value in scope["headers"]:
            earlier = [headers[name.decode()]] if name.decode() in headers else []
            headers[name.decode()] = ", ".join([*earlier, value.decode("latin-1")])
        query = scope["query_string"].decode()
        target = scope["raw_path"].decode() + (f"?{query}" if query else "")
        method = scope.get("method", "GET")
        address, client = scope["server"][0], scope["client"][0]
        self.seen.append(Seen(address, scope["http_version"], method, target, headers, client))
        if scope["type"] == "websocket":
            return await _websocket(headers, receive, send)
        call = _Call(scope, headers, dict(parse_qsl(query)), receive, send)
        if folder := self.folders.get(headers.get("host")):
            path = folder / scope["path"].lstrip("/")
            if (index := path / "index.html").is_file():
                return await call.reply(index.read_bytes(), headers={"content-type": "text/html"})
            if path.parent.name == "manifests" and path.is_file():
                kind = "application/vnd.oci.image.manifest.v1+json"
                return await call.reply(path.read_bytes(), headers={"content-type": kind})
            return await (call.reply(path.read_bytes()) if path.is_file() else call.reply(b"", 404))
        page = getattr(self, f"_{scope['path'].split('/')[1]}_page", self._any_page)
        return await page(call)

    async def _any_page(self, call):
        await call.reply(f"hello from {call.headers['host']}\n".encode())

    async def _echo_page(self, call):
        """The request's headers, in a header and in a body that may be compressed and dripped."""
        body, headers = json.dumps(call.headers).encode(), {}
        if coding := call.options.get("coding"):
            headers["content-encoding"] = coding
            body = {"gzip": gzip.compress, "deflate": zlib.compress}.get(coding, bytes)(body)
        headers["x-echo"] = call.headers.get("authorization", "")
        if "drip" not in call.options:
            return await call.reply(body, headers=headers)
        await call.begin(headers=headers)
        for start in range(0, len(body), 7):
            await call.write(body[start : start + 7])
            await asyncio.sleep(0.001)
        return await call.end()

    async def _redirect_page(self, call):
        await call.reply(b"", 302, {"location": call.options["to"]})

    async def _blocks_page(self, call):
        await call.begin()
        departure = asyncio.create_task(call.until_client_leaves())
        for _ in range(int(call.options["count"])):
            await asyncio.sleep(0)
            if not departure.done():
                await call.write(BLOCK)
        await call.end()

    async def _digest_page(self, call):
        digest = hashlib.sha256()
        async for piece in call.body():
            digest.update(piece)
        await call.reply(digest.hexdigest().encode())

    async def _events_page(self, call):
        """Sends one event and never ends, so only a gateway that streams delivers it."""
        await call.begin(headers={"content-type": "text/event-stream"})
        await call.write(f"data: {call.headers.get('authorization', 'first')}\n\n".encode())
        await call.until_client_leaves()
        self.abandoned.append(call.options.get("mark"))

    async def _simple_page(self, call):
        if not call.scope["path"].endswith(".whl"):
            link = f'<a href="{WHEEL}">{WHEEL}</a>'.encode()
            return await call.reply(link, headers={"content-type": "text/html"})
        with zipfile.ZipFile(content := io.BytesIO(), "w") as wheel:
            wheel.writestr("tiny.py", "print('tiny')")
            about = "tiny-1.0.dist-info"
            wheel.writestr(f"{about}/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
            wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{about}/RECORD", "")
        return await call.reply(content.getvalue())

    async def _git_page(self, call):
        expected = f"Basic {base64.b64encode(self.git_login.encode()).decode()}"
        if call.headers.get("authorization") != expected:
            return await call.reply(b"", 401, {"www-authenticate": "Basic"})
        env = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(self._repositories),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "agent",
            "REQUEST_METHOD": call.scope["method"],
            "PATH_INFO": call.scope["path"].removeprefix("/git"),
            "QUERY_STRING": call.scope["query_string"].decode(),
            "CONTENT_TYPE": call.headers.get("content-type", ""),
        }
        body = b"".join([piece async for piece in call.body()])
        output = subprocess.run(["git", "http-backend"], input=body, env=env, capture_output=True)
        head, _, content = output.stdout.partition(b"\r\n\r\n")
        headers = dict(line.split(": ") for line in head.decode().splitlines())
        return await call.reply(content, int(headers.pop("Status", "200")[:3]), headers)


@dataclass
class _Call:
    scope: dict
    headers: dict
    options: dict
    receive: object
    send: object

    async def body(self):
        while True:
            message = await self.receive()
            yield message.get("body", b"")
            if not message.get("more_body"):
                return

    async def until_client_leaves(self):
        while (await self.receive())["type"] != "http.disconnect":
            pass

    async def begin(self, status=200, headers=None):
        pairs = [
            (name.encode(), value.encode("latin-1")) for name, value in (headers or {}).items()
        ]
        await self.send({"type": "http.response.start", "status": status, "headers": pairs})

    async def write(self, data):
        await self.send({"type": "http.response.body", "body": data, "more_body": True})

    async def end(self, data=b""):
        await self.send({"type": "http.response.body", "body": data})

    async def reply(self, body, status=200, headers=None):
        await self.begin(status, {"content-length": str(len(body)), **(headers or {})})
        await self.end(body)


async def _websocket(headers, receive, send):
    await receive()
    await send({"type": "websocket.accept"})
    await send({"type": "websocket.send", "text": f"you sent {headers.get('authorization')}"})
    while (message := await receive())["type"] == "websocket.receive":
        await send({**message, "type": "websocket.send"})
