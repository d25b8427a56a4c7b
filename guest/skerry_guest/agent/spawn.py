"""Turns a command into a child process, or into a refusal that names what is wrong."""

import errno
import os
import subprocess
from contextlib import ExitStack
from dataclasses import dataclass, field

from skerry_guest.agent import accounts
from skerry_guest.protocol import Refusal

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@dataclass(frozen=True)
class Command:
    argv: list[str] = field(default_factory=list)
    shell: str = ""
    env: dict[str, str] = field(default_factory=dict)
    cwd: str = ""
    user: str = ""
    timeout_seconds: float = 0


@dataclass(frozen=True)
class Child:
    """A started process and the agent's non-blocking ends of its three pipes."""

    handle: subprocess.Popen[bytes]
    stdin: int
    stdout: int
    stderr: int


def spawn(command: Command, sandbox_env: dict[str, str]) -> Child:
    account = accounts.find(command.user or "root")
    argv = command.argv or [_shell(), "-c", command.shell]
    home = account.home if os.access(account.home, os.X_OK) else "/"
    cwd = command.cwd if command.cwd.startswith("/") else f"{home}/{command.cwd}"
    env = {
        "PATH": _PATH,
        "LANG": "C.UTF-8",
        "HOME": account.home,
        "USER": account.name,
        "LOGNAME": account.name,
        "SHELL": account.shell,
        **sandbox_env,
        **command.env,
    }
    # Naming any identity makes subprocess use fork where it could use vfork.
    is_root = account.uid == account.gid == 0
    with ExitStack() as theirs, ExitStack() as ours:
        pipes = []
        for child_reads in (True, False, False):
            read_end, write_end = os.pipe()
            child_end, agent_end = (read_end, write_end) if child_reads else (write_end, read_end)
            theirs.callback(os.close, child_end)
            ours.callback(os.close, agent_end)
            os.set_blocking(agent_end, False)
            if not is_root:
                # Opening /dev/stdout checks the pipe's owner.
                os.fchown(child_end, account.uid, account.gid)
            pipes.append((child_end, agent_end))
        try:
            handle = subprocess.Popen(
                argv,
                stdin=pipes[0][0],
                stdout=pipes[1][0],
                stderr=pipes[2][0],
                cwd=cwd,
                env=env,
                start_new_session=True,
                user=None if is_root else account.uid,
                group=None if is_root else account.gid,
                extra_groups=None if is_root else account.groups,
            )
        except OSError as error:
            raise _explain(error, argv[0], cwd) from None
        ours.pop_all()
    return Child(handle, *(agent_end for _, agent_end in pipes))


def _shell() -> str:
    return "/bin/bash" if os.access("/bin/bash", os.X_OK) else "/bin/sh"


def _explain(error: OSError, program: str, cwd: str) -> Exception:
    if error.filename == cwd and not os.access(f"{cwd}/.", os.F_OK):
        return Refusal(
            "WORKING_FOLDER_NOT_FOUND",
            f"working folder {cwd!r} is not a folder in the sandbox; create it or name another",
        )
    if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
        remedy = "run it as a shell line" if " " in program else "install it or give its full path"
        return Refusal(
            "PROGRAM_NOT_FOUND", f"program {program!r} was not found in the sandbox; {remedy}"
        )
    if error.errno in (errno.EACCES, errno.ENOEXEC, errno.ELOOP):
        return Refusal(
            "PROGRAM_NOT_EXECUTABLE",
            f"program {program!r} cannot be run ({error.strerror}); check its mode and its #! line",
        )
    return error
