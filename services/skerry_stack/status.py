"""What a supervisor says of itself, in a file that any account can read."""

import os
from dataclasses import asdict, dataclass, field
from pathlib import Path

from skerry_common import files, formats
from skerry_common.layout import Layout


@dataclass
class ServiceStatus:
    name: str
    state: str = "starting"
    pid: int = 0
    restarts: int = 0


@dataclass
class Status:
    # Empty on a machine that is only a node.
    url: str
    vmm: str
    services: list[ServiceStatus]
    http_url: str = ""
    e2b_url: str = ""
    e2b_domain: str = ""
    state: str = "starting"
    pid: int = field(default_factory=os.getpid)
    # With it, a pid that has been given to another process is not mistaken for the supervisor.
    start_ticks: str | None = field(default_factory=lambda: start_ticks(os.getpid()))

    def problem(self) -> str:
        if self.state != "running":
            return f"the stack is {self.state}"
        troubled = [service for service in self.services if service.state != "running"]
        return "".join(
            f"{service.name} is {service.state}; see logs/{service.name}.log in the home"
            for service in troubled[:1]
        )

    def write(self, layout: Layout) -> None:
        files.write_atomically(_path(layout), formats.STATUS.dumps(asdict(self)), mode=0o644)


def read(home: Path) -> Status | None:
    """Nothing, unless that home's supervisor is alive."""
    path = _path(Layout(home))
    try:
        fields = formats.STATUS.loads(path.read_bytes(), path)
    except FileNotFoundError:
        return None
    status = Status(**{**fields, "services": [ServiceStatus(**s) for s in fields["services"]]})
    return status if start_ticks(status.pid) == status.start_ticks else None


def start_ticks(pid: int) -> str | None:
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if fields[0] == "Z" else fields[19]


def _path(layout: Layout) -> Path:
    return layout.runtime / "status.json"
