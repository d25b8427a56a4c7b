"""`skerry doctor`: checks the prerequisites, then proves the VMM by using it."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import dataclass

from skerry.cli.output import describe_vmm
from skerry.errors import SkerryError
from skerry_common import ids
from skerry_common import settings as settings_file
from skerry_common.installation import Installation
from skerry_common.settings import Settings
from skerry_dataplane.vmm.driver import Shape
from skerry_stack import postgres, prerequisites
from skerry_stack.install import install
from skerry_stack.progress import showing_steps
from skerry_stack.rig import open_rig
from skerry_store.database import connect


@dataclass
class Check:
    name: str
    ok: bool = False
    detail: str = ""


class _CheckFailedError(Exception):
    pass


class _Examination:
    def __init__(self) -> None:
        self.checks: list[Check] = []

    @contextmanager
    def check(self, name: str) -> Iterator[Check]:
        """A failure ends the examination, as each check builds on those before it."""
        check, started = Check(name), time.monotonic()
        self.checks.append(check)
        try:
            yield check
        except (SkerryError, OSError) as error:
            check.detail = str(error).removesuffix("; `sudo skerry doctor` on the node tests it")
            raise _CheckFailedError from None
        check.ok = True
        check.detail = check.detail or f"{time.monotonic() - started:.2f} s"


def examine() -> list[Check]:
    exam = _Examination()
    with suppress(_CheckFailedError), showing_steps() as steps:
        with exam.check("machine") as check:
            prerequisites.check_machine()
            prerequisites.check_code_is_readable()
            check.detail = "Linux on x86_64, as root"
        with exam.check("settings") as check:
            settings = settings_file.load()
            check.detail = f"the home is {settings.home}"
        if not settings.layout.joined.exists():
            with suppress(_CheckFailedError), exam.check("database") as check:
                check.detail = asyncio.run(_database(settings))
        with exam.check("vmm") as check:
            vmm, reason = prerequisites.choose_vmm(settings)
            prerequisites.check_node(vmm)
            check.detail = f"{describe_vmm(vmm)}, because {reason}"
        with exam.check("guest") as check:
            installation = install(settings, vmm, steps)
            check.detail = f"{installation.guest_image} and {installation.base_image}"
        steps.step("Booting, snapshotting and restoring a VM")
        asyncio.run(_prove(exam, settings, installation))
    return exam.checks


async def _database(settings: Settings) -> str:
    if not settings.database_url:
        return f"PostgreSQL from {postgres.programs(settings.layout)}"
    await (await connect(settings.database_url, patience_seconds=0)).close()
    return "database_url answers"


async def _prove(exam: _Examination, settings: Settings, installation: Installation) -> None:
    async with AsyncExitStack() as resources:
        with exam.check("pool"):
            rig = await resources.enter_async_context(
                open_rig(settings.layout.doctor.home, settings, installation)
            )
        token = ids.new("proof")
        with exam.check("boot"):
            booted = await rig.boot(Shape(vcpus=1, memory_mib=256))
            await rig.run(booted, f"echo {token} >/dev/shm/proof")
        with exam.check("snapshot"):
            snapshot = await rig.snapshot(booted)
        with exam.check("restore"):
            restored = await rig.restore(snapshot)
            output, _ = await rig.run(restored, "cat /dev/shm/proof; hostname")
            if output.split() != [token.encode(), restored.encode()]:
                raise SkerryError(f"the restored guest lost its memory or its name: {output!r}")
