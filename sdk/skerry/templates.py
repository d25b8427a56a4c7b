"""Templates: what sandboxes start from. They are built from images and Dockerfiles."""

import asyncio
import builtins
import hashlib
import itertools
import math
import os
import re
import uuid
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from skerry import _archives, _messages
from skerry._archives import Ignore
from skerry._deriving import blocking
from skerry._messages import as_list
from skerry._transport import Transport
from skerry.builds import AsyncBuilds, Builds
from skerry.config import expanded
from skerry.errors import (
    AbortedError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    SkerryError,
)
from skerry.v1 import template_pb2 as pb

Location = str | os.PathLike[str]

_COPY = re.compile(r"(copy|add)\b", re.IGNORECASE)
_BACKTICK_ESCAPES = re.compile(r"#\s*escape\s*=\s*`", re.IGNORECASE)


@dataclass(frozen=True)
class Template:
    """One version. `protos/skerry/v1/template.proto` describes each field."""

    id: str
    name: str
    tags: list[str]
    source: str
    env: dict[str, str]
    user: str
    cwd: str
    start: str
    ready: str
    vcpus: int
    memory_mib: int
    disk_mib: int
    build: str
    create_time: datetime

    @classmethod
    def from_message(cls, message: pb.Template) -> Self:
        values: dict[str, Any] = {each.name: getattr(message, each.name) for each in fields(cls)}
        values["tags"], values["env"] = list(message.tags), dict(sorted(message.env.items()))
        values["create_time"] = message.create_time.ToDatetime(UTC)
        return cls(**values)


def local_image(image: Location) -> tuple[Path, str] | None:
    """Its path and the name of an image in it, unless it is one in a registry."""
    if not isinstance(image, str):
        return Path(image), ""
    if match := re.fullmatch(r"(?:oci|oci-archive|docker-archive):([^:]+):?(.*)", image):
        return expanded(match[1]), match[2]
    is_path = image.startswith((".", "/", "~")) or image.endswith((".tar", ".tar.gz", ".tgz"))
    return (expanded(image), "") if is_path else None


class AsyncTemplates:
    """A version is named by its id, as `NAME:TAG`, or as `NAME`, which means `NAME:latest`."""

    def __init__(self, transport: Transport) -> None:
        self.builds = AsyncBuilds(transport)
        self._transport = transport

    async def build(
        self,
        name: str,
        *,
        dockerfile: Location | None = None,
        context: Location | None = None,
        image: Location | None = None,
        registry_login: tuple[str, str] | None = None,
        args: Mapping[str, str] | None = None,
        tags: str | Iterable[str] | None = None,
        allow: str | Iterable[str] | None = None,
        deny: str | Iterable[str] | None = None,
        secrets: str | Iterable[str] | None = None,
        start: str | None = None,
        ready: str | None = None,
        ready_timeout: float | None = None,
        vcpus: int | None = None,
        memory_mib: int | None = None,
        disk_mib: int | None = None,
        no_cache: bool = False,
        timeout: float | None = None,
        on_log: Callable[[str], object] | None = None,
    ) -> Template:
        """Builds a version of `NAME` or `NAME:TAG`, and moves its tags there if that succeeds.

        `dockerfile` is its text or its path, and by default the one in the folder `context`.
        `image` takes the place of FROM: a reference, or the path of an OCI layout or of an archive
        from `docker save`. With none of these, `name` is a built-in template's. `start` is running,
        and `ready` has succeeded, in each sandbox made from it. If this call is interrupted, the
        build is cancelled.
        """
        text, folder, ignore = _recipe(dockerfile, context, has_image=bool(image))
        name, _, tag = name.partition(":")
        archive = local_image(image) if image else None
        login = registry_login and dict(zip(("username", "password"), registry_login, strict=True))
        request = _messages.build(
            pb.CreateBuildRequest,
            name=name,
            tags=[*filter(None, [tag]), *as_list(tags)],
            dockerfile=text,
            image=archive[1] if archive else image,
            registry_login=login,
            args=args and dict(args),
            policy=_messages.to_policy(allow, deny),
            secrets=as_list(secrets),
            start=start,
            ready=ready,
            ready_timeout=_duration("ready_timeout", ready_timeout),
            vcpus=vcpus,
            memory_mib=memory_mib,
            disk_mib=disk_mib,
            no_cache=no_cache,
            timeout=_duration("timeout", timeout),
            request_id=str(uuid.uuid4()),
        )
        if folder or archive:
            # A mistake is heard of before a long upload, and not after it.
            request.validate_only, request.image_upload = True, "to come" if archive else ""
            await self._transport.call_repeating("CreateBuild", request)
            request.validate_only = False
            request.context_upload = await self._upload(folder, ignore) if folder else ""
            request.image_upload = await self._upload(archive[0], Ignore()) if archive else ""
        id = (await self._transport.call_repeating("CreateBuild", request)).id
        try:
            build = await self.builds.watch(id, on_log)
        except (KeyboardInterrupt, asyncio.CancelledError):
            # Others may be waiting for the same build of a built-in template.
            if text or image:
                with suppress(SkerryError):
                    await self.builds.cancel(id)
            raise
        if build.state == "cancelled":
            raise AbortedError(f"build {id} of {name} was cancelled", "BUILD_CANCELLED")
        if build.state != "succeeded":
            output = f"\n{build.failure_output}" if build.failure_output else ""
            raise FailedPreconditionError(
                f"build {id} of {name} failed: {build.failure}{output}", "BUILD_FAILED"
            )
        return await self.get(build.template)

    async def get(self, template: str) -> Template:
        request = _messages.build(pb.GetTemplateRequest, template=template)
        return Template.from_message(await self._transport.call_repeating("GetTemplate", request))

    async def list(self, name: str | None = None) -> builtins.list[Template]:
        """Returns the versions of every template or of one, newest first."""
        request = _messages.build(pb.ListTemplatesRequest, name=name)
        found = await self._transport.pages("ListTemplates", request, "templates")
        return [Template.from_message(each) for each in found]

    async def tag(self, template: str, tag: str) -> Template:
        """Puts a tag on a version, and takes it from any other of that template."""
        request = _messages.build(
            pb.TagTemplateRequest, template=template, tag=tag, request_id=str(uuid.uuid4())
        )
        return Template.from_message(await self._transport.call_repeating("TagTemplate", request))

    async def delete(self, template: str) -> None:
        """`NAME:TAG` deletes that tag alone, an id that version, and `NAME` every version."""
        request = _messages.build(
            pb.DeleteTemplateRequest, template=template, request_id=str(uuid.uuid4())
        )
        await self._transport.call_repeating("DeleteTemplate", request)

    async def upload(self, path: Location) -> str:
        """Stores a file, or a folder as a tar archive, and returns the SHA-256 that names it."""
        return await self._upload(Path(path), Ignore())

    async def _upload(self, path: Path, ignore: Ignore) -> str:
        transport = self._transport

        async def pieces() -> AsyncIterator[bytes]:
            chunks = _archives.chunks(path, ignore)
            while (chunk := await transport.off_loop(lambda: next(chunks, None))) is not None:
                yield chunk

        async def requests() -> AsyncIterator[pb.CreateUploadRequest]:
            async for piece in pieces():
                yield pb.CreateUploadRequest(data=piece)
            yield pb.CreateUploadRequest(finish=True)

        digest = hashlib.sha256()
        async for piece in pieces():
            digest.update(piece)
        try:
            request = pb.GetUploadRequest(upload=digest.hexdigest())
            upload = await transport.call_repeating("GetUpload", request)
        except NotFoundError:
            upload = await transport.repeating(lambda: transport.call("CreateUpload", requests()))
        return str(upload.sha256)


class Templates:
    def __init__(self, inner: AsyncTemplates) -> None:
        self.builds = Builds(inner.builds)
        self._inner = inner

    build = blocking(AsyncTemplates.build)
    get = blocking(AsyncTemplates.get)
    list = blocking(AsyncTemplates.list)
    tag = blocking(AsyncTemplates.tag)
    delete = blocking(AsyncTemplates.delete)
    upload = blocking(AsyncTemplates.upload)


def _recipe(
    dockerfile: Location | None, context: Location | None, *, has_image: bool
) -> tuple[str, Path | None, Ignore]:
    """The Dockerfile's text, the folder to upload if it needs one, and what to leave out."""
    folder, path = None if context is None else Path(context), None
    if folder and not folder.is_dir():
        raise InvalidArgumentError(f"the context {folder} is not a folder; name one that is")
    if isinstance(dockerfile, str) and re.search(r"[\n\r]|^\s*(?i:from)\s|^$", dockerfile):
        text = dockerfile
    elif dockerfile is not None:
        text = _archives.read_text(path := Path(dockerfile))
        folder = folder or path.parent
    elif folder:
        paths = [folder / name for name in ("Dockerfile", "dockerfile", "Containerfile")]
        text = _archives.read_text(path := next(filter(Path.exists, paths), paths[0]))
    else:
        return "", None, Ignore()
    if not text and not has_image:
        raise InvalidArgumentError("the Dockerfile is empty; begin with `FROM base`, or an image")
    if not (folder and _copies(text)):
        return text, None, Ignore()
    lists = [*([Path(f"{path}.dockerignore")] if path else []), folder / ".dockerignore"]
    found = next(filter(Path.exists, lists), None)
    return text, folder, Ignore(_archives.read_text(found) if found else "")


def _copies(dockerfile: str) -> bool:
    """Whether an instruction is COPY or ADD. A line that continues another is not one."""
    escape = "`" if _BACKTICK_ESCAPES.search(dockerfile) else "\\"
    stripped = map(str.strip, re.split("[\r\n]", dockerfile.removeprefix("\ufeff")))
    lines = [line for line in stripped if line[:1] not in ("", "#")]
    return any(
        _COPY.match(line) and not before.endswith(escape)
        for before, line in itertools.pairwise(["", *lines])
    )


def _duration(name: str, seconds: float | None) -> dict[str, int] | None:
    if seconds is not None and not 0 < seconds < math.inf:
        raise InvalidArgumentError(f"{name} cannot be {seconds}; give more than 0 seconds")
    return None if seconds is None else {"seconds": math.ceil(seconds)}
