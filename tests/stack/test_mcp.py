"""`skerry mcp`, driven by the official client."""

import asyncio
import base64
import json
import signal
from contextlib import asynccontextmanager

import mcp
import pytest

from skerry.errors import NotFoundError
from tests.support.stack import SKERRY
from tests.support.waiting import eventually


class Agent:
    def __init__(self, client):
        self.client = client

    async def use(self, tool, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert not result.is_error, result.content
        return result.structured_content

    async def refusal(self, tool, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert result.is_error, result.content
        return result.content[0].text

    async def run(self, command, **arguments):
        return (await self.use("run_command", command=command, **arguments))["stdout"]


@asynccontextmanager
async def connected(stack, *options):
    server = mcp.StdioServerParameters(
        command=str(SKERRY), args=["mcp", *options], env=stack.json("env")
    )
    async with mcp.Client(server) as client:
        yield Agent(client)


def left_behind(stack, sandbox_ids):
    sandboxes = [each.id for each in stack.client.list()]
    checkpoints = [each.sandbox for each in stack.client.checkpoints.list()]
    return {*sandboxes, *checkpoints} & set(sandbox_ids)


async def test_an_agent_works_rolls_back_and_forks_and_leaves_nothing(stack):
    async with connected(stack, "--env", "GIVEN=yes") as agent:
        await agent.use("write_file", path="/work/a.json", content='{"é": null}')
        assert await agent.run("cat a.json; echo $GIVEN", cwd="/work") == '{"é": null}yes\n'
        await agent.run("sleep 600 >/dev/null 2>&1 & echo $! > /work/pid")
        saved = (await agent.use("checkpoint"))["checkpoint"]
        await agent.run("kill $(cat /work/pid); rm -r /work")
        assert "/work/a.json" in await agent.refusal("read_file", path="/work/a.json")
        await agent.use("rollback", checkpoint=saved)
        assert await agent.run("cat /proc/$(cat /work/pid)/comm") == "sleep\n"

        (copy,) = (await agent.use("fork", checkpoint=saved))["sandboxes"]
        binary = {"content": base64.b64encode(b"\xff\0").decode(), "encoding": "base64"}
        await agent.use("write_file", path="/work/a.json", sandbox=copy, **binary)
        read = await agent.use("read_file", path="/work/a.json", sandbox=copy)
        assert read == binary | {"next_offset": None}
        assert (await agent.use("read_file", path="/work/a.json"))["content"] == '{"é": null}'
        listed = (await agent.use("list_files", path="/work", sandbox=copy))["files"]
        assert listed[0] == {"name": "a.json", "type": "file", "size_bytes": 2}
        status = await agent.use("status")
        assert status["checkpoints"] == [{"id": saved, "sandbox": status["main"]}]
        assert len(left_behind(stack, [status["main"], *status["forks"]])) == 2
    eventually(lambda: not left_behind(stack, [status["main"], copy]))


async def test_an_agent_stays_within_its_policy_its_session_and_its_limits(stack, sandbox):
    theirs = sandbox.checkpoint(disk_only=True)
    options = ("--allow", "allowed.test", "--max-sandboxes", "2", "--max-checkpoints", "0")
    async with connected(stack, *options) as agent:
        tools = (await agent.client.list_tools()).tools
        assert {name for tool in tools for name in tool.input_schema["properties"]} == {
            *("command", "cwd", "stdin", "timeout_seconds", "path", "offset", "content"),
            *("encoding", "count", "sandbox", "checkpoint", "rewind_volumes"),
        }
        assert "no argument 'allow'" in await agent.refusal("fork", allow=["*"])
        for tool, arguments in (
            ("run_command", {"command": "true", "sandbox": sandbox.id}),
            ("read_file", {"path": "/etc/hostname", "sandbox": sandbox.id}),
            ("fork", {"sandbox": sandbox.id}),
            ("fork", {"checkpoint": theirs.id}),
            ("rollback", {"checkpoint": theirs.id}),
            ("delete_sandbox", {"sandbox": sandbox.id}),
            ("delete_checkpoint", {"checkpoint": theirs.id}),
        ):
            assert "this session has no" in await agent.refusal(tool, **arguments)
        assert "may have 0 checkpoints" in await agent.refusal("checkpoint")
        forks = await asyncio.gather(*(agent.client.call_tool("fork", {}) for _ in range(3)))
        assert sorted(each.is_error for each in forks) == [False, True, True]

        (copy,) = (await agent.use("status"))["forks"]
        fetch = (
            "curl -s -o /dev/null -w '%{http_code} ' http://allowed.test -o /dev/null other.test"
        )
        assert await agent.run(fetch, sandbox=copy) == "200 403 "
        await agent.use("delete_sandbox", sandbox=copy)
        with pytest.raises(NotFoundError):
            stack.client.get(copy)

        flood = await agent.run("yes €€€ | head -n 100000 | tee /tmp/big; echo last")
        assert len(flood.encode()) < 16_500
        assert "bytes left out" in flood
        assert flood.endswith("€€€\nlast\n")
        part = await agent.use("read_file", path="/tmp/big", offset=3)
        assert (part["encoding"], part["next_offset"]) == ("utf-8", 65_539)
        slow = await agent.use("run_command", command="sleep 600", timeout_seconds=0.1)
        assert slow["timed_out"]

        call = asyncio.create_task(agent.run("echo $$ > /tmp/pid; exec sleep 600"))
        await agent.run("until [ -s /tmp/pid ]; do sleep 0.05; done")
        call.cancel()
        assert await agent.run("while kill -0 $(cat /tmp/pid); do sleep 0.05; done; echo gone")
    stack.client.checkpoints.delete(theirs)


def test_a_signal_ends_the_session_though_its_input_is_open(stack):
    with stack.spawn("mcp", "--name", "signalled") as server:
        try:
            server.stdin.write(b'{"jsonrpc": "2.0", "id": 1, "method": "ping"}\n')
            server.stdin.flush()
            assert json.loads(server.stdout.readline())["id"] == 1
            made = stack.client.get("signalled")
            assert made.info.idle.delete_after == 24 * 3600
            server.terminate()
            assert server.wait(90) == 128 + signal.SIGTERM
        finally:
            server.kill()
    assert not left_behind(stack, [made.id])


def test_a_wrong_option_fails_before_the_server_answers(stack):
    assert "absent" in stack.complaint("mcp", "--secret", "absent")
