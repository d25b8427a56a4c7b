"""Turns a command into a child process, or into a refusal that names what is wrong."""

import errno
import os
import subprocess
from contextlib import ExitStack
from dataclasses import dataclass, field

from skerry_guest import wiring
from skerry_guest.agent import accounts
from skerry_guest.agent.terminal import Terminal, take_control
from skerry_guest.protocol import Refusal

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_SHELLS = ("/bin/bash", "/bin/sh")


@dataclass(frozen=True)
class Command:
    argv: list[str] = field(default_factory=list)
    shell: str = ""
    env: dict[str, str] = field(default_factory=dict)
    cwd: str = ""
    user: str = ""
    timeout_seconds: float = 0
    name: str = ""
    detached: bool = False
    unlisted: bool = False
    login_shell: bool = False
    # Columns and rows.
    terminal: list[int] | None = None


@dataclass(frozen=True)
class Child:
    """A started process, and the agent's non-blocking ends of its input and its outputs."""

    handle: subprocess.Popen[bytes]
    stdin: int
    outputs: dict[int, str]
    terminal: Terminal | None
    argv: list[str]
    user: str
    cwd: str


def spawn(command: Command, sandbox_env: dict[str, str]) -> Child:
    account = accounts.find(command.user or "root")
    if command.login_shell:
        program, name = _own_shell(account)
        argv = [f"-{name.rpartition('/')[2]}"]
    elif command.argv:
        program, argv = command.argv[0], command.argv
    else:
        program, name = _shell()
        argv = [name, "-c", command.shell]
    home = account.home if os.access(account.home, os.X_OK) else "/"
    cwd = accounts.from_home(home, command.cwd)
    cwd = cwd if cwd.startswith("/") else f"{home}/{cwd}"
    env = {
        "PATH": _PATH,
        "LANG": "C.UTF-8",
        "HOME": account.home,
        "USER": account.name,
        "LOGNAME": account.name,
        "SHELL": account.shell,
        **({"TERM": "xterm-256color"} if command.terminal else {}),
        **sandbox_env,
        **command.env,
    }
    # Naming any identity makes subprocess use fork where it could use vfork.
    is_root = account.uid == account.gid == 0
    with ExitStack() as theirs, ExitStack() as ours:
        terminal = None
        if command.terminal:
            terminal = Terminal(*command.terminal)
            ours.callback(terminal.close)
        child_ends, agent_ends = [], []
        for child_reads in (True, False) if terminal else (True, False, False):
            if terminal:
                child_end, agent_end = terminal.inner, os.dup(terminal.outer)
            else:
                child_end, agent_end = os.pipe()[:: 1 if child_reads else -1]
                theirs.callback(os.close, child_end)
            ours.callback(os.close, agent_end)
            os.set_blocking(agent_end, False)
            if not is_root:
                # Opening /dev/stdout checks the pipe's owner.
                os.fchown(child_end, account.uid, -1 if terminal else account.gid)
            child_ends.append(child_end)
            agent_ends.append(agent_end)
        try:
            handle = subprocess.Popen(
                argv,
                executable=program,
                stdin=child_ends[0],
                stdout=child_ends[1],
                stderr=child_ends[-1],
                cwd=cwd,
                env=env,
                start_new_session=True,
                preexec_fn=take_control if terminal else None,
                user=None if is_root else account.uid,
                group=None if is_root else account.gid,
                extra_groups=None if is_root else account.groups,
            )
        except OSError as error:
            raise _explain(error, program, cwd) from None
        ours.pop_all()
    outputs = dict(zip(agent_ends[1:], ("stdout", "stderr"), strict=False))
    return Child(handle, agent_ends[0], outputs, terminal, argv, account.name, cwd)


def _shell() -> tuple[str, str]:
    """A program and the name to call it by. An image may have no shell, and busybox can be one."""
    for path in _SHELLS:
        if os.access(path, os.X_OK):
            return path, path
    return wiring.BUSYBOX, "sh"


def _own_shell(account: accounts.Account) -> tuple[str, str]:
    """Images often give their user a shell that only turns logins away."""
    works = os.access(account.shell, os.X_OK) and not account.shell.endswith(("nologin", "false"))
    return (account.shell, account.shell) if works else _shell()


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
