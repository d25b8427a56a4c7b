"""pause, suspend, resume, reboot, rollback, fork and timers."""

from dataclasses import asdict
from typing import Annotated

import typer

from skerry import Client, SandboxInfo
from skerry.cli import options
from skerry.cli.creating import Timing
from skerry.cli.output import print_json
from skerry.errors import InvalidArgumentError

app = typer.Typer()


@app.command()
def pause(sandbox: options.SandboxName, as_json: options.Json = False) -> None:
    """Stop a sandbox's CPUs. Its memory stays on its node."""
    _show(Client().get(sandbox).pause(), as_json)


@app.command()
def suspend(sandbox: options.SandboxName, as_json: options.Json = False) -> None:
    """Save a sandbox to the object store, processes and all, and release its VM."""
    _show(Client().get(sandbox).suspend(), as_json)


@app.command()
def resume(sandbox: options.SandboxName, as_json: options.Json = False) -> None:
    """Let a paused or suspended sandbox run on."""
    _show(Client().get(sandbox).resume(), as_json)


@app.command()
def reboot(
    sandbox: options.SandboxName,
    vcpus: Annotated[int | None, typer.Option("--vcpus", "--cpus", help="A new number.")] = None,
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="A new size.")] = None,
    disk: Annotated[str | None, typer.Option(metavar="SIZE", help="A larger size.")] = None,
    as_json: options.Json = False,
) -> None:
    """Boot a sandbox from its disk, also one that has failed. Its processes are lost."""
    vcpus, memory_mib = options.check_vcpus(vcpus), options.parse_size("--memory", memory)
    disk_mib = options.parse_size("--disk", disk)
    _show(
        Client().get(sandbox).reboot(vcpus=vcpus, memory_mib=memory_mib, disk_mib=disk_mib), as_json
    )


@app.command()
def rollback(
    sandbox: options.SandboxName,
    checkpoint: Annotated[str, typer.Argument(help="The id or name of one of its checkpoints.")],
    cold: options.Cold = False,
    rewind: Annotated[
        bool, typer.Option("--rewind-volumes", help="Take the volumes that it writes back too.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Return a sandbox to a checkpoint. Its other checkpoints, policy and secrets stay."""
    _show(
        Client().get(sandbox).rollback(checkpoint, cold_boot=cold, rewind_volumes=rewind), as_json
    )


@app.command()
def fork(
    sandbox: options.SandboxName,
    count: Annotated[int, typer.Option("--count", "-n", help="How many copies.")] = 1,
    checkpoint: Annotated[
        str | None, typer.Option("--from", metavar="CHECKPOINT", help="Copy it as it was then.")
    ] = None,
    pass_secrets: Annotated[
        bool, typer.Option("--pass-secrets", help="Give the copies its own secrets too.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Make running copies of a sandbox, and print their ids."""
    children = Client().get(sandbox).fork(count, checkpoint=checkpoint, pass_secrets=pass_secrets)
    if as_json:
        print_json([asdict(child.info) for child in children])
    else:
        print(*(child.id for child in children), sep="\n")


@app.command()
@options.taking(Timing)
def timers(timing: Timing, sandbox: options.SandboxName, as_json: options.Json = False) -> None:
    """Change a sandbox's idle policy or its schedule. What is not given stays as it is."""
    found = Client().get(sandbox)
    idle, schedule = timing.idle(found.info.idle), timing.schedule(found.info.schedule)
    if timing == Timing():
        raise InvalidArgumentError("there is nothing to change; `skerry get` shows the timers")
    found.set_idle(idle)
    _show(found.set_schedule(schedule), as_json)


def _show(info: SandboxInfo, as_json: bool) -> None:
    if as_json:
        print_json(asdict(info))
