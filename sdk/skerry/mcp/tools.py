"""The tools. Each docstring and description is what the agent reads."""

import base64
import os
from typing import Annotated, Any

from pydantic import Field

from skerry.errors import InvalidArgumentError
from skerry.mcp import limits
from skerry.mcp.clipping import Clip, Encoding, spell
from skerry.mcp.session import Session

Json = dict[str, Any]
SandboxId = Annotated[str, Field(description="A fork's id. The default is the main sandbox.")]
CheckpointId = Annotated[str, Field(description="An id that `checkpoint` returned.")]
GuestPath = Annotated[str, Field(description="A relative path starts where a command does.")]


class Tools:
    def __init__(self, session: Session) -> None:
        self._session = session

    async def run_command(
        self,
        command: Annotated[str, Field(min_length=1, description="A line for bash.")],
        cwd: GuestPath = "",
        stdin: str = "",
        timeout_seconds: Annotated[
            float, Field(gt=0, le=limits.MAX_TIMEOUT_SECONDS)
        ] = limits.DEFAULT_TIMEOUT_SECONDS,
        sandbox: SandboxId = "",
    ) -> Json:
        """Run a shell command to its end. Each call has a new shell.

        The middle of a long output is left out. For a server, use `COMMAND >log 2>&1 &`.
        """
        stdout, stderr = Clip(limits.MAX_OUTPUT_BYTES), Clip(limits.MAX_OUTPUT_BYTES)
        result = await self._session.sandbox(sandbox).run(
            command,
            cwd=cwd,
            stdin=stdin,
            timeout=timeout_seconds,
            on_stdout=stdout.add,
            on_stderr=stderr.add,
        )
        ending = {"exit_code": result.exit_code, "timed_out": result.timed_out}
        return {"stdout": stdout.text, "stderr": stderr.text, **ending}

    async def read_file(
        self,
        path: GuestPath,
        offset: Annotated[int, Field(ge=0, description="In bytes.")] = 0,
        sandbox: SandboxId = "",
    ) -> Json:
        """Read a file, as text or else as base64. If there is more, `next_offset` continues it."""
        files, size = self._session.sandbox(sandbox).files, limits.MAX_READ_BYTES
        data = await files.read(path, offset=offset, length=size + 1)
        is_last = len(data) <= size
        content, encoding, length = spell(data[:size], is_last)
        next_offset = None if is_last else offset + length
        return {"content": content, "encoding": encoding, "next_offset": next_offset}

    async def write_file(
        self, path: GuestPath, content: str, encoding: Encoding = "utf-8", sandbox: SandboxId = ""
    ) -> Json:
        """Create or replace a file, and make any missing folders above it."""
        try:
            is_text = encoding == "utf-8"
            data = content.encode() if is_text else base64.b64decode(content, validate=True)
        except ValueError:
            raise InvalidArgumentError(f"content is not {encoding}") from None
        await self._session.sandbox(sandbox).files.write(path, data)
        return {"size_bytes": len(data)}

    async def list_files(self, path: GuestPath = ".", sandbox: SandboxId = "") -> Json:
        """List a folder. If `truncated` is set, see the rest with a command."""
        size = limits.MAX_LISTED_FILES
        found = await self._session.sandbox(sandbox).files.list(path, limit=size + 1)
        files = [
            {
                "name": os.fsencode(each.name)[:255].decode(errors="replace"),
                "type": each.type,
                "size_bytes": each.size_bytes,
            }
            for each in found[:size]
        ]
        return {"files": files, "truncated": len(found) > size}

    async def checkpoint(self, sandbox: SandboxId = "") -> Json:
        """Save a sandbox's files and running processes, to roll back to or to fork from."""
        return {"checkpoint": (await self._session.take_checkpoint(sandbox)).id}

    async def rollback(
        self,
        checkpoint: CheckpointId,
        rewind_volumes: Annotated[
            bool,
            Field(
                description="Needed if the sandbox writes a volume, which outlasts this session. "
                "What was saved there since the checkpoint is lost too."
            ),
        ] = False,
    ) -> Json:
        """Return a sandbox to one of its checkpoints. All that it did since then is lost."""
        saved = self._session.checkpoint(checkpoint)
        await self._session.sandbox(saved.sandbox).rollback(saved, rewind_volumes=rewind_volumes)
        return {"sandbox": saved.sandbox}

    async def fork(
        self,
        count: Annotated[int, Field(ge=1)] = 1,
        checkpoint: CheckpointId = "",
        sandbox: SandboxId = "",
    ) -> Json:
        """Make running copies of a sandbox, as it is now or as it was at a checkpoint."""
        copies = await self._session.fork(sandbox, count, checkpoint)
        return {"sandboxes": [copy.id for copy in copies]}

    async def reboot(self, sandbox: SandboxId = "") -> Json:
        """Boot a sandbox that has hung or failed. Its files stay, and its processes are lost."""
        return {"state": (await self._session.sandbox(sandbox).reboot()).state}

    async def status(self) -> Json:
        """List this session's sandboxes and checkpoints, and what the sandboxes may reach."""
        main = await self._session.main.refresh()
        checkpoints = self._session.checkpoints.values()
        return {
            "main": main.id,
            "forks": [id for id in self._session.sandboxes if id != main.id],
            "checkpoints": [{"id": each.id, "sandbox": each.sandbox} for each in checkpoints],
            "allow": main.allow,
            "deny": main.deny,
        }

    async def delete_sandbox(self, sandbox: Annotated[str, Field(description="Its id.")]) -> Json:
        """Delete a fork, and its checkpoints."""
        await self._session.delete_sandbox(sandbox)
        return {"deleted": sandbox}

    async def delete_checkpoint(self, checkpoint: CheckpointId) -> Json:
        """Delete a checkpoint. Forks that were made from it are not harmed."""
        await self._session.delete_checkpoint(checkpoint)
        return {"deleted": checkpoint}
