"""microsandbox's side of `microsandbox_rival`, which runs it on the machine where KVM works.

It connects to the benchmark, and answers each line with the seconds that one sandbox took.
"""

import asyncio
import sys
import time

from microsandbox import ExecEventType, Image, Sandbox  # type: ignore[import-not-found]


async def first_output(root: str, vcpus: int, memory_mib: int) -> float:
    started = time.perf_counter()
    async with await Sandbox.create(
        "bench", image=Image.bind(root), cpus=vcpus, memory=memory_mib
    ) as sandbox:
        events = await sandbox.exec_stream("echo", ["ready"])
        output = (e.data async for e in events if e.event_type == ExecEventType.STDOUT)
        assert await anext(output) == b"ready\n"
        return time.perf_counter() - started


async def serve(host: str, port: str, root: str, vcpus: str, memory_mib: str) -> None:
    reader, writer = await asyncio.open_connection(host, port)
    while await reader.readline():
        writer.write(b"%f\n" % await first_output(root, int(vcpus), int(memory_mib)))
    writer.close()


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))
