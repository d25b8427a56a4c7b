"""Which processes make a stack, as whom they run, and who may call whom.

An endpoint is a folder with one socket in it. The folder belongs to the process that serves it and
to a group of its own, and a process that may call it is given that group.
"""

from dataclasses import dataclass

_FIRST_ENDPOINT_GID = 100


@dataclass(frozen=True)
class Role:
    name: str
    # Its place in the stack's block of uids, or None for root. Stored files depend on it.
    uid_offset: int | None
    # The first endpoint is the one whose health says that the process is ready.
    serves: tuple[str, ...]
    calls: tuple[str, ...] = ()

    @property
    def module(self) -> str:
        return "skerry_dataplane" if self.name == "dataplane" else f"skerry_services.{self.name}"

    def uid(self, uid_base: int) -> int:
        return 0 if self.uid_offset is None else uid_base + self.uid_offset


POSTGRES = Role("postgres", 1, ("postgres",))
CONTROL = (
    Role("controller", 2, ("controller", "nodes"), calls=("postgres",)),
    Role("api", 3, ("api",), calls=("postgres", "controller", "guests")),
)
NODE = (
    Role("volume", None, ("volume",)),
    Role("network", None, ("network",)),
    Role("dataplane", None, ("dataplane", "guests")),
    Role("template", 4, ("template",), calls=("volume", "network", "dataplane")),
    Role("vm", 5, ("vm",), calls=("volume", "network", "dataplane", "template", "nodes")),
)
_ENDPOINTS = [endpoint for role in (POSTGRES, *CONTROL, *NODE) for endpoint in role.serves]


def endpoint_gid(endpoint: str, uid_base: int) -> int:
    return uid_base + _FIRST_ENDPOINT_GID + _ENDPOINTS.index(endpoint)
