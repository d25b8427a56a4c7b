"""What is known about a command: its description, its output and its end."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal, NamedTuple, Self

from skerry.v1 import process_pb2 as pb


class Terminal(NamedTuple):
    columns: int = 80
    rows: int = 24


@dataclass(frozen=True)
class Output:
    """`offset` counts the bytes before this piece, on both streams together."""

    stream: Literal["stdout", "stderr"]
    data: bytes
    offset: int = field(default=0, compare=False)


@dataclass(frozen=True)
class Exit:
    """For a command that a signal ended, `exit_code` is 128 plus `signal`, as in a shell."""

    exit_code: int
    signal: int | None
    timed_out: bool


@dataclass(frozen=True)
class ProcessInfo:
    """`protos/skerry/v1/process.proto` describes each field."""

    id: str
    name: str
    pid: int
    argv: list[str]
    user: str
    cwd: str
    detached: bool
    terminal: Terminal | None
    stdin_open: bool
    retained_offset: int
    output_bytes: int
    start_time: datetime
    exit: Exit | None

    @classmethod
    def from_message(cls, message: pb.Process) -> Self:
        size = message.terminal
        return cls(
            id=message.id,
            name=message.name,
            pid=message.pid,
            argv=list(message.argv),
            user=message.user,
            cwd=message.cwd,
            detached=message.detached,
            terminal=Terminal(size.columns, size.rows) if message.HasField("terminal") else None,
            stdin_open=message.stdin_open,
            retained_offset=message.retained_offset,
            output_bytes=message.output_bytes,
            start_time=message.start_time.ToDatetime(UTC),
            exit=to_exit(message.exit) if message.HasField("exit") else None,
        )


@dataclass(frozen=True)
class Result(Exit):
    stdout_bytes: bytes
    stderr_bytes: bytes

    @property
    def stdout(self) -> str:
        """As UTF-8 text, with U+FFFD for whatever is not."""
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")


def to_exit(message: pb.ProcessEvent.Exit) -> Exit:
    return Exit(message.code, message.signal or None, message.timed_out)
