"""Journeys through E2B's baseline SDK. This file is run as a program, with that SDK on its path."""

import asyncio
import sys
from importlib.metadata import version
from pathlib import Path

import e2b
import httpx
from e2b import AsyncSandbox, PtySize, Sandbox, SandboxQuery, Template, Volume

PATIENT = {"request_timeout": 300}


def raises(kind, work):
    try:
        work()
    except kind as error:
        return str(error)
    raise AssertionError(f"no {kind.__name__} was raised")


def sandboxes():
    odd = {"who asked": "a&b=c %20 é"}
    with Sandbox.create(metadata=odd, envs={"A": "1"}, secure=False, **PATIENT) as box:
        (listed,) = Sandbox.list(SandboxQuery(metadata=odd)).next_items()
        assert (listed.sandbox_id, listed.metadata) == (box.sandbox_id, odd)
        # This SDK decodes each piece of output by itself.
        halves = r"printf 'é\342\202'; sleep 0.3; printf '\254'; echo $A $USER"
        assert box.commands.run(halves).stdout == "é€1 user\n"
        raises(e2b.TimeoutException, lambda: box.commands.run("sleep 60", timeout=2))
        raises(e2b.AuthenticationException, lambda: box.commands.run("id", user="nobody-here"))

        names = ['/tmp/a "b"', "/tmp/c\\d"]
        box.files.write_files([{"path": name, "data": name} for name in names])
        assert [box.files.read(name) for name in names] == names
        watch = box.files.watch_dir("/tmp")
        box.files.write("/tmp/seen", "x")
        assert [each.type.value for each in watch.get_new_events()] == ["create", "chmod", "write"]
        watch.stop()
        assert httpx.post(box.upload_url("signed"), files={"file": b"by URL"}).is_success
        assert httpx.get(box.download_url("signed")).content == b"by URL"

        terminal = box.pty.create(PtySize(rows=30, cols=99))
        box.pty.send_stdin(terminal.pid, b"stty size; exit\n")
        shown = []
        terminal.wait(on_pty=shown.append)
        assert b"30 99" in b"".join(shown)

        server = box.commands.run("python -m http.server 8000", background=True, timeout=0)
        server.disconnect()
        box.commands.run("until curl -s localhost:8000; do sleep 0.2; done")
        box.pause(**PATIENT)
        assert not box.is_running()
        # After this, its calls carry a token and no id.
        again = Sandbox.connect(box.sandbox_id, **PATIENT)
        assert [each.pid for each in again.commands.list()] == [server.pid]
        assert httpx.get(f"https://{again.get_host(8000)}/signed").content == b"by URL"
        assert again.get_metrics()[-1].mem_used > 0
        asyncio.run(watching(box.sandbox_id))
    assert not Sandbox.kill(box.sandbox_id)
    raises(e2b.NotFoundException, box.get_info)


async def watching(id):
    box, events = await AsyncSandbox.connect(id), asyncio.Queue()
    watch = await box.files.watch_dir(".", events.put_nowait, recursive=True)
    await box.files.make_dir("made")
    assert (await events.get()).name == "made"
    await watch.stop()


def templates():
    Path("greeting").write_text("hello")
    template = Template(".").from_base_image().copy("greeting", "kept/")
    Template.build(template, "baseline", cpu_count=1, memory_mb=512)
    volume = Volume.create("baseline")
    with Sandbox.create("baseline", volume_mounts={"/data": volume}, **PATIENT) as box:
        box.commands.run("cp kept/greeting /data")
        assert volume.read_file("/greeting") == "hello"
    assert Volume.destroy(volume.volume_id)


def interpreter():
    from e2b_code_interpreter import Sandbox

    with Sandbox.create(**PATIENT) as box:
        box.run_code("x = 41")
        assert box.run_code("x + 1").text == "42"
        assert [each.language for each in box.list_code_contexts()] == ["python"]


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    print(version("e2b"))
