"""Skerry's Python client.

    with Client().create() as sandbox:
        print(sandbox.run("python3 -c 'print(6 * 7)'").stdout)

`AsyncClient` has the same methods. The logic is written once, as coroutines, in one module for
each noun. The blocking class is derived from that in the same module, or for `Client` and `Sandbox`
in `blocking`.
"""

from skerry.audit import AuditRecord
from skerry.blocking import Client, Sandbox
from skerry.builds import Build
from skerry.checkpoints import Checkpoint
from skerry.client import AsyncClient
from skerry.cluster import JoinToken
from skerry.errors import SkerryError
from skerry.events import Event
from skerry.file_info import Copied, FileEvent, FileInfo
from skerry.files import AsyncWatch, Watch
from skerry.keys import Key
from skerry.nodes import Drain, Node
from skerry.organisations import Organisation
from skerry.ports import Forward, Preview
from skerry.process import AsyncProcess, Process
from skerry.projects import Project, Quota, Rules, Usage
from skerry.results import Exit, Output, ProcessInfo, Result, Terminal
from skerry.sandbox import AsyncSandbox, SandboxInfo
from skerry.secrets import Rate, SecretInfo
from skerry.templates import Template
from skerry.timers import Idle, Schedule
from skerry.traces import Span, Trace
from skerry.volumes import Mount, Volume

__all__ = [
    "AsyncClient",
    "AsyncProcess",
    "AsyncSandbox",
    "AsyncWatch",
    "AuditRecord",
    "Build",
    "Checkpoint",
    "Client",
    "Copied",
    "Drain",
    "Event",
    "Exit",
    "FileEvent",
    "FileInfo",
    "Forward",
    "Idle",
    "JoinToken",
    "Key",
    "Mount",
    "Node",
    "Organisation",
    "Output",
    "Preview",
    "Process",
    "ProcessInfo",
    "Project",
    "Quota",
    "Rate",
    "Result",
    "Rules",
    "Sandbox",
    "SandboxInfo",
    "Schedule",
    "SecretInfo",
    "SkerryError",
    "Span",
    "Template",
    "Terminal",
    "Trace",
    "Usage",
    "Volume",
    "Watch",
]
