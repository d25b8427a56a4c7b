"""`skerry up --detach`: the supervisor in a session of its own.

It reads its plan on standard input, and answers with one line on standard output: `ready`, or why
it is not.
"""

import asyncio
import json
import os
import subprocess
import sys
from dataclasses import asdict

from skerry.errors import SkerryError
from skerry_common import files
from skerry_common.installation import Installation
from skerry_common.settings import Settings
from skerry_stack.supervisor import Plan, Supervisor

_READY = "ready"


def start(settings: Settings, plan: Plan) -> None:
    files.make_folder(settings.layout.logs, 0o700)
    log_path = settings.layout.logs / "supervisor.log"
    with log_path.open("ab") as log:
        supervisor = subprocess.Popen(
            [sys.executable, "-P", "-m", __spec__.name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            cwd="/",
            # Relative paths in variables would mean something else from there.
            env={k: v for k, v in os.environ.items() if not k.upper().startswith("SKERRY_")},
            start_new_session=True,
            text=True,
        )
    assert supervisor.stdin is not None
    assert supervisor.stdout is not None
    try:
        with supervisor.stdin:
            json.dump([settings.model_dump(mode="json"), asdict(plan)], supervisor.stdin)
        answer = supervisor.stdout.readline().strip()
    except BaseException:
        supervisor.terminate()
        supervisor.wait()
        raise
    if answer != _READY:
        supervisor.wait()
        raise SkerryError(answer or f"the stack stopped before it was ready; see {log_path}")


def _answer(line: str) -> None:
    try:
        os.write(1, f"{line}\n".encode())
    except BrokenPipeError:
        print(line, file=sys.stderr)
    os.dup2(2, 1)


def main() -> None:
    values, parts = json.load(sys.stdin)
    installation = parts["installation"]
    plan = Plan(installation and Installation(**installation), parts["is_joined"])
    try:
        asyncio.run(Supervisor(Settings(**values), plan).run(lambda: _answer(_READY)))
    except (SkerryError, OSError) as error:
        _answer(str(error))
        sys.exit(1)


if __name__ == "__main__":
    main()
