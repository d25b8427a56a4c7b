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
        has_own_package = self.name in ("dataplane", "gateway")
        return f"skerry_{self.name}" if has_own_package else f"skerry_services.{self.name}"

    def uid(self, uid_base: int) -> int:
        return 0 if self.uid_offset is None else uid_base + self.uid_offset

    def groups(self, uid_base: int) -> list[int]:
        return [endpoint_gid(endpoint, uid_base) for endpoint in self.calls]


POSTGRES = Role("postgres", 1, ("postgres",))
CONTROL = (
    # One that does not lead serves nothing but its health.
    Role("controller", 2, ("standby", "controller", "nodes"), calls=("postgres",)),
    Role("credential", 6, ("credential", "leases"), calls=("postgres",)),
    Role("api", 3, ("api",), calls=("postgres", "controller", "credential", "guests")),
    Role("e2b", 8, ("e2b",)),
)
NODE = (
    Role("volume", None, ("volume",)),
    Role("network", None, ("network",)),
    Role("dataplane", None, ("dataplane", "guests")),
    Role("gateway", 7, ("gateway",), calls=("leases",)),
    Role("template", 4, ("template",), calls=("volume", "network", "dataplane", "gateway")),
    Role(
        "vm", 5, ("vm",), calls=("volume", "network", "dataplane", "gateway", "template", "nodes")
    ),
)
_ENDPOINTS = [endpoint for role in (POSTGRES, *CONTROL, *NODE) for endpoint in role.serves]


def endpoint_gid(endpoint: str, uid_base: int) -> int:
    return uid_base + _FIRST_ENDPOINT_GID + _ENDPOINTS.index(endpoint)
