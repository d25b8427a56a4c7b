"""Carries out a Dockerfile, one instruction after another."""

import asyncio
import posixpath
from dataclasses import replace

from skerry.errors import InvalidArgumentError, NotFoundError, quoted
from skerry.limits import MAX_COMMAND_BYTES, MAX_DISK_MIB, MAX_PATH_LENGTH, MAX_USER_LENGTH
from skerry_common.validation import check_env, check_range, check_strings, check_text
from skerry_services.api.builds import context, copying, images, sources, starting, uploading, words
from skerry_services.api.builds.context import Listing
from skerry_services.api.builds.dockerfile import NOTES, Instruction, check_mode
from skerry_services.api.builds.limits import DEFAULT_READY_SECONDS
from skerry_services.api.builds.order import Order
from skerry_services.api.builds.uploading import Reader
from skerry_services.api.builds.workshop import BUSYBOX, Workshop
from skerry_store.templates import Config, Draft, Template, as_line

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# As a WORKDIR: the home of whoever runs each command.
_HOME = "~"
_PLATFORM = {
    f"{side}{name}": value
    for side in ("TARGET", "BUILD")
    for name, value in (("PLATFORM", "linux/amd64"), ("OS", "linux"), ("ARCH", "amd64"))
}
_RUN_SCRIPT = """
file=$(mktemp -p /dev/shm) && trap 'rm "$file"' EXIT
printf %s "$1" >"$file" && chmod 700 "$file" && "$file"
"""


class Stage:
    def __init__(self, workshop: Workshop, order: Order) -> None:
        # What is being done, for the message if that fails.
        self.doing = ""
        self.line = 0
        self._workshop = workshop
        self._request = order.request
        self._file = order.dockerfile
        self._config = Config()
        self._global_args = dict(_PLATFORM)
        self._args: dict[str, str] = {}
        self._arguments: list[str] = []
        # By the upload.
        self._contexts: dict[str, tuple[Reader, Listing]] = {}

    async def build(self) -> Draft:
        workshop, file = self._workshop, self._file
        for instruction in file.preamble:
            self._turn_to(instruction)
            self._declare(instruction, self._global_args, self._global_args)
        await self._from()
        for number, instruction in enumerate(file.steps, start=2):
            self._turn_to(instruction)
            workshop.log.title(f"[{number}/{len(file.steps) + 1}] {instruction.title}")
            if instruction.keyword not in NOTES:
                await getattr(self, f"_{instruction.keyword.lower()}")(instruction)
        self.doing, self.line = "the last snapshot", 0
        if not await workshop.has_its_shape():
            workshop.log.title("Saving it in its own sizes")
            await workshop.step([workshop.spec.vcpus, workshop.spec.memory_mib], _nothing)
        unstarted = workshop.snapshot_id or ""
        await self._start()
        owner, name = workshop.owner.project_id, self._request.name
        return Draft(owner, name, workshop.snapshot_id or "", unstarted, self._config)

    def _turn_to(self, instruction: Instruction) -> None:
        self.doing = f"line {instruction.line}, {quoted(instruction.title)}"
        self.line = instruction.line
        if 0 < self._request.no_cache_from_line <= self.line:
            self._workshop.uses_cache = False

    async def _from(self) -> None:
        workshop, request, written = self._workshop, self._request, self._file.source
        if request.image or request.image_upload or not written:
            name = request.image
            title = self.doing = f"FROM {'an uploaded image' if request.image_upload else name}"
        else:
            self._turn_to(written)
            name = self._expand(written.words[0], self._global_args)
            title = f"FROM {name}"
            platform = self._expand(written.flags.get("platform", ""), self._global_args)
            if platform and not platform.startswith(("linux/amd64", "linux/x86_64", "amd64")):
                raise InvalidArgumentError(f"sandboxes are linux/amd64, not {quoted(platform)}")
        workshop.log.title(f"[1/{len(self._file.steps) + 1}] {title}")
        if request.image_upload:
            self._config = await images.load(workshop, await self._open(request.image_upload), name)
        elif not request.image and sources.is_base(name):
            self._config = Config(source="base")
        elif name == "scratch":
            self._config = Config(source=name)
            await images.empty(workshop)
        elif not request.image and (parent := await self._template_named(name)):
            self._config = replace(parent.config, source=f"{parent.name} ({parent.id})")
            sizes = ("vcpus", "memory_mib", "disk_mib")
            chosen = {size: getattr(request, size) or getattr(parent, size) for size in sizes}
            check_range("disk_mib", chosen["disk_mib"], parent.disk_mib, MAX_DISK_MIB)
            workshop.spec = replace(workshop.spec, **chosen)
            workshop.snapshot_id = parent.unstarted_snapshot_id
        else:
            reference = images.qualified(name)
            self._config = await images.pull(workshop, reference, request.registry_login)

    async def _template_named(self, reference: str) -> Template | None:
        """What this build is about to replace does not count: `python` may be built FROM python."""
        parts, (name, tag) = self._workshop.parts, sources.split(reference)
        if name == self._request.name and (tag or sources.LATEST) in self._request.tags:
            return None
        try:
            return await sources.find_or_build(parts, reference)
        except NotFoundError as error:
            if error.reason != "TEMPLATE_NOT_FOUND":
                raise
            return None

    async def _arg(self, instruction: Instruction) -> None:
        self._declare(instruction, self._args, self._variables)

    async def _env(self, instruction: Instruction) -> None:
        pairs = [word.partition("=")[::2] for word in instruction.words]
        before = self._variables
        for name, value in pairs:
            self._config.env[self._expand(name, before)] = self._expand(value, before)
        check_env(self._config.env)

    async def _user(self, instruction: Instruction) -> None:
        self._config.user = self._expand(instruction.words[0])
        check_text("the user", self._config.user, MAX_USER_LENGTH)

    async def _workdir(self, instruction: Instruction) -> None:
        if (written := self._expand(instruction.words[0])) == _HOME:
            self._config.cwd = _HOME
            return
        path = self._config.cwd = self._path(written)
        user = self._config.user
        await self._workshop.step(
            ["WORKDIR", path, user], lambda: copying.make_folder(self._workshop, path, user)
        )

    async def _shell(self, instruction: Instruction) -> None:
        self._config.shell = self._argv(instruction)

    async def _cmd(self, instruction: Instruction) -> None:
        self._arguments = self._argv(instruction)
        self._join_start()

    async def _entrypoint(self, instruction: Instruction) -> None:
        self._config.entrypoint = images.unless_blank(self._argv(instruction))
        self._join_start()

    def _join_start(self) -> None:
        self._config.start = images.unless_blank([*self._config.entrypoint, *self._arguments]) or ""

    async def _healthcheck(self, instruction: Instruction) -> None:
        self._config.ready = self._argv(instruction) if instruction.words else ""

    async def _run(self, instruction: Instruction) -> None:
        argv, config = self._argv(instruction), self._config
        env, user, cwd = self._args | config.env, config.user, config.cwd
        folders = [
            (self._path(self._expand(mount.target)), self._expand(mount.owner) or user)
            for mount in instruction.mounts
        ]

        async def work() -> None:
            for path, owner in folders:
                await copying.make_folder(self._workshop, path, owner)
            await self._workshop.run(argv, env=env, user=user, cwd=cwd)

        await self._workshop.step(["RUN", argv, env, user, cwd, *folders], work)

    async def _copy(self, instruction: Instruction) -> None:
        *written, last = instruction.words
        is_add, has_quotes = instruction.keyword == "ADD", not instruction.is_json
        found: list[copying.Source] = []
        reader = None
        for word in written:
            if heredoc := instruction.heredocs.get(word):
                text = self._expand(heredoc.text, None, False) if heredoc.expands else heredoc.text
                found.append(copying.from_text(heredoc.name, text))
            elif not copying.is_url(source := self._expand(word, None, has_quotes)):
                reader, listing = await self._context(instruction.flags.get("from"))
                found += await asyncio.to_thread(copying.from_context, listing, source)
            elif is_add:
                found.append(copying.from_url(source))
            else:
                raise InvalidArgumentError("COPY cannot download; use ADD")
            copying.check_count(sum(len(each.entries) or 1 for each in found))
        flags = {name: self._expand(value) for name, value in instruction.flags.items()}
        destination = self._expand(last, None, has_quotes)
        copy = copying.Copy(
            sources=found,
            destination=self._path(destination),
            is_into_folder=posixpath.basename(destination) in ("", ".", ".."),
            owner=flags.get("chown", ""),
            mode=check_mode(flags["chmod"]) if "chmod" in flags else None,
            unpacks=is_add,
            checksum=flags.get("checksum", "").lower(),
        )
        await self._workshop.step(
            ["COPY", await asyncio.to_thread(copy.digest)],
            lambda: copying.carry_out(self._workshop, copy, reader),
        )

    _add = _copy

    async def _start(self) -> None:
        workshop, request, config = self._workshop, self._request, self._config
        if request.HasField("start"):
            # With the command turned off, a check that was written for it would never pass.
            config.start, config.ready = request.start, config.ready if request.start else ""
        if request.HasField("ready"):
            config.ready = request.ready
        config.ready_seconds = (
            request.ready_timeout.seconds or config.ready_seconds or DEFAULT_READY_SECONDS
        )

        async def work() -> None:
            env = await workshop.leaving_placeholders(config.env)
            await starting.start(await workshop.sandbox(), config, env, workshop.log.write)

        if config.start or config.ready:
            self.doing = f"the start, {quoted(as_line(config.start or config.ready))}"
            workshop.log.title(f"Starting {as_line(config.start)[:200]}".strip())
            await workshop.step(
                [config.start, config.ready, config.env, config.user, config.cwd], work
            )

    @property
    def _variables(self) -> dict[str, str]:
        return {"PATH": _PATH} | self._args | self._config.env

    def _expand(
        self, text: str, variables: dict[str, str] | None = None, has_quotes: bool = True
    ) -> str:
        variables = variables or self._variables
        return words.expand(text, variables, self._file.escape, has_quotes=has_quotes)

    def _declare(
        self, instruction: Instruction, args: dict[str, str], variables: dict[str, str]
    ) -> None:
        for word in instruction.words:
            name, has_default, default = word.partition("=")
            if name in self._request.args:
                args[name] = self._request.args[name]
            elif has_default:
                args[name] = self._expand(default, variables)
            elif name in self._global_args:
                args[name] = self._global_args[name]
        check_env(args)

    def _path(self, path: str) -> str:
        if self._config.cwd == _HOME and not path.startswith("/"):
            raise InvalidArgumentError(f"after WORKDIR ~, give {quoted(path)} as an absolute path")
        path = context.absolute(posixpath.join(self._config.cwd or "/", path))
        check_text("the path", path, MAX_PATH_LENGTH)
        return path

    def _argv(self, instruction: Instruction) -> list[str]:
        heredocs = instruction.heredocs
        if instruction.is_json:
            argv = instruction.words
        elif script := heredocs.get(instruction.rest):
            has_interpreter = script.text.startswith("#!")
            runner = [BUSYBOX, "sh", "-c", _RUN_SCRIPT, "sh"]
            argv = [*(runner if has_interpreter else self._config.shell), script.text]
        else:
            bodies = "".join(f"\n{each.text}{each.name}" for each in heredocs.values())
            argv = [*self._config.shell, instruction.rest + bodies]
        check_strings("the command", argv, MAX_COMMAND_BYTES)
        return argv

    async def _open(self, sha256: str) -> Reader:
        database, project_id = self._workshop.parts.database, self._workshop.owner.project_id
        return Reader(database, await uploading.find(database, project_id, sha256))

    async def _context(self, name: str | None) -> tuple[Reader, Listing]:
        request, database = self._request, self._workshop.parts.database
        if not (upload := request.named_contexts[name] if name else request.context_upload):
            raise InvalidArgumentError("the build has no context to copy from; give it one")
        if upload not in self._contexts:
            reader = await self._open(upload)
            # Each holds a chunk and a listing, so only the last is kept.
            self._contexts = {upload: (reader, await context.listing_of(database, reader))}
        return self._contexts[upload]


async def _nothing() -> None:
    pass
